import pytest
from formats.weighted import parse

from shapeopt.errors import BadInput
from shapeopt.formats.reading.load import load
from shapeopt.formats.walk import all_nodes, captured_names

BRANCHES = """g (bool c, float x) => (float y) {
    y = If(c) <then_branch = t () => (float t) { t = Add(u, a)  u = Neg(x) }, else_branch = e () => (float b) {}>
    a = Abs(x)
    b = local.Unknown(x, , a)
}"""


def order(graph):
    return " ".join(node.output[0] for node in all_nodes(graph))


def test_nodes_move_only_when_needed():
    model = parse("g (float x) => (float d) { a = Neg(x)  d = Add(c, b)  e = Neg(x)  b = Neg(x)  c = Neg(x) }")
    assert order(load(model).proto.graph) == "a b c d e"


def test_captures_count_and_bodies_are_sorted():
    assert order(load(parse(BRANCHES)).proto.graph) == "a b y u t"


def test_captured_names():
    graph = parse(BRANCHES).graph
    assert [captured_names(attribute.g) for attribute in graph.node[0].attribute] == [["a", "x"], ["b"]]
    assert captured_names(graph) == []


def test_functions_are_sorted():
    model = parse("""g (float x) => (float y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 21]> F (a) => (c) { c = Neg(b)  b = Neg(a) }""")
    assert order(load(model).proto.functions[0]) == "b c"


def test_a_deep_chain_in_reverse():
    steps = range(1, 5001)
    model = parse(f"g (float v0) => (float v5000) {{ {' '.join(f'v{i} = Neg(v{i - 1})' for i in reversed(steps))} }}")
    assert order(load(model).proto.graph) == " ".join(f"v{i}" for i in steps)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{ y = Neg(a)  [loop] a = Neg(b)  b = Neg(a) }", "the graph has a cycle through the Neg node 'loop'"),
        ("{ y = Neg(y) }", "the graph has a cycle through the Neg node that makes 'y'"),
        ("{ y = If(x) <then_branch = t () => (float t) { t = Neg(y) }> }", "the graph has a cycle through the If"),
        ("{ y = Neg(z) }", "the graph uses 'z', which no input, initializer or node defines"),
        ("{ z = Neg(x) }", "the graph uses 'y', which no"),
        ("{ y = If(x) <then_branch = t () => (float t) { t = Neg(z) }> }", "the graph uses 'z', which no"),
        ("{ y = Neg(x)  y = Abs(x) }", "'y' is defined twice, the second time by the Abs node"),
        ('{ y = local.F(x) } <domain: "local"> F (a) => (b) { b = local.F(a) }', "function 'F' calls itself"),
        ('{ y = local.F(x) } <domain: "local"> F (a) => (b) { b = Neg(x) }', "function 'F' uses 'x', which no"),
    ],
)
def test_a_graph_with_no_order(body, cause):
    with pytest.raises(BadInput, match=f"^the model: {cause}"):
        load(parse(f"g (float x) => (float y) {body}"))
