from passes.cases import fires, stays, table

ANY_RANK = "float[N, M] x"  # a Squeeze without axes leaves a rank that only the run knows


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
)
