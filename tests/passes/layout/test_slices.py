import pytest
from helpers import rand
from passes.building import portable
from passes.cases import fires, stays, table

RULE = "compute_only_what_is_read"
X = "float[N, 64, 32] x"
W = {"weights": {"w": rand(32, 32), "scale": rand(32)}}
BLOCK = "n = LayerNormalization(x, scale); m = MatMul(n, w); a = Add(m, x);"

test_slices = table(
    fires(RULE, X, BLOCK + "y = Slice(a, $[3], $[7], $[1])", "Slice LayerNormalization MatMul Add", **W),
    fires(RULE, X, "e = Exp(x); y = Slice(e, $[9, 2], $[1, 30], $[1, 2], $[-2, 1])", "Slice Exp Slice"),
    stays(RULE, X, BLOCK + "y = Slice(a, $[0], $[32], $[1])", **W),
    stays(RULE, X, BLOCK + "y = Gather<axis = 1>(a, $0); y2 = Tanh(a)", **W),
    stays(RULE, X, "s = Softmax<axis = 1>(x); y = Gather<axis = 1>(s, $0)"),
    stays(
        RULE,
        "float[4, A, 32] x, float[4, B, 32] z",
        "s = Mul(x, z); y = Gather<axis = 1>(s, $0)",
        sizes=[{"A": 3, "B": 1}],
    ),
    stays(RULE, "float[2, C, 4, 4] x", "p = GlobalMaxPool(x); y = Slice(p, $[5], $[6], $[1])"),
    stays(
        RULE,
        "float[8, 32, T] x",
        "n = InstanceNormalization(x, scale, scale); y = Gather(n, $[1])",
        sizes=[{"T": 3}],
        **W,
    ),
    stays(
        RULE, "float[64, 32] x, float[64, 32] c", "g = Gemm(x, w, c); y = Gather(g, $5)", weights={"w": rand(32, 32)}
    ),
)


@pytest.mark.parametrize("pick", ["Gather<axis = 1>(a, $-1)", "Slice(a, $[-1], $[END], $[1])"])
def test_attention_for_the_last_token_has_one_query_and_all_keys(pick):
    body = f"""q = MatMul(x, w); k = Transpose<perm = [0, 2, 1]>(x); s = MatMul(q, k); p = Softmax(s);
        o = MatMul(p, x); a = Add(o, x); y = {pick}"""
    sizes = [{"N": 2, "T": 5}, {"N": 1, "T": 1}, *([{"N": 2, "T": 0}] if "Slice" in pick else [])]
    done = portable("float[N, T, 32] x", body, weights={"w": rand(32, 32) / 8}, sizes=sizes)
    assert RULE in done.fired
    assert done.ops[0] in ("Gather", "Slice")


def test_a_value_that_is_read_along_two_axes_stays_whole():
    body = "e = Tanh(x); t = Transpose(e); a = Add(e, t); y = Gather(a, $2)"
    assert portable("float[64, 64] x", body).ops[0] == "Tanh"
