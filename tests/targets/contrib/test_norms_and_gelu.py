import numpy as np
import pytest
from helpers import Rewrite, parse, rand

WEIGHTS = {"scale": rand(16), "shift": rand(16, seed=1), "w": rand(16, 16), "bias": rand(16, seed=2)}
TABLES = {"words": rand(9, 16), "places": rand(6, 16), "segments": rand(2, 16)}
RESIDUAL = """g (float[B, S, 16] x, float[{}, 16] skip) => (float[B, S, 16] y {}) {{
    p = MatMul(x, w)  t = Add(p, bias)  total = Add(t, skip)
    y = LayerNormalization<axis = {}>(total, scale, shift) }}"""
EMBEDDING = """g (int64[B, S] ids, int64[B, S] other) => (float[B, S, 16] y {})
    <int64[1] first = {{0}}, int64[1] second = {{1}}> {{
    n = Shape<start = 1>(ids)  end = Add(n, second)  a = Gather(words, ids)  {}
    y = LayerNormalization(total, scale, shift) }}"""
EMBED = {"fuse_embedding": "EmbedLayerNormalization"}
GELU = """g (float[B, 4, 16] x) => (float[B, 4, 16] y {}) {{
    p = MatMul(x, w)  t = Add(p, bias)  y = Gelu<approximate = "{}">(t) }}"""


def fused(text, opset=20, weights=None, **options):
    model = parse(text, opset, **WEIGHTS | TABLES | (weights or {}))
    usual = {"target": "gpu", "contrib": True, "trust_dim_names": True, "providers": ["webgpu"]}
    return Rewrite(model, **usual | options)


@pytest.mark.parametrize("also", ["", ", float[B, S, 16] total"])
def test_a_bias_a_residual_and_a_norm_are_one_kernel(also):
    done = fused(RESIDUAL.format("B, S", also, -1), sizes=[{"B": 2, "S": 3}, {"B": 0, "S": 3}])
    assert done.ops == ["MatMul", "SkipLayerNormalization"]


def test_a_residual_that_broadcasts_is_expanded():
    text = RESIDUAL.format("C, S", "", -1).replace("p = MatMul(x, w)", "both = Mul(x, skip)  p = MatMul(both, w)")
    done = fused(text, sizes=[{"B": 2, "C": 1, "S": 3}, {"B": 2, "C": 2, "S": 3}])
    assert {"Expand", "SkipLayerNormalization"} <= set(done.ops)


@pytest.mark.parametrize(
    ("skip", "is_expanded"),
    [("1, S, 16", False), ("S, 16", False), ("B, 1, 16", True), ("1, S, 1", True), ("16", True)],
)
def test_the_kernel_broadcasts_only_the_batch_of_a_residual(skip, is_expanded):
    done = fused(RESIDUAL.replace("{}, 16]", "{}]").format(skip, ", float[B, S, 16] total", -1))
    assert (done.ops == ["MatMul", "SkipLayerNormalization"]) != is_expanded


@pytest.mark.parametrize("skip", ["1, S", "S"])
@pytest.mark.parametrize(("provider", "is_expanded"), [("cuda", False), ("dml", True), ("cpu", True)])
def test_directml_gets_a_residual_for_each_sequence(skip, provider, is_expanded):
    ops = fused(RESIDUAL.format(skip, "", -1), providers=[provider]).ops
    assert ops[-1] == "SkipLayerNormalization" and ("Expand" in ops) == is_expanded


@pytest.mark.parametrize(
    ("dtype", "provider", "fires"),
    [(np.float32, "cuda", True), (np.float16, "webgpu", True), (np.float16, "cuda", False)],
)
def test_constant_positions_serve_any_batch_but_cuda_would_overflow_in_float16(dtype, provider, fires):
    text = """g (T[B, 6, 16] x) => (T[B, 6, 16] y) {
        total = Add(x, places)  y = LayerNormalization(total, scale, shift) }"""
    weights = {name: value.astype(dtype) for name, value in (WEIGHTS | TABLES).items()}
    text = text.replace("T[", f"{np.dtype(dtype).name.removesuffix('32')}[")
    done = fused(text, weights=weights, tolerance=1e-2, providers=[provider])
    assert (done.ops == ["SkipLayerNormalization"]) == fires


@pytest.mark.parametrize(("axis", "also", "fires"), [(1, "", True), (2, "", False), (1, ", float[?, 16] t", False)])
def test_a_norm_of_picked_rows_comes_before_the_pick(axis, also, fires):
    text = f"""g (float[B, 16, 16] x, float[B, 16, 16] skip) => (float[B, 16] y {also}) <int64 first = {{0}}> {{
        total = Add(x, skip)  t = Gather<axis = {axis}>(total, first)  y = LayerNormalization(t, scale, shift) }}"""
    done = fused(text, skip=["compute_only_what_is_read"])
    assert (done.ops == ["SkipLayerNormalization", "Gather"]) == fires


def test_a_norm_over_several_axes_stays():
    weights = {"scale": rand(3, 16), "shift": rand(3, 16)}
    assert "LayerNormalization" in fused(RESIDUAL.format("B, S", "", 1), weights=weights, sizes=[{"B": 2, "S": 3}]).ops


def test_a_large_bias_is_added_before_the_residual_that_cancels_it():
    feed = {"x": rand(1, 2, 16), "skip": np.full((1, 2, 16), -1e6, np.float32)}
    done = fused(RESIDUAL.format("B, S", "", -1), weights={"bias": rand(16) + 1e6}, feeds=[feed])
    assert "Add" in done.ops


def test_the_cpu_keeps_the_standard_operators():
    for text in (RESIDUAL.format("B, S", "", -1), GELU.format("", "none")):
        done = fused(text, target="cpu")
        assert not any(node.domain for node in done.model.graph.node)
        assert any(choice.rule.startswith("fuse_") for choice in done.result.choices.values())


@pytest.mark.parametrize("also", ["", ", float[B, S, 16] total"])
@pytest.mark.parametrize(
    "terms",
    [
        "b = Slice(places, first, n)  total = Add(a, b)",
        "b = Gather(places, other)  total = Add(a, b)",
        "b = Slice(places, first, n)  c = Gather(segments, other)  d = Add(a, c)  total = Add(d, b)",
    ],
)
def test_tuning_may_make_embeddings_and_their_norm_one_kernel(terms, also):
    ids = np.array([[8, 0, -1], [-9, 3, 3]])
    feeds = [{"ids": each, "other": -(each % 2)} for each in (ids, ids[:0], ids[:1, :1])]
    text = EMBEDDING.format(also, terms)
    assert "EmbedLayerNormalization" in fused(text, feeds=feeds, picks=EMBED).ops
    ops = fused(text, feeds=feeds).ops
    assert ops[-1] == "SkipLayerNormalization" and {"EmbedLayerNormalization", "Expand"}.isdisjoint(ops)


def test_positions_that_start_later_are_not_the_kernels():
    text = EMBEDDING.format("", "b = Slice(places, second, end)  total = Add(a, b)")
    assert "EmbedLayerNormalization" not in fused(text, picks=EMBED).ops


def test_ids_that_may_broadcast_are_not_the_kernels():
    text = EMBEDDING.format("", "b = Gather(places, other)  total = Add(a, b)")
    assert "EmbedLayerNormalization" not in fused(text, trust_dim_names=False, picks=EMBED).ops


@pytest.mark.parametrize(("form", "kernel"), [("none", "BiasGelu"), ("tanh", "FastGelu")])
def test_a_gelu_takes_its_bias(form, kernel):
    assert fused(GELU.format("", form)).ops == ["MatMul", kernel]


def test_a_gelu_leaves_a_sum_that_is_seen_or_varies_by_token():
    assert "Gelu" in fused(GELU.format(", float[B, 4, 16] t", "none")).ops
    assert "Gelu" in fused(GELU.format("", "none"), weights={"bias": rand(4, 1)}).ops
