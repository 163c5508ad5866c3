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
GELU = """g (float[B, 4, 16] x) => (float[B, 4, 16] y {}) {{
    p = MatMul(x, w)  t = Add(p, bias)  y = Gelu<approximate = "{}">(t) }}"""


def fused(text, opset=20, weights=None, **options):
    model = parse(text, opset, **WEIGHTS | TABLES | (weights or {}))
    return Rewrite(model, **{"target": "gpu", "contrib": True, "trust_dim_names": True} | options)


@pytest.mark.parametrize("also", ["", ", float[B, S, 16] total"])
def test_a_bias_a_residual_and_a_norm_are_one_kernel(also):
    done = fused(RESIDUAL.format("B, S", also, -1), sizes=[{"B": 2, "S": 3}, {"B": 0, "S": 3}])
    assert done.ops == ["MatMul", "SkipLayerNormalization"]


def test_a_residual_that_broadcasts_is_expanded():
    text = RESIDUAL.format("C, S", "", -1).replace("p = MatMul(x, w)", "both = Mul(x, skip)  p = MatMul(both, w)")
    done = fused(text, sizes=[{"B": 2, "C": 1, "S": 3}, {"B": 2, "C": 2, "S": 3}])
    assert {"Expand", "SkipLayerNormalization"} <= set(done.ops)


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
def test_embeddings_and_their_norm_are_one_kernel(terms, also):
    ids = np.array([[8, 0, -1], [-9, 3, 3]])
    feeds = [{"ids": each, "other": -(each % 2)} for each in (ids, ids[:0], ids[:1, :1])]
    assert "EmbedLayerNormalization" in fused(EMBEDDING.format(also, terms), feeds=feeds).ops


def test_positions_that_start_later_are_not_the_kernels():
    text = EMBEDDING.format("", "b = Slice(places, second, end)  total = Add(a, b)")
    assert "EmbedLayerNormalization" not in fused(text).ops


def test_ids_that_may_broadcast_are_not_the_kernels():
    text = EMBEDDING.format("", "b = Gather(places, other)  total = Add(a, b)")
    assert "EmbedLayerNormalization" not in fused(text, trust_dim_names=False).ops


@pytest.mark.parametrize(("form", "kernel"), [("none", "BiasGelu"), ("tanh", "FastGelu")])
def test_a_gelu_takes_its_bias(form, kernel):
    assert fused(GELU.format("", form)).ops == ["MatMul", kernel]


def test_a_gelu_leaves_a_sum_that_is_seen_or_varies_by_token():
    assert "Gelu" in fused(GELU.format(", float[B, 4, 16] t", "none")).ops
    assert "Gelu" in fused(GELU.format("", "none"), weights={"bias": rand(4, 1)}).ops
