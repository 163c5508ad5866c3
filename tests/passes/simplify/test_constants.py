import numpy as np
from helpers import rand
from passes.building import portable
from passes.cases import fires, stays, table

X = "float[N, 32] x"
W = {"w": rand(32, 32)}
SIZE = "s = Shape(x); n = Gather(s, $0); "
EMPTY_TOO = [{"N": n} for n in (0, 1, 5)]

test_constants = table(
    fires("fold_small_constants", X, "a = Cos($2.0); y = Max(x, a)", "Max"),
    stays("fold_small_constants", X, "a = RandomUniformLike<low = 1.0, high = 1.0>($2.0); y = Max(x, a)"),
    fires("fold_constants", X, "a = Tanh(w); b = Transpose(a); y = MatMul(x, b)", "MatMul", weights=W),
    stays("fold_constants", X, "a = Tanh(w); b = MatMul(x, a); y = MatMul(b, w)", "would grow", weights=W),
    stays("fold_constants", X, "y2 = Expand($1.0, $[512, 512]); y = Abs(x)"),
    fires(
        "fold_empty",
        "float[0, 3] e, float[N, 3] x",
        "a = Transpose(e); b = Transpose(a); y = Concat<axis = 0>(b, x)",
        "Identity",
    ),
    stays("fold_empty", X, "y = NonZero(x)", sizes=EMPTY_TOO),
    fires(
        "share_equal_weights",
        X,
        "a = MatMul(x, w); b = MatMul(x, v); y = Mul(a, b)",
        "MatMul Mul",
        weights=W | {"v": W["w"]},
    ),
    stays("share_equal_weights", X, "a = MatMul(x, w); y = MatMul(a, v)", weights=W | {"v": np.triu(W["w"], -30)}),
)

test_sizes = table(
    fires("fold_sizes", X, SIZE + "a = Mul(n, $6); b = Div(a, $2); c = Sub(b, n); d = Mod(c, $2); y = Add(d, $1)", ""),
    fires("decide_size_comparisons", X, SIZE + "y = Equal(n, $-1)", "", sizes=EMPTY_TOO),
    stays("decide_size_comparisons", X, SIZE + "y = Equal(n, $0)", "do not decide", sizes=EMPTY_TOO),
)


def test_a_size_that_may_be_negative_is_divided_towards_zero():
    result = portable(X, SIZE + "a = Sub(n, $4); y = Div(a, $3)", sizes=EMPTY_TOO)
    assert "do not decide a sign" in result.refusals["fold_sizes"]


def test_sizes_that_wrap_around_are_left_to_the_runtime():
    body = SIZE + "a = Cast<to = 6>(n); b = Mul(a, big); c = Mul(b, big); y = Div(c, big)"
    assert portable(X, body, weights={"big": np.int32(1000003)}, sizes=EMPTY_TOO).ops[-1] == "Div"


def test_a_run_of_float16_operators_folds_to_what_the_runtime_gives():
    body = "s = Cast<to = 10>($0.3337); a = Mul(w, s); b = Mul(a, s); y = Max(x, b)"
    assert portable("float16[64] x", body, weights={"w": rand(64).astype(np.float16)}, tolerance=0).ops == ["Max"]
