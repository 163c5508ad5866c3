"""The type that lift gives a result is the one that onnxruntime produces."""

import numpy as np
import pytest
from helpers import Rewrite, parse, rand, random_feed, run

from shapeopt.formats.reading.load import load
from shapeopt.ir import dim
from shapeopt.pipeline.configure import lift_model
from shapeopt.rewrite.options import RewriteOptions

MS = "com.microsoft."
BYTES = np.arange(128, dtype=np.uint8).reshape(8, 1, 16)
WEIGHTS = {
    "w8": rand(8),
    "w8x24": rand(8, 24),
    "w24": rand(24),
    "i8x4": np.ones((8, 4), np.int8),
    "bytes": BYTES,
    "table": BYTES[:, 0],
    "scales": rand(8, 1),
    "step": np.float32(0.5),
    "nought": np.int8(0),
    "half8": rand(8).astype(np.float16),
    "scale2": np.float32([1, 1.5, 2]),
    "one": [1],
    "minus": [-1],
    "lowest": [-(2**62)],
}
X = "float[A, B, 8] x"
# The inputs, and nodes whose result `y` has sizes that follow from theirs.
CASES = {
    "even split": ("float[A, 8] x", "t = Concat<axis = 0>(x, x)  y, z = Split<num_outputs = 2>(t)"),
    "split by sizes": (
        "float[A] x, float[B] v",
        "a = Shape(x)  b = Shape(v)  s = Concat<axis = 0>(b, a)  t = Concat<axis = 0>(x, v)  y, z = Split(t, s)",
    ),
    "top k": (X, "k = Shape<start = 1, end = 2>(x)  y, z = TopK<axis = 1>(x, k)"),
    "least size": (
        X,
        "s = Shape<end = 2>(x)  n = ReduceMin<keepdims = 0>(s)  k = Reshape(n, one)  y, z = TopK<axis = 1>(x, k)",
    ),
    "crop": ("float[A] x, float[B] v", "n = Shape(v)  p = Concat<axis = 0>(minus, n)  y = Pad(x, p)"),
    "integer conv": ("uint8[A, 1, B] x", "y = ConvInteger<strides = [3], pads = [8, 8]>(x, bytes)"),
    "flip": (X, "y = Slice(x, minus, lowest, one, minus)"),
    "resize": (X, 'y = Resize<mode = "linear">(x, , scale2)'),
    "einsum": ("float[A, 1] x, float[B, 8] v", 'y = Einsum<equation = "ak,bk->abk">(x, v)'),
    "pool": (X, "y = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(x)"),
    "standard attention": (X, "y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x)"),
    "cache": ("float[1, 2, A, 4] x, float[1, 2, B, 4] past", 'z, y, v = Attention(x, x, x, "", past, past)'),
    "scores": ("float[1, 2, A, 4] x, float[1, 2, B, 4] k", 'z, "", "", y = Attention(x, k, k)'),
    "attention": (X, f"y = {MS}Attention<num_heads = 2>(x, w8x24, w24)"),
    "multi-head attention": (X, f"y = {MS}MultiHeadAttention<num_heads = 2>(x, x, x)"),
    "skip norm": (X, f'z, "", "", y = {MS}SkipSimplifiedLayerNormalization(x, x, w8)'),
    "norm": (X, "y = SimplifiedLayerNormalization(x, w8)"),
    "4 bits": ("float[A, B, 32] x", f"y = {MS}MatMulNBits<K = 32, N = 8, bits = 4, block_size = 32>(x, bytes, w8)"),
    "4-bit table": ("int64[A, B] x", f"y = {MS}GatherBlockQuantized<block_size = 32>(table, x, scales)"),
    "fused matmul": (X, f"y = {MS}FusedMatMul<transB = 1>(x, x)"),
    "dynamic matmul": (X, f"y = {MS}DynamicQuantizeMatMul(x, i8x4, step)"),
    "quantize": (X, f"y = {MS}QuantizeLinear(x, step, nought)"),
    "dequantize": ("int8[A, B] x", f"y = {MS}DequantizeLinear(x, step, nought)"),
    "embedding": ("int32[A, B] x", f'y, z = {MS}EmbedLayerNormalization(x, "", w8x24, w8x24, "", w24, w24)'),
}


@pytest.mark.parametrize("name", CASES)
def test_sizes_are_known_and_true(name):
    inputs, nodes = CASES[name]
    model = parse(f"g ({inputs}) => (y) {{ {nodes} }}", opset=23, domains=["com.microsoft"], **WEIGHTS)
    graph, _ = lift_model(load(model), RewriteOptions())
    for sizes in ({"A": 2, "B": 5}, {"A": 1, "B": 1}):
        (actual,) = run(model, random_feed(model, sizes))
        shape = tuple(dim.substitute(size, lambda s: sizes[s.name]) for size in graph.outputs[0].shape)  # noqa: B023
        assert (graph.outputs[0].dtype, shape) == (actual.dtype, actual.shape)


def test_inner_sizes_of_a_matmul_are_equal_before_it_too():
    result = Rewrite(
        """g (float[2, K] a, float[L, 3] b) => (int64[1] gap, float[2, 3] y) {
            k = Shape<start = 1>(a)  l = Shape<end = 1>(b)  gap = Sub(k, l)  y = MatMul(a, b) }""",
        sizes=[{"K": 4, "L": 4}],
    )
    assert result.ops == ["MatMul"] and "read_sizes" in result.fired


def test_shapes_stay_if_their_rule_is_skipped():
    assert Rewrite("g (float[2] x) => (int64[1] y) { y = Shape(x) }", skip=["read_sizes"]).ops == ["Shape"]


def test_nothing_follows_from_the_sizes_of_an_empty_part():
    text = """g (float[0, 1] none, float[N, K] x) => (float[] y, int64[2] s) {
        y = Concat<axis = 0>(none, x)  s = Shape(x) }"""
    Rewrite(text, sizes=[{"N": 2, "K": 3}])
