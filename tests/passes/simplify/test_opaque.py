from passes.cases import fires, stays, table

ANY_RANK = "float[N, M] x"  # a Squeeze without axes leaves a rank that only the run knows
ROWS = "float[2, 3] x, float[2, 3] z"


def on_any_rank(body):
    return f"a = Squeeze(x); {body}; s = Size(b); r = Reshape(b, $[-1]); t = Cast<to = 1>(s); y = Add(r, t)"


KEPT = "Squeeze Reshape Size Cast Add"

test_opaque = table(
    fires("drop_opaque_identity", ANY_RANK, on_any_rank("c = Mul($1.0, a); b = Sub(c, $0.0)"), KEPT),
    fires("drop_opaque_identity", ANY_RANK, on_any_rank("c = Cast<to = 1>(a); b = Sum(c)"), KEPT),
    fires("drop_opaque_identity", ANY_RANK, on_any_rank("c = Neg(a); b = Neg(c)"), KEPT),
    stays("drop_opaque_identity", ANY_RANK, on_any_rank("b = Mul(a, $[1.0])")),
    stays("drop_opaque_identity", ANY_RANK, on_any_rank("b = Sub($0.0, a)")),
    stays("drop_opaque_identity", ANY_RANK, on_any_rank("c = Cast<to = 7>(a); b = Cast<to = 1>(c)")),
    fires("drop_whole_scatter", ROWS, "a = ScatterND(x, i, z); y = Abs(a)", "Abs", weights={"i": [[0], [1]]}),
    stays("drop_whole_scatter", ROWS, "y = ScatterND(x, i, z)", weights={"i": [[1], [0]]}),
    stays("drop_whole_scatter", ROWS, 'y = ScatterND<reduction = "add">(x, i, z)', weights={"i": [[0], [1]]}),
)
