from helpers import rand
from passes.cases import fires, stays, table

X = "float[N, 3, 8] x"
SIGNAL, FILTERS = "float[N, 2, M] x", {"w": rand(2, 2, 1)}
SIGNALS = [{"N": 2, "M": 5}, {"N": 0, "M": 3}, {"N": 1, "M": 0}]
LAYER, RMS, INSTANCE = "LayerNormalization", "RMSNormalization", "InstanceNormalization"
OPTIONS = {"opset": 23, "weights": {"g": rand(8), "b": rand(8, seed=1)}}
VARIANCE = (
    "m = ReduceMean(x, {0}); d = Sub(x, m); s = Mul(d, d); v = ReduceMean(s, {1}); e = Add(v, $1e-3); q = Sqrt(e); "
)
LAST = VARIANCE.format("$[-1]", "$[2]")
TORCH = LAST + "n = Div(d, q); t = Mul(g, n); y = Add(t, b)"
KERAS = LAST + "i = Reciprocal(q); r = Mul(i, g); p = Mul(x, r); o = Mul(m, r); "
FLAX = (
    "t = ReduceSum<keepdims = 0>(x, $[2]); m = Div(t, $8.0); s = ReduceSumSquare<keepdims = 0>(x, $[2]); "
    "k = Div(s, $8.0); mm = Mul(m, m); w = Sub(k, mm); v = Max($0.0, w); m1 = Unsqueeze(m, $[2]); "
    "v1 = Unsqueeze(v, $[2]); d = Sub(x, m1); e = Add(v1, $1e-3); q = Sqrt(e); i = Div($1.0, q); r = Mul(i, g); "
    "n = Mul(d, r); y = Add(n, b)"
)
ROOT = "s = Pow(x, ${}); v = ReduceMean(s, $[2]); e = Add(v, $1e-6); r = Pow(e, $-0.5); n = Mul(x, r); y = Mul(n, g)"


def plain(mean_axes, variance_axes=None):
    return VARIANCE.format(f"${mean_axes}", f"${variance_axes or mean_axes}") + "y = Div(d, q)"


def behind(producer):
    return f"z = {producer}; " + plain([2]).replace("(x,", "(z,")


test_norms = table(
    fires("recognize_norm", X, TORCH, LAYER, **OPTIONS, sizes=[{"N": 0}, {"N": 2}]),
    fires("recognize_norm", X, KERAS + "h = Sub(b, o); y = Add(p, h)", LAYER, **OPTIONS),
    fires("recognize_norm", X, KERAS + "n = Neg(o); y = Add(p, n)", LAYER, **OPTIONS),
    fires("recognize_norm", X, KERAS + "y = Sub(p, o)", LAYER, **OPTIONS),
    fires("recognize_norm", X, KERAS + "n = Neg(m); k = Mul(n, r); h = Add(k, b); y = Add(p, h)", LAYER, **OPTIONS),
    stays("recognize_norm", X, KERAS + "y = Add(p, o)", **OPTIONS),
    stays(
        "recognize_norm",
        "float[8, 8] x",
        ROOT.format(2.0).replace("Mean(s, $[2])", "Mean<keepdims = 0>(s, $[1])"),
        **OPTIONS,
    ),
    fires("recognize_norm", X, FLAX, LAYER, **OPTIONS),
    fires("recognize_norm", X, ROOT.format(2.0), RMS, **OPTIONS),
    fires("recognize_norm", X, ROOT.format(2.0), "Pow ReduceMean Add Sqrt Div Mul", weights=OPTIONS["weights"]),
    fires(
        "recognize_norm",
        "float[N, 2, M, 1] x",
        behind("Conv(x, w)"),
        f"Conv {INSTANCE}",
        weights={"w": rand(2, 2, 1, 1)},
        sizes=SIGNALS[:2],
    ),
    stays("recognize_norm", SIGNAL, behind("Conv(x, w)"), "OpenCV", weights=FILTERS, sizes=SIGNALS[:2]),
    stays("recognize_norm", SIGNAL, behind("Neg(x)"), "may be empty", sizes=SIGNALS),
    stays("recognize_norm", "float[N, 2, 0] x", behind("Neg(x)")),
    fires("recognize_norm", "float[N, 3, 5, 2, 4] x", plain([1, 2, 4]), f"Transpose {INSTANCE} Transpose"),
    stays("recognize_norm", "float[N, H, 5, 2, 4] x", plain([1, 2, 4]), "may be empty", sizes=[{"N": 1, "H": 0}]),
    stays("recognize_norm", X, plain([1])),
    stays("recognize_norm", X, plain([0, 2])),
    stays("recognize_norm", X, ROOT.format(4.0), **OPTIONS),
    stays("recognize_norm", X, plain([2], [1])),
    stays("recognize_norm", X, LAST + "y = Div(x, q)", opset=23),
    stays("recognize_norm", X, plain([2]) + "; y2 = Abs(q)", "used elsewhere"),
)
