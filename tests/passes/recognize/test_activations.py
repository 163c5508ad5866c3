from passes.cases import EXTREMES, fires, stays, table

X, ROWS = "float[N, 8] x", "float[N, 3, 8] x"
GELU = "a = Div(x, ${}); b = Erf(a); c = Add(b, $1.0); d = Mul(x, c); y = Mul(d, $0.5)"
ERFC_GELU = "h = Mul($0.5, x); n = Neg(x); a = Mul(n, $0.70710678); b = Erf(a); c = Sub($1.0, b); y = Mul(h, c)"
TANH_GELU = (
    "s = Mul(x, x); t = Mul(s, x); a = Mul(t, ${}); b = Add(x, a); c = Mul(b, $0.79788456); d = Tanh(c); "
    "e = Add(d, $1.0); f = Mul(e, $0.5); y = Mul(x, f)"
)
HARD = "a = Add(x, ${}); b = Clip(a, $0.0, $6.0); "
LOWERED = "m = ReduceMax(x, $[{}]); a = Sub(x, m); e = Exp(a); s = ReduceSum(e, $[{}]); "

test_activations = table(
    fires("recognize_gelu", X, GELU.format(2**0.5), "Gelu", opset=20),
    fires("recognize_gelu", X, GELU.format(2**0.5), "Div Erf Add Mul Mul", opset=13),
    fires("recognize_gelu", X, ERFC_GELU, "Gelu", opset=20),
    fires("recognize_gelu", X, TANH_GELU.format(0.044715), "Gelu", opset=20),
    stays("recognize_gelu", X, GELU.format(1.414), opset=20),
    stays("recognize_gelu", X, GELU.format(-(2**0.5)), opset=20),
    stays("recognize_gelu", X, TANH_GELU.format(0.0447), opset=20),
    fires("recognize_hard_swish", X, HARD.format(3.0) + "c = Mul(x, b); y = Div(c, $6.0)", "HardSwish"),
    fires("recognize_hard_swish", X, HARD.format(3.0) + "c = Div(b, $6.0); y = Mul(c, x)", "HardSwish"),
    fires(
        "recognize_hard_swish",
        X,
        "a = Add(x, $3.0); r = Relu(a); b = Min(r, $6.0); c = Mul(x, b); y = Mul(c, $0.16666667)",
        "HardSwish",
    ),
    stays("recognize_hard_swish", X, HARD.format(2.0) + "c = Mul(x, b); y = Div(c, $6.0)"),
    stays("recognize_hard_swish", X, "a = HardSigmoid(x); y = Mul(x, a)"),
    fires("recognize_hard_sigmoid", X, HARD.format(3.0) + "y = Div(b, $6.0)", "HardSigmoid"),
    fires(
        "recognize_hard_sigmoid",
        "float[N] x",
        "a = Mul(x, $0.2); b = Add(a, $0.5); y = Clip(b, $0.0, $1.0)",
        "HardSigmoid",
        feeds=EXTREMES,
    ),
    stays("recognize_hard_sigmoid", X, HARD.format(3.0) + "y = Div(b, $5.0)"),
    stays("recognize_hard_sigmoid", X, "a = Add(x, $1.0); b = Clip(a, $0.0, $-2.0); y = Div(b, $-2.0)"),
    fires("recognize_silu", X, "a = Neg(x); b = Exp(a); c = Add($1.0, b); y = Div(x, c)", "Sigmoid Mul"),
    stays("recognize_silu", X, "b = Exp(x); c = Add($1.0, b); y = Div(x, c)"),
    fires("recognize_softmax", ROWS, LOWERED.format(1, 1) + "y = Div(e, s)", "Softmax"),
    fires("recognize_softmax", ROWS, LOWERED.format(2, 2) + "r = Reciprocal(s); y = Mul(r, e)", "Softmax"),
    stays("recognize_softmax", ROWS, LOWERED.format(1, 2) + "y = Div(e, s)"),
    stays("recognize_softmax", X, "e = Exp(x); s = ReduceSum(e, $[1]); y = Div(e, s)"),
    stays(
        "recognize_softmax",
        ROWS,
        "m = ReduceMax<axes = [1]>(x); a = Sub(x, m); e = Exp(a); s = ReduceSum<axes = [1]>(e); y = Div(e, s)",
        opset=11,
    ),
    fires("recognize_log_softmax", ROWS, LOWERED.format(2, 2) + "l = Log(s); y = Sub(a, l)", "LogSoftmax"),
    stays("recognize_log_softmax", ROWS, LOWERED.format(2, 2) + "l = Log(s); y = Sub(x, l)"),
    stays("recognize_log_softmax", X, "s = Softmax(x); y = Log(s)"),
)
