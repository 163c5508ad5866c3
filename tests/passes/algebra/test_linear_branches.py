import numpy as np
from helpers import rand
from passes.building import portable
from passes.cases import fires, stays, table

IMAGE, TOKENS = "float[N, 8, 9, 9] x", "float[N, 50, 32] x"
WIDE = "a = Conv<pads = [1, 1, 1, 1]>(x, w3, bias);"
STRIDED = "a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w3); b = Conv<strides = [2, 2]>(x, w1, bias);"
DEPTHWISE = "a = Conv<group = 8, pads = [1, 1, 1, 1]>(x, each); b = BatchNormalization(x, bias, bias, bias, variance);"
ALL = {"w3": rand(8, 8, 3, 3), "w1": rand(8, 8, 1, 1), "each": rand(8, 1, 3, 3), "bias": rand(8), "m": rand(32, 32)}
ALL |= {"m2": rand(32, 32, seed=1), "row": rand(32), "variance": np.ones(8, np.float32), "column": rand(8, 1, 1)}
W = {"weights": ALL}

test_sums = table(
    fires("add_weights", IMAGE, STRIDED + "y = Sub(b, a)", "Conv", **W),
    fires("add_weights", IMAGE, DEPTHWISE + "y = Sub(a, b)", "Conv", **W),
    fires("add_weights", IMAGE, WIDE + "b = Mul(x, column); y = Add(b, a)", "Conv", **W),
    fires("add_weights", TOKENS, "a = MatMul(x, m); b = MatMul(x, m2); y = Add(a, b)", "MatMul", **W),
    stays("add_weights", IMAGE, WIDE + "b = Conv<pads = [2, 2, 0, 0]>(x, w3); y = Add(a, b)", **W),
    stays("add_weights", IMAGE, WIDE + "b = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(x, w3); y = Add(a, b)", **W),
    fires("add_weights", IMAGE, WIDE + "s = Mul(x, column); b = Add(s, column); y = Add(b, a)", "Conv", **W),
    fires("add_weights", IMAGE, "a = Conv<group = 8, pads = [1, 1, 1, 1]>(x, each); y = Sub(a, x)", "Conv", **W),
    stays("add_weights", IMAGE, WIDE + "y = Add(a, x)", **W),
    stays("add_weights", "float[32] x", "a = MatMul(x, m); b = Mul(x, row); y = Add(a, b)", **W),
    stays("add_weights", IMAGE, WIDE + "r = Relu(x); b = Conv(r, w1); y = Add(a, b)", **W),
)

NARROW = {"weights": {"down": rand(32, 2), "up": rand(2, 32)}}

test_products = table(
    fires("multiply_weights", IMAGE, WIDE + "y = Conv(a, w1, bias)", "Conv", **W),
    fires("multiply_weights", TOKENS, "a = MatMul(x, m); b = Add(a, row); y = MatMul(b, m2)", "MatMul Add", **W),
    fires("multiply_weights", "float[4, 32] x", "a = Gemm<transB = 1>(x, m, row); y = MatMul(a, m2)", "Gemm", **W),
    stays("multiply_weights", TOKENS, "a = MatMul(x, down); y = MatMul(a, up)", **NARROW),
    stays("multiply_weights", IMAGE, "a = Conv(x, w1, bias); y = Conv<pads = [1, 1, 1, 1]>(a, w3)", **W),
    stays("multiply_weights", TOKENS, "a = MatMul(x, m); y = MatMul(a, m2); y2 = Tanh(a)", **W),
)

ATTENDED = "a = Conv(x, w1, bias); p = Softmax<axis = {}>(s); t = Mul(a, p); y = ReduceSum(t, $[3])"
SCORED = IMAGE + ", float[1, {}, 9, 9] s"

test_means = table(
    fires("average_before_product", IMAGE, "a = Conv(x, w1, bias); y = ReduceMean(a, $[2, 3])", "ReduceMean Conv", **W),
    fires(
        "average_before_product",
        TOKENS,
        "h = Tanh(x); a = MatMul(h, m); b = Add(a, row); c = Add(x, b); y = ReduceMean(c, $[1])",
        "Tanh ReduceMean MatMul Add ReduceMean Add",
        **W,
    ),
    stays("average_before_product", IMAGE, WIDE + "y = ReduceMean(a, $[2, 3])", **W),
    stays("average_before_product", TOKENS, "a = MatMul(x, m); y = ReduceMean(a, $[1, 2])", **W),
    stays("average_before_product", "float[2, T, 32] x", "a = MatMul(x, m); y = ReduceMean(a, $[1])", **W),
    fires("attend_before_product", SCORED.format(1), ATTENDED.format(3), "Softmax Mul ReduceSum Conv", **W),
    stays("attend_before_product", SCORED.format(1), ATTENDED.format(2), **W),
    stays("attend_before_product", SCORED.format(8), ATTENDED.format(3), **W),
)

PICKED = "a = MatMul(x, m); g = GatherElements<axis = 2>(a, at); y = Mul(g, {})"

test_scales = table(
    fires("fold_into_consumers", IMAGE, "d = Div(x, $3.0); r = LeakyRelu(d); y = Conv(r, w3)", "LeakyRelu Conv", **W),
    stays("fold_into_consumers", IMAGE, "d = Div(x, $-3.0); r = LeakyRelu(d); y = Conv(r, w3)", **W),
    fires("fold_into_producer", TOKENS + ", int64[1, 50, 32] at", PICKED.format("$0.3"), "MatMul GatherElements", **W),
    stays("fold_into_producer", TOKENS + ", int64[1, 50, 32] at", PICKED.format("row"), **W),
)


def test_the_reader_of_a_product_may_have_several_results():
    assert portable(TOKENS, "a = MatMul(x, m); top, at = TopK(a, $[2]); y = Neg(top)", **W).ops[:2] == [
        "MatMul",
        "TopK",
    ]
