import numpy as np
from helpers import rand
from passes.building import portable
from passes.cases import fires, stays, table

X, IMAGE, TOKENS = "float[N, 4] x", "float[N, 4, 3, 3] x", "float[N, 5, 4] x"
W = {
    "weights": {
        "w": rand(4, 4),
        "k": rand(4, 2, 2, 2),
        "v": rand(4),
        "p": np.abs(rand(4)) + 0.5,
        "c": np.abs(rand(4, 1, 1)) + 0.5,
        "rows": rand(5, 1),
    }
}
TIED = {"weights": {"w": rand(32, 32), "v": rand(32)}}
HALVES = {name: values.astype(np.float16) for name, values in W["weights"].items()}
HALF = {"weights": HALVES | {"huge": np.float16(3e4), "tiny": np.float16(1e-5)}, "tolerance": 4e-3}
HALF_X, HALF_IMAGE = X.replace("float", "float16"), IMAGE.replace("float", "float16")
NORMALIZE = "y = BatchNormalization(a, v, v, v, p)"
SCORES = (
    "q = Tanh(x); a = Add(x, {}); t = Transpose<perm = [0, 2, 1]>(a); s = MatMul(q, t); m = Mul(s, $0.5); "
    "y = Softmax<axis = {}>(m)"
)
MANY = [{"N": n} for n in range(1, 60)]

test_lines = table(
    fires("combine_small_operands", X, "a = Sub(x, v); b = Mul(a, p); y = Add(b, v)", "Mul Add", **W),
    fires("combine_small_operands", X, "a = Mul(x, v); b = Sub(a, $2.0); y = Div(b, p)", "Mul Add", **W),
    fires("combine_small_operands", X, "a = Mul(x, $41.0); b = Div(a, $41.0); y = Abs(b)", "Abs"),
    fires("combine_small_operands", "float[64, 4] x, float[4] g", "a = Mul(x, g); y = Add(x, a)", "Add Mul"),
    stays("combine_small_operands", X, "a = Add(x, $12582912.0); y = Sub(a, $12582912.0)"),
    stays("combine_small_operands", X, "a = Mul(x, $1e-30); y = Mul(a, $1e-20)", feeds=[{"x": rand(1, 4) * 1e30}]),
    stays("combine_small_operands", X, "a = Mul(x, $2.0); y = Mul(a, $3.0)", exact=True),
    stays("combine_small_operands", X, "a = Div($2.0, x); y = Mul(a, $3.0)"),
)

test_producers = table(
    fires("fold_into_producer", IMAGE, "a = Conv<group = 2>(x, k); " + NORMALIZE, "Conv", **W),
    fires("fold_into_producer", IMAGE, "a = ConvTranspose<group = 2>(x, k, v); " + NORMALIZE, "ConvTranspose", **W),
    fires("fold_into_producer", X, "a = Gemm<transB = 1>(x, w, $[2.0]); " + NORMALIZE, "Gemm", **W),
    fires("fold_into_producer", X, "a = MatMul(x, w); b = Relu(a); y = Mul(b, p)", "MatMul Relu", **W),
    fires(
        "fold_into_producer", X, "a = LayerNormalization(x, v); b = Mul(a, p); y = Sub(b, v)", "LayerNormalization", **W
    ),
    fires(
        "fold_into_producer",
        TOKENS,
        "a = MatMul(x, w); b = Transpose<perm = [2, 0, 1]>(a); y = Div(b, c)",
        "MatMul Transpose",
        **W,
    ),
    stays("fold_into_producer", X, "a = MatMul(x, w); b = Relu(a); y = Mul(b, $-2.0)", **W),
    stays("fold_into_producer", TOKENS, "a = MatMul(x, w); y = Mul(a, rows)", **W),
    stays("fold_into_producer", X, "y2 = MatMul(x, w); y = Mul(y2, v)", **W),
    stays(
        "fold_into_producer",
        X,
        "a = MatMul(x, w); b = Add(a, $12582912.0); d = Sub(b, $12582912.0); y = Mul(d, $0.1)",
        **W,
    ),
    stays(
        "fold_into_producer",
        "float[N, 32] x",
        "a = MatMul(x, w); b = Tanh(a); d = MatMul(b, w); y = Mul(d, v)",
        "would grow",
        **TIED,
    ),
)

test_consumers = table(
    fires("fold_into_consumers", IMAGE, "a = Sub(x, c); b = Div(a, c); y = Conv<group = 2>(b, k)", "Conv", **W),
    fires(
        "fold_into_consumers",
        IMAGE,
        "a = Mul(x, c); b = Add(a, c); y = Conv<group = 2, pads = [1, 1, 1, 1]>(b, k)",
        "Add Conv",
        **W,
    ),
    fires("fold_into_consumers", TOKENS, "a = Add(x, v); b = MatMul(a, w); y = Add(b, p)", "MatMul Add", **W),
    stays("fold_into_consumers", IMAGE, "a = Add(x, c); y = Conv<group = 2, pads = [1, 1, 1, 1]>(a, k)", **W),
    stays("fold_into_consumers", IMAGE, "a = Add(x, c); y = ConvTranspose<group = 2>(a, k)", **W),
    stays("fold_into_consumers", X, "a = Mul(x, v); y = MatMul(a, w); y2 = Abs(a)", **W),
    fires("drop_key_bias", TOKENS, SCORES.format("v", 2), "Tanh Transpose MatMul Mul Softmax", **W),
    stays("drop_key_bias", TOKENS, SCORES.format("v", 1), **W),
    stays("drop_key_bias", TOKENS, SCORES.format("rows", 2), **W),
)

test_float16 = table(
    fires("fold_in_float16", HALF_X, "a = MatMul(x, w); y = Mul(a, v)", "MatMul", **HALF),
    fires("fold_in_float16", HALF_X, "a = MatMul(x, w); b = Add(a, v); y = Div(b, p)", "MatMul Add", **HALF),
    fires("fold_in_float16", HALF_X, "a = Mul(x, v); y = MatMul(a, w)", "MatMul", **HALF),
    fires("fold_in_float16", HALF_IMAGE, "a = Conv<group = 2>(x, k, v); " + NORMALIZE, "Conv", **HALF),
    stays("fold_in_float16", HALF_X, "a = MatMul(x, w); y = Mul(a, huge)", "range", feeds=[], **HALF),
    stays("fold_in_float16", HALF_X, "a = Mul(x, tiny); y = MatMul(a, w)", "range", feeds=[], **HALF),
    stays("fold_in_float16", HALF_X, "a = MatMul(x, w); y = Div(v, a)", feeds=[], **HALF),
)

test_products = table(
    fires("matmul_as_gemm", X, "a = MatMul(x, w); y = Add(v, a)", "Gemm", **W, sizes=[{"N": 0}, {"N": 2}]),
    stays("matmul_as_gemm", "float[1, 4] x", "a = MatMul(x, w); y = Add(a, rows)", **W),
    fires("transpose_in_gemm", X, "a = Transpose(x); y = MatMul(a, x)", "Gemm", sizes=[{"N": 0}, {"N": 2}]),
    stays("transpose_in_gemm", X, "a = Transpose(x); y = MatMul(a, x)", opset=9),
    stays("transpose_in_gemm", "int64[N, 4] x", "a = Transpose(x); y = MatMul(a, x)"),
)


def test_sizes_that_are_computed_in_floats_round_as_they_did():
    body = "s = Shape(x); f = Cast<to = 1>(s); a = Sub(f, $4.0); b = Div(a, $7.0); c = Add(b, $1.0); y = Floor(c)"
    assert portable(X, body, sizes=MANY, tolerance=0).ops[-4:] == ["Sub", "Div", "Add", "Floor"]
