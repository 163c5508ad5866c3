from itertools import product

import numpy as np
import pytest
from helpers import Rewrite, assert_agree, parse, rand, run

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions

LOWEST = np.finfo(np.float32).min
PROJECTIONS = "q0 = MatMul(x, wq)  q1 = Add(q0, bq)  k1 = MatMul(x, wk)  v0 = MatMul(x, wv)  v1 = Add(v0, bv)"
HEADS = "  ".join(f"{n}2 = Reshape({n}1, heads)  {n} = Transpose<perm = [0, 2, 1, 3]>({n}2)" for n in "qkv")
GUARD = "w0 = Softmax(m)  nan = IsNaN(w0)  w = Where(nan, zero, w0)"
PADDING = "u = Unsqueeze(mask, middle)  bias = Where(u, zero, fill)  m = Add(s, bias)"
CAUSAL = """ks = Shape<start = 2, end = 3>({keys})  qs = Shape<start = 1, end = 2>(x)  n = Squeeze(ks)
    rows = Squeeze(qs)  first = Sub(n, rows)  kp = Range(i0, n, i1)  q3 = Range(first, n, i1)  qp = Unsqueeze(q3, last)
    seen = {test}(kp, qp)  bias = Where(seen, zero, fill)  m = Add(s, bias)"""
FUSED = {"Attention", "MultiHeadAttention"}


def attention(inputs="", scores="m = Identity(s)", weights="w = Softmax(m)", outputs="", fill=LOWEST, **parts):
    """Two heads of 8 channels, as an exporter writes them."""
    dtype, keys, values = parts.get("dtype", np.float32), parts.get("keys", "k"), parts.get("values", "v")
    text = f"""g (float[B, S, 16] x {inputs}) => (float[?, ?, 16] y {outputs})
        <int64[4] heads = {{0, 0, 2, 8}}, int64[3] tokens = {{0, 0, 16}}, int64[2] middle = {{1, 2}},
         int64[1] last = {{1}}, int64 i0 = {{0}}, int64 i1 = {{1}}> {{
        {PROJECTIONS}  {HEADS}  {parts.get("before", "")}
        kt = Transpose<perm = [0, 1, 3, 2]>({keys})  p = MatMul(q, kt)  s = Mul(p, scale)  {scores}  {weights}
        o = MatMul(w, {values})  back = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(back, tokens) }}"""
    constants = {f"w{n}": rand(16, 16, seed=i) / 4 for i, n in enumerate("qkv")}
    constants |= {"bq": rand(16), "bv": rand(16, seed=1), "scale": parts.get("scale", 0.35), "zero": 0, "fill": fill}
    constants |= parts.get("constants", {})
    text = text.replace("float[", "float16[") if dtype == np.float16 else text
    return parse(text, **{name: np.asarray(value, dtype) for name, value in constants.items()})


def fused(model, **options):
    """For WebGPU, whose kernels take every form that the CPU's do."""
    return Rewrite(model, **{"target": "gpu", "contrib": True, "providers": ["webgpu"]} | options)


def kernel_bias(done, feed):
    (node,) = (node for node in done.model.graph.node if node.op_type in FUSED)
    done.model.graph.output.add(name=node.input[5])
    return run(done.model, feed)[-1]


def attributes(done):
    (node,) = (node for node in done.model.graph.node if node.op_type in FUSED)
    return {a.name for a in node.attribute}


def padded_feeds(dtype=np.float32):
    """With a sequence that is all padding, and with either input broadcast."""
    mask = np.array([[1, 1, 0], [0, 0, 0]], bool)
    pairs = [((2, 3), mask), ((1, 3), mask), ((2, 3), mask[:1]), ((2, 3), mask[:, :1]), ((0, 3), mask[:0])]
    return [{"x": rand(*sizes, 16).astype(dtype), "mask": each} for sizes, each in pairs]


def test_values_may_be_narrower_than_keys():
    done = fused("""g (float[B, 2, 5, 8] q, float[B, 2, 8, 7] k, float[B, 2, 7, 4] v) => (float[B, 2, 5, 4] y) {
        s = MatMul(q, k)  w = Softmax(s)  y = MatMul(w, v) }""")
    assert "MultiHeadAttention" in done.ops


def test_projections_of_one_value_go_into_the_kernel():
    assert fused(attention(), sizes=[{"B": b, "S": s} for b, s in product((0, 1, 2), repeat=2)]).ops == ["Attention"]


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -10000.0])
@pytest.mark.parametrize("weights", ["w = Softmax(m)", GUARD])
def test_a_mask_is_the_kernels_bias(fill, weights):
    done = fused(attention(", bool[C, T] mask", PADDING, weights, fill=fill), feeds=padded_feeds(), tolerance=1e-3)
    assert "Attention" in done.ops
    assert ("IsNaN" in done.ops) == (fill == -np.inf and weights == GUARD)


@pytest.mark.parametrize(("fill", "fires"), [(LOWEST, True), (-np.inf, True), (-1e9, False), (0, False)])
def test_a_fill_is_a_bias_only_if_it_drowns_any_score(fill, fires):
    model = attention(", bool[C, T] mask", "u = Unsqueeze(mask, middle)  m = Where(u, s, fill)", fill=fill)
    assert ("Attention" in fused(model, feeds=padded_feeds()).ops) == fires


def test_a_clamp_after_the_mask_goes_into_the_bias():
    scores = PADDING.replace("m = Add", "low = Add") + "  m = Max(low, lowest)"
    model = attention(", bool[C, T] mask", scores, fill=-np.inf, constants={"lowest": LOWEST})
    assert "Attention" in fused(model, feeds=padded_feeds()).ops


def test_rows_of_one_head_may_see_no_key():
    bias = rand(2, 2, 3, 3)
    bias[0, 1, 2], bias[1, 0, 0, :2] = -np.inf, -np.inf
    model = attention(", float[B, 2, S, S] bias", "m = Add(s, bias)", GUARD)
    assert "MultiHeadAttention" in fused(model, feeds=[{"x": rand(2, 3, 16), "bias": bias}]).ops


@pytest.mark.parametrize(("test", "is_causal"), [("LessOrEqual", True), ("Less", False), ("GreaterOrEqual", False)])
def test_a_causal_mask_is_an_attribute(test, is_causal):
    done = fused(attention("", CAUSAL.format(keys="k", test=test), GUARD, fill=-np.inf))
    assert ("unidirectional" in attributes(done)) == is_causal == (done.ops == ["Attention"])


@pytest.mark.parametrize(("diagonal", "is_causal"), [(1, True), (2, False)])
def test_a_constant_causal_mask_is_an_attribute(diagonal, is_causal):
    model = attention("", "m = Add(s, fill)", fill=np.triu(np.full((4, 4), LOWEST), diagonal))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 4
    assert ("unidirectional" in attributes(fused(model))) == is_causal


def cached(scores):
    return attention(
        ", float[B, 2, P, 8] pk, float[B, 2, P, 8] pv",
        scores,
        GUARD,
        ", float[B, 2, T, 8] ak, float[B, 2, T, 8] av",
        fill=-np.inf,
        before="ak = Concat<axis = 2>(pk, k)  av = Concat<axis = 2>(pv, v)",
        keys="ak",
        values="av",
    )


@pytest.mark.parametrize("trust", [False, True])
def test_the_kernel_appends_to_a_cache(trust):
    sizes = [dict(zip("BSP", each)) for each in product((0, 2), (0, 1, 3), (0, 4))]
    done = fused(cached(CAUSAL.format(keys="ak", test="LessOrEqual")), sizes=sizes, trust_dim_names=trust)
    assert done.ops == ["MatMul"] * 3 + ["MultiHeadAttention"]


def test_one_key_may_serve_all_values_where_the_mask_widens_it():
    model = cached(CAUSAL.format(keys="av", test="LessOrEqual"))
    feeds = [{"x": rand(2, 1, 16), "pk": rand(2, 2, keys, 8), "pv": rand(2, 2, 4, 8)} for keys in (0, 4)]
    assert "MultiHeadAttention" in fused(model, feeds=feeds).ops


def test_a_cache_that_the_mask_is_computed_from_stays_outside():
    scores = "kk = Transpose<perm = [0, 1, 3, 2]>(ak)  bias = ReduceMax(kk, third)  m = Add(s, bias)"
    model = cached(scores)
    model.graph.initializer.extend(parse("g () => () {}", third=np.array([2])).graph.initializer)
    assert {"MultiHeadAttention", "Concat"} <= set(fused(model, trust_dim_names=True).ops)


def test_cross_attention_broadcasts_either_batch():
    model = attention(", float[C, 2, L, 8] ek, float[D, 2, L, 8] ev", keys="ek", values="ev")
    sizes = [dict(zip("BCDSL", each)) for each in [(2, 2, 2, 3, 5), (2, 1, 1, 3, 5), (1, 2, 1, 1, 5), (2, 2, 2, 3, 0)]]
    assert "MultiHeadAttention" in fused(model, sizes=sizes).ops


@pytest.mark.parametrize("mask", ["B, 1, S, L", "1, 4, S, L", "L"])
def test_grouped_queries_share_their_keys(mask):
    repeat = "{0}1 = Unsqueeze({0}, third)  {0}2 = Expand({0}1, twice)  {0}3 = Reshape({0}2, joined)"
    text = f"""g (float[B, 4, S, 8] q, float[B, 2, L, 8] k, float[B, 2, L, 8] v, float[{mask}] bias)
        => (float[B, 4, S, 8] y)
        <int64[1] third = {{2}}, int64[3] twice = {{2, 1, 1}}, int64[4] joined = {{0, 4, -1, 8}}>
        {{ {repeat.format("k")}  {repeat.format("v")}  kt = Transpose<perm = [0, 1, 3, 2]>(k3)
        s = MatMul(q, kt)  m = Add(s, bias)  w = Softmax(m)  y = MatMul(w, v3) }}"""
    assert "MultiHeadAttention" in fused(text, trust_dim_names=True).ops


@pytest.mark.parametrize("apart", ["int64[4] apart = {2, 3, 5, 4}", "int64[5] apart = {1, 2, 3, 5, 4}"])
def test_heads_may_be_part_of_the_batch(apart):
    text = """g (float[6, 5, 8] q, float[6, 8, 4] k, float[6, 4, 8] v, float[2, 1, 1, 4] bias) => (float[6, 5, 8] y)
        <APART, int64[3] joined = {6, 5, 4}> {
        s = MatMul(q, k)  t = Reshape(s, apart)  m = Add(t, bias)  n = Reshape(m, joined)  w = Softmax(n)
        y = MatMul(w, v) }"""
    assert "MultiHeadAttention" in fused(text.replace("APART", apart)).ops


@pytest.mark.parametrize(
    ("fill", "weights", "fires"), [(-np.inf, GUARD, True), (-65504, "w = Softmax(m)", True), (-65504, GUARD, False)]
)
def test_float16_declines_where_an_overflow_would_zero_a_row(fill, weights, fires):
    model = attention(", bool[C, T] mask", PADDING, weights, fill=fill, dtype=np.float16)
    feed = {"x": rand(2, 3, 16).astype(np.float16), "mask": np.array([[1, 1, 0], [1, 0, 0]], bool)}
    assert ("Attention" in fused(model, feeds=[feed], tolerance=1e-2).ops) == fires


@pytest.mark.parametrize(
    "parts",
    [
        {"weights": "w = Softmax<axis = 2>(m)"},
        {"weights": "w0 = Softmax(m)  nan = IsNaN(w0)  w = Where(nan, scale, w0)"},
        {"weights": "h = Cast<to = 10>(m)  w0 = Softmax(h)  w = Cast<to = 1>(w0)"},
        {"scores": "m = Tanh(s)"},
        {"scores": "m = Max(s, zero)"},
        {"outputs": ", float[B, 2, S, S] w"},
    ],
)
def test_look_alikes_stay(parts):
    assert FUSED.isdisjoint(fused(attention(**parts), tolerance=1e-2).ops)


@pytest.mark.parametrize(("scale", "fuses"), [(0, False), (-0.5, True), (1e-9, True), (30, True)])
def test_any_scale_keeps_its_effect(scale, fuses):
    assert ("fuse_attention" in fused(attention(scale=scale)).fired) == fuses


def test_on_the_cpu_a_fusion_is_left_to_tuning():
    model = attention(", bool[C, T] mask", PADDING)
    done = fused(model, target="cpu", feeds=padded_feeds())
    (key,) = (key for key, choice in done.result.choices.items() if choice.rule == "fuse_attention")
    assert FUSED.isdisjoint(done.ops)
    for name in FUSED:
        tuned = pipeline.rewrite(load(model), RewriteOptions(contrib=True), picks={key: name}).model.to_proto()
        assert name in [node.op_type for node in tuned.graph.node]
        for feed in padded_feeds():
            assert_agree(run(model, feed), run(tuned, feed))


@pytest.mark.parametrize("providers", [["cpu"], ["dml"], ["cuda", "DmlExecutionProvider"], ["migraphx"]])
def test_directml_gets_a_causal_mask_spelled_out_for_each_sequence_and_head(providers):
    done = fused(attention("", CAUSAL.format(keys="k", test="LessOrEqual"), GUARD, fill=-np.inf), providers=providers)
    assert "unidirectional" not in attributes(done)
    assert kernel_bias(done, {"x": rand(3, 5, 16)}).shape == (3, 2, 5, 5)


def test_directml_gets_no_mask_beside_keys_that_come_head_by_head():
    model = attention(", float[B, 2, L, 8] ek, float[B, 2, L, 8] ev, bool[B, L] mask", PADDING, keys="ek", values="ev")
    for provider, has_transposes in (("webgpu", False), ("dml", True)):
        ops = fused(model, providers=[provider], trust_dim_names=True).ops
        assert "MultiHeadAttention" in ops and ("Transpose" in ops) == has_transposes


@pytest.mark.parametrize("providers", [["cpu"], ["cuda"], ["tensorrt"]])
def test_cuda_gets_a_mask_that_survives_its_factor_at_no_further_kernel(providers):
    done = fused(attention(", bool[C, T] mask", PADDING), feeds=padded_feeds(), providers=providers)
    assert "Max" not in done.ops
    assert np.isfinite(kernel_bias(done, padded_feeds()[0]) * np.float32(np.log2(np.e))).all()


def test_the_lowest_values_of_a_fed_bias_keep_their_order_for_cuda():
    bias = np.array([[LOWEST, LOWEST, -np.inf], [LOWEST, -2e38, LOWEST], [-1e38, -1.1e38, 0]], np.float32)
    feed = {"x": rand(1, 3, 16), "bias": bias}
    model = attention(", float[S, S] bias", "m = Add(s, bias)")
    done = fused(model, feeds=[feed], providers=["cuda"], trust_dim_names=True)
    assert (np.isfinite(kernel_bias(done, feed) * np.float32(np.log2(np.e))) == np.isfinite(bias)).all()


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "fits"),
    [
        ("float16", 64, 77, False),
        ("float16", 64, 80, True),
        ("float16", 8, "L", False),
        ("float16", 1, "L", True),
        ("float", 64, 77, True),
        ("float", 64, 257, False),
        ("float", 8, "L", True),
        ("float", "S", "L", False),
        ("float", "S", "S", True),
    ],
)
def test_cuda_gets_a_mask_only_if_its_rows_are_aligned_whenever_that_is_needed(dtype, queries, keys, fits):
    text = f"""g (T[1, 1, {queries}, 8] q, T[1, 1, 8, {keys}] k, T[1, 1, {keys}, 8] v, T[{keys}] bias)
        => (T[1, 1, {queries}, 8] y) {{ s = MatMul(q, k)  m = Add(s, bias)  w = Softmax(m)  y = MatMul(w, v) }}"""
    done = fused(text.replace("T[", f"{dtype}["), providers=["cuda"], trust_dim_names=True, tolerance=1e-2)
    assert ("MultiHeadAttention" in done.ops) == fits
    assert fits or "CUDA" in done.refusals["fuse_attention"]


def test_a_float16_rotation_has_its_kernel():
    text = """g (float16[1, 30, 4, 32] x, float16[30, 16] angle) => (float16[1, 4, 30, 32] y) {
        h = Transpose<perm = [0, 2, 1, 3]>(x)  a, b = Split<axis = 3, num_outputs = 2>(h)  n = Neg(b)
        turned = Concat<axis = 3>(n, a)  both = Concat<axis = 1>(angle, angle)  c = Cos(both)  s = Sin(both)
        p = Mul(h, c)  q = Mul(turned, s)  y = Add(p, q) }"""
    assert "RotaryEmbedding" in fused(text, tolerance=1e-2).ops
