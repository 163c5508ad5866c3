"""Names, notes and declared types in the written model."""

import onnx
from helpers import Rewrite, parse, rand

from shapeopt.formats.reading.load import load
from shapeopt.formats.wiring import same_model


def shape_of(value):
    return [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]


def test_notes_stay_on_nodes_weights_and_values():
    model = parse(
        "g (float[3] x) => (float[3] y) <float[3] t> { i = Identity(x)  t = Mul(i, w)  y = Sin(t) }", w=rand(3)
    )
    model.graph.node[1].name = "scale"

    def noted(graph):
        return next(node for node in graph.node if node.name == "scale"), graph.initializer[0], graph.value_info[0]

    for item in noted(model.graph):
        item.doc_string = "why"
        item.metadata_props.add(key="from", value="here")
    for item in noted(Rewrite(model).model.graph):
        assert (item.doc_string, item.metadata_props[0].value) == ("why", "here")


def test_repeated_node_names_become_distinct():
    model = parse("g (float[N] x) => (float[N] y) { t = Sin(x)  y = Sin(t) }")
    for node in model.graph.node:
        node.name = "same"
    first, second = Rewrite(model, feeds=[]).model.graph.node
    assert first.name == "same" != second.name


def test_stale_shapes_are_replaced_by_true_ones():
    text = "g (float[N, 3] x) => (float[1, ?] y) <float[1, 3] t> { t = Concat<axis = 0>(x, x)  y = Sin(t) }"
    graph = Rewrite(text, feeds=[]).model.graph
    assert [shape_of(value) for value in (*graph.value_info, *graph.output)] == [["2*N", 3]] * 2


def test_sizes_that_only_share_a_name_get_names_of_their_own():
    text = "g (float[N] a, float[N] b) => (float[?] y) { p = Sin(a)  q = Sin(b)  y = Concat<axis = 0>(p, q) }"
    p, q = Rewrite(text, feeds=[{"a": rand(2), "b": rand(3)}]).model.graph.value_info
    assert len({*shape_of(p), *shape_of(q), "N"}) == 3


def test_a_runtime_cannot_build_on_a_false_output_size():
    text = """g (float[N] x) => (int64[1, 1] y, int64[2] s) { t = NonZero(x)  y = Identity(t)  s = Shape(t) }"""
    Rewrite(text, sizes=[{"N": 3}])


def test_only_what_cannot_be_inferred_is_described_where_the_file_would_grow():
    chain = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(200))
    model = parse(f"g (float[N, 3] x) => (float[?, 3] y) {{ t0 = Concat<axis = 0>(x, x) {chain} y = Cos(t200) }}")
    result = Rewrite(model).model
    assert [value.name for value in result.graph.value_info] == ["t0"]
    assert result.ByteSize() <= 1.02 * model.ByteSize()
    inferred = onnx.shape_inference.infer_shapes(result).graph.value_info
    assert [shape_of(value) for value in inferred] == [["2*N", 3]] * 201


def test_wiring_ignores_names_and_order():
    a, b, c = (
        load(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))
        for nodes in (
            "p = Sin(x)  q = Cos(x)  y = Sub(p, q)",
            "u = Cos(x)  v = Sin(x)  y = Sub(v, u)",
            "p = Sin(x)  q = Cos(x)  y = Sub(q, p)",
        )
    )
    assert same_model(a, b) and not same_model(a, c)


def test_merging_weights_is_a_change():
    text = "g (float[N, 32] x) => (float[N, 32] y) { p = MatMul(x, a)  q = Sin(p)  y = MatMul(q, b) }"
    result = Rewrite(parse(text, a=rand(32, 32), b=rand(32, 32)))
    assert not result.result.is_unchanged
