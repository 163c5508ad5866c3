"""A graph as text."""

from textwrap import dedent

from schedule.cases import CASES, graph_of

from shapeopt.ir.printing import format_graph


def test_a_line_for_each_value():
    graph = graph_of("""(float[n,4,5,6] x) => (y) {
        a = Conv<group=2, strides=[2,1]>(x, w)  b = Transpose<perm=[0,2,3,1]>(a)  c = Mul(b, two)
        v, i = TopK(c, second)  y = LeakyRelu<alpha=0.2>(v) }""")
    assert format_graph(graph) == dedent("""\
        %0 = param() : float32[n, 4, 5, 6]  # x
        %1 = const() : float32[6, 2, 3, 2]  # w
        %2 = Conv(%0, %1, _, kernel=[3, 2], strides=[2, 1], group=2) : float32[n, 6, 2, 5]  # a
        %3 = view(%2, offset=0, subs=[n:60, 10:1, 6:10], steps=[Transpose]) : float32[n, 2, 5, 6]  # b
        %4 = const(values=[2.0]) : float32[]  # two
        %5 = Mul(%3, %4) : float32[n, 2, 5, 6]  # c
        %6 = const(values=[1]) : int64[1]  # second
        %7 = TopK(%5, %6)
        %8 = pick(%7, output=0) : float32[n, 2, 5, 1]  # v
        %9 = LeakyRelu(%8, alpha=0.2) : float32[n, 2, 5, 1]  # y
        return %9""")


def test_a_body_calls_what_it_captures_by_its_name_outside():
    graph = graph_of("""(float[2] x, bool c) => (y) {
        y = If<then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = Not(c) }>(c) }""")
    assert format_graph(graph).splitlines()[3:] == [
        "  then_branch:",
        "    %3 = Neg(%0) : float32[2]  # p",
        "    return %3",
        "  else_branch:",
        "    %4 = Not(%1) : bool[]  # q",
        "    return %4",
        "return %2",
    ]


def test_every_kind_of_argument():
    text = "\n".join(format_graph(graph_of(text)) for text in CASES.values())
    for part in ("axes=[2]", "counts_pads=True", "auto_pad=SAME_UPPER", "mode=constant", "step=1", "sizes(values=[m])"):
        assert part in text
