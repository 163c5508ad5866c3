import numpy as np
from helpers import rand
from passes.building import portable
from passes.cases import EXTREMES, fires, stays, table

X, INTS, TWO = "float[N] x", "int64[N] x", "float[N, 4] x, float[N, 4] z"
FLAG = "bool[N] c, float[N] x, float[N] z"
BRANCHES = "<then_branch = a () => (float[N] r) {r = Relu(x)}, else_branch = b () => (float[N] s) {s = Abs(z)}>"
BOTH_WAYS = [{"c": np.array(c), "x": rand(3), "z": rand(3, seed=1)} for c in (True, False)]

test_identities = table(
    fires("drop_neutral_operand", X, "a = Mul($1.0, x); b = Sub(a, $0.0); y = Abs(b)", "Abs"),
    fires("drop_neutral_operand", "bool[N] x", "a = Equal(x, $True); y = Not(a)", "Not"),
    stays("drop_neutral_operand", X, "y = Div($1.0, x)"),
    stays("drop_neutral_operand", X, "y = Add(x, $1e-9)"),
    stays("drop_neutral_operand", INTS, "y = Equal(x, $1)"),
    stays("drop_neutral_operand", X, "y = Mul(x, $[1.0, 1.0])", sizes=[{"N": 1}, {"N": 2}]),
    fires("absorb_operand", INTS, "y = Mul(x, $0)", "Shape ConstantOfShape", sizes=[{"N": 0}, {"N": 2}]),
    stays("absorb_operand", X, "y = Mul(x, $0.0)", feeds=EXTREMES),
    fires("drop_repetition", X, "a = Floor(x); b = Floor(a); y = Max(b, b)", "Floor"),
    fires("drop_repetition", "bool[N] x", "a = Not(x); b = Not(a); y = Cast<to = 1>(b)", "Cast"),
    stays("drop_repetition", X, "a = Sin(x); y = Sin(a)"),
    stays("drop_repetition", X, "a = Sin(x); y = Floor(a)"),
    fires("merge_integer_constants", INTS, "a = Sub(x, $5); b = Add($2, a); y = Sub(b, $END)", "Sub"),
    fires("merge_integer_constants", INTS, "a = Mul(x, $END); y = Mul(a, $3)", "Mul"),
    stays("merge_integer_constants", INTS, "a = Sub($5, x); y = Add(a, $2)"),
    stays("merge_integer_constants", INTS, "a = Div(x, $2); y = Mul(a, $2)"),
    fires("decide_where", X, "z = Exp(x); a = Where($False, z, x); y = Abs(a)", "Abs"),
    stays("decide_where", TWO, "y = Where($[True, False, True, True], x, z)"),
    fires("merge_wheres", FLAG, "a = Where(c, x, $1.0); y = Where(c, a, z)", "Where"),
    stays("merge_wheres", "bool c, float x, float[3] z", "a = Where(c, x, z); y = Where(c, a, $2.0)"),
    fires("drop_leading_ones", "float[N, 4] x, float[4] z", "a = Unsqueeze(z, $[0]); y = Add(x, a)", "Add"),
    stays("drop_leading_ones", "float[4] x, float[4] z", "a = Unsqueeze(z, $[0]); y = Add(x, a)"),
    stays("drop_leading_ones", "float[1, 4] x", "y = Max(x, w)", opset=7, weights={"w": rand(1, 4)}),
    stays("drop_leading_ones", "float[4] x, float[1, 4] z", "a = Unsqueeze(x, $[0]); y = PRelu(a, z)"),
)

test_negations = table(
    fires("subtract_negated", TWO, "a = Neg(x); y = Add(a, z)", "Sub"),
    stays("subtract_negated", TWO, "a = Neg(x); y = Sub(a, z)"),
    fires("negate_smaller_factor", INTS, "a = Mul(x, $3); y = Neg(a)", "Mul"),
    fires("negate_smaller_factor", TWO, "a = Neg(x); b = Neg(z); y = Mul(a, b)", "Mul"),
    fires("negate_smaller_factor", "float[3, N] x, float[3, 1] z", "a = Mul(x, z); y = Neg(a)", "Neg Mul"),
    stays("negate_smaller_factor", TWO, "a = Mul(x, z); y = Neg(a)"),
    fires("invert_comparison", INTS, "a = Less(x, $1); y = Not(a)", "GreaterOrEqual"),
    stays("invert_comparison", X, "a = Less(x, $1.0); y = Not(a)", feeds=EXTREMES),
    fires("swap_branches", FLAG, "a = Not(c); y = Where(a, x, z)", "Where"),
    fires(
        "swap_branches",
        "bool c, float[N] x, float[N] z",
        f"n = Not(c); y = If(n) {BRANCHES}",
        "If Relu Abs",
        feeds=BOTH_WAYS,
    ),
    stays("swap_branches", FLAG, "y2 = Not(c); y = Where(y2, x, z)"),
)

test_casts = table(
    fires("drop_cast", X, "a = Cast<to = 1>(x); y = Abs(a)", "Abs"),
    stays("drop_cast", X, "y = Cast<to = 11>(x)"),
    fires("merge_casts", "bool[N] x", "a = Cast<to = 7>(x); y = Cast<to = 1>(a)", "Cast"),
    fires("merge_casts", X, "a = Cast<to = 11>(x); b = Cast<to = 1>(a); y = Abs(b)", "Abs"),
    stays("merge_casts", X, "a = Cast<to = 10>(x); y = Cast<to = 1>(a)"),
    stays("merge_casts", INTS, "a = Cast<to = 11>(x); y = Cast<to = 7>(a)", feeds=[{"x": np.array([2**53 + 1])}]),
    stays("merge_casts", "int16[N] x", "a = Cast<to = 1>(x); y = Cast<to = 3>(a)"),
)

test_clamps = table(
    fires("merge_clamps", X, "y = Max(x, $0.0)", "Relu", feeds=EXTREMES),
    fires("merge_clamps", X, "a = Relu(x); y = Min(a, $6.0)", "Clip", feeds=EXTREMES),
    fires("merge_clamps", X, "a = Clip(x, $-1.0); y = Relu(a)", "Clip", feeds=EXTREMES),
    fires("merge_clamps", X, "a = Clip(x, $-1.0, $inf); y = Relu(a)", "Relu", feeds=EXTREMES),
    fires("merge_clamps", X, "a = Max(x, $-2.0); y = Clip(a, $-1.0, $inf)", "Clip", feeds=EXTREMES),
    fires("merge_clamps", X, "a = Clip(x, $3.0, $1.0); y = Clip(a, $-1.0, $2.0)", "Clip", feeds=EXTREMES),
    fires("merge_clamps", X, "a = Relu(x); y = Clip<min = -1.0, max = 1.0>(a)", "Clip", opset=7, feeds=EXTREMES),
    fires("merge_clamps", INTS, "a = Max(x, $1); y = Min(a, $5)", "Clip", opset=12),
    stays("merge_clamps", X, "y = Clip(x, $0.0)", feeds=EXTREMES),
    stays("merge_clamps", "float[4] x", "a = Max(x, $[0.0, 0.0, 0.0, 1.0]); y = Min(a, $5.0)"),
    stays("merge_clamps", "double[N] x", "a = Relu(x); y = Min(a, six)", opset=11, weights={"six": 6.0}),
)


def test_a_large_mask_goes_only_if_it_hides_nothing():
    mask = np.zeros((300, 300), np.float32)
    assert portable("float[2, 300, 300] x", "s = Add(x, m); y = Neg(s)", weights={"m": mask}).ops == ["Neg"]
    mask[-1, -1] = 1
    assert portable("float[2, 300, 300] x", "s = Add(x, m); y = Neg(s)", weights={"m": mask}).ops == ["Add", "Neg"]
