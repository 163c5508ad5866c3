"""Local functions."""

import pytest
from helpers import Rewrite, parse, rand
from onnx import helper, numpy_helper

HEAD = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def model_of(call, *functions, head=HEAD):
    text = f"g (float[N, 32] x) => (float[N, 32] y) {{ {call} }}" + "".join(f"\n{head}\n{f}" for f in functions)
    return parse(text, domains=["local"])


def test_an_attribute_that_is_handed_on_but_not_given_takes_the_inner_default():
    result = Rewrite(
        model_of(
            "a = local.Outer(x)  y = local.Outer<slope = 3.0>(a)",
            "Outer <slope> (v) => (r) { r = local.Inner<rate: float = @slope>(v) }",
            "Inner <rate: float = 0.5> (v) => (r) { r = LeakyRelu<alpha: float = @rate>(v) }",
        )
    )
    assert [node.attribute[0].f for node in result.model.graph.node] == [0.5, 3.0]
    assert not result.model.functions


@pytest.mark.recent_runtime
def test_overloads_are_told_apart():
    model = model_of("a = local.F(x)  y = local.F(a)", "F (v) => (r) { r = Sin(v) }", "F (v) => (r) { r = Cos(v) }")
    model.functions[1].overload = model.graph.node[1].overload = "other"
    assert Rewrite(model).ops == ["Sin", "Cos"]


def test_operands_that_are_left_out_stay_out():
    clamp = "F (v, low) => (r, spare) { r = Clip(v, low)  spare = Neg(v) }"
    assert Rewrite(model_of("t, unread = local.F(x)  y = Sin(t)", clamp)).ops[-1] == "Sin"


def test_a_domain_that_only_a_function_imports_is_imported():
    head = '<domain: "local", opset_import: ["": 18, "com.microsoft": 1]>'
    result = Rewrite(model_of("y = local.F(x)", "F (v) => (r) { r = com.microsoft.Gelu(v) }", head=head))
    assert result.ops == ["Gelu"]


def test_a_function_of_another_opset_stays_with_those_that_it_calls():
    model = model_of(
        "a = local.Old(x)  y = local.Inner(a)",
        "Old (v) => (r) { t = local.Inner(v)  r = Sin(t) }",
        "Inner (v) => (r) { r = Cos(v) }",
    )
    model.functions[0].opset_import[0].version = 17
    assert Rewrite(model).ops == ["Old", "Inner"]


def test_a_weight_inside_is_stored_once_for_all_calls():
    model = model_of("a = local.F(x)  y = local.F(a)", "F (v) => (r) { t = MatMul(v, w)  r = Tanh(t) }")
    weight = helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(rand(32, 32)))
    model.functions[0].node.insert(0, weight)
    assert [list(tensor.dims) for tensor in Rewrite(model).model.graph.initializer] == [[32, 32]]


def test_a_function_is_not_taken_for_a_later_standard_operator_of_its_name():
    text = """g (float[N, 2] x) => (int64[2] y) { t = Gelu(x)  y = Shape(t) }
        <domain: "", opset_import: ["": 18]>
        Gelu (v) => (r) { r = Concat<axis = 1>(v, v) }"""
    assert Rewrite(parse(text), feeds=[]).ops == ["Gelu", "Shape"]
