"""Models that are refused as they are read: functions that expand too far, and names that are not text."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper, numpy_helper

from shapeopt.errors import BadInput
from shapeopt.formats.reading.load import load

OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]


def value(name):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["SIZE"])


def call(level, source="x", result="y", **attributes):
    return helper.make_node(f"f{level}", [source], [result], domain="local", **attributes)


def tower(bottom, height, layer, **attributes):
    bodies = [bottom, *(layer(level) for level in range(height))]
    functions = [
        helper.make_function("local", f"f{level}", ["x"], ["y"], nodes, OPSETS, list(attributes))
        for level, nodes in enumerate(bodies)
    ]
    graph = helper.make_graph([call(height, **attributes)], "g", [value("x")], [value("y")])
    return helper.make_model(graph, opset_imports=OPSETS, functions=functions)


def twice(level):
    return [call(level, "x", "half"), call(level, "half", "y")]


SIN = [helper.make_node("Sin", ["x"], ["y"])]
HEAVY = [*SIN, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(np.zeros(1 << 18, np.float32)))]


@pytest.mark.parametrize(
    ("bottom", "fits", "too_high", "layer", "limit"),
    [
        (SIN, 17, 18, twice, "500,000 nodes"),
        (SIN, 1, 90, twice, "500,000 nodes"),
        (HEAVY, 9, 10, twice, "bytes"),
        (SIN, 99, 100, lambda level: [call(level)], "100 levels"),
        (SIN, 1, 3000, lambda level: [call(level)], "100 levels"),
    ],
)
def test_functions_expand_up_to_a_limit(bottom, fits, too_high, layer, limit):
    assert len(load(tower(bottom, fits, layer)).proto.functions) == fits + 1
    with pytest.raises(BadInput, match=f"its functions .*{limit}"):
        load(tower(bottom, too_high, layer))


def test_a_body_that_doubles_as_it_is_handed_down_counts():
    def branching(result):
        node = helper.make_node("If", ["x"], [result])
        for name in ("then_branch", "else_branch"):
            node.attribute.add(name=name, ref_attr_name="body", type=AttributeProto.GRAPH)
        return node

    def layer(level):
        return [call(level, body=helper.make_graph([branching("z")], "doubled", [], [value("z")]))]

    body = helper.make_graph([helper.make_node("Sin", ["x"], ["z"])], "body", [], [value("z")])
    assert load(tower([branching("y")], 3, layer, body=body)).proto.functions
    with pytest.raises(BadInput, match="500,000 nodes"):
        load(tower([branching("y")], 30, layer, body=body))


@pytest.mark.parametrize(
    "name", [b"NODE", b"SIZE", b"LeakyRelu", b"alpha", b"TENSOR", b"local", b"GRAPH", b"MODE", b"DOCS"]
)
def test_a_name_must_be_utf8_but_prose_need_not(name):
    nodes = [helper.make_node("LeakyRelu", ["x"], ["TENSOR"], "NODE", "DOCS", alpha=0.5, s="MODE"), call(0, "TENSOR")]
    model = tower(nodes, 0, None)
    model.graph.name, model.functions[0].node[1].op_type = "GRAPH", "unknown"
    damaged = onnx.load_from_string(model.SerializeToString().replace(name, b"\xff" + name[1:]))
    if name == b"DOCS":
        assert load(damaged).proto.functions
    else:
        with pytest.raises(BadInput, match=rf"the name '\\xff{name[1:].decode()}' is not UTF-8"):
            load(damaged)
