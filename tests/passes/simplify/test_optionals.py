import pytest
from helpers import Rewrite, parse, rand
from passes.cases import fires, stays, table

X, RULE = "float[N, 3] x", "resolve_optional"
EMPTY = "o = Optional<type = float[N, 3]>(); "
EITHER = (
    "c = OptionalHasElement(o); y = If<then_branch = t () => (float[N, 3] a) { a = OptionalGetElement(o) }, "
    "else_branch = e () => (float[N, 3] b) { b = Abs(x) }>(c)"
)

test_optionals = table(
    fires(RULE, X, "o = Optional(x); v = OptionalGetElement(o); y = Abs(v)", "Abs"),
    fires(RULE, X, "o = Optional(x); v = OptionalGetElement(o); y = Abs(v)", "Abs", opset=15),
    fires(RULE, X, "n = Neg(x); p = Optional(n); o = Identity(p); " + EITHER, "Neg"),
    fires(RULE, X, EMPTY + EITHER, "Abs"),
    fires(RULE, X, "o = Neg(x); " + EITHER, "Neg"),
    fires(RULE, X, "o = Optional(x); y = OptionalGetElement(o)", "Identity"),
    fires(
        RULE,
        X,
        "s = SequenceConstruct(x, x); o = Optional(s); t = OptionalGetElement(o); v = SequenceAt(t, $1); y = Abs(v)",
        "Abs",
    ),
    stays(RULE, X, "o = Optional(x); v = OptionalGetElement(o); y = Abs(v)", skip=(RULE,)),
)


@pytest.mark.parametrize("given", [None, rand(2, 3, seed=1)])
def test_an_optional_input_stays(given):
    model = parse(f"g ({X}, optional(float[N, 3]) o) => (float[N, 3] y) {{ {EITHER.replace(';', '')} }}")
    assert RULE not in Rewrite(model, feeds=[{"x": rand(2, 3), "o": given}]).fired
