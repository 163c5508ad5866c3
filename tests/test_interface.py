"""The options that change what a model takes and gives, through the command line."""

import shlex

import numpy as np
import onnx
import pytest
from helpers import assert_agree, parse, rand, run
from shapeopt_cli.main import run as main

LAYERS = """g (float[batch, length, 32] x, float[batch, length, 32] mask) => (float[batch, length, 32] y) {
    h = MatMul(x, w)  shape = Shape(mask)  same = Reshape(h, shape)  r = Relu(same)  y = Mul(r, mask) }"""
W = rand(32, 32)


@pytest.fixture
def optimize(tmp_path, capsys):
    """Gives the written model, or the complaint about bad usage."""

    def optimized(model, flags):
        onnx.save(model, tmp_path / "m.onnx")
        status = main(["optimize", str(tmp_path / "m.onnx"), "--no-verify", *shlex.split(flags)])
        if status == 2:
            assert not (tmp_path / "m.opt.onnx").exists()
            return " ".join(capsys.readouterr().err.split())
        result = onnx.load(tmp_path / "m.opt.onnx")
        onnx.checker.check_model(result, full_check=True)
        return result

    return optimized


def shapes(values):
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


def ops(model):
    return [node.op_type for node in model.graph.node]


def test_input_shapes_fix_the_outputs_too(optimize):
    result = optimize(parse(LAYERS, w=W), "--input-shape x:1,5,32 --input-shape mask:1x5x32")
    assert shapes(result.graph.output) == {"y": [1, 5, 32]}
    assert "Reshape" not in ops(result)


def test_an_only_input_needs_no_name(optimize):
    result = optimize(parse("g (float[N, M] x) => (float[N, M] y) { y = Sin(x) }"), "--input-shape 2,3")
    assert shapes(result.graph.output) == {"y": [2, 3]}


def test_an_output_size_that_is_known_is_written(optimize):
    text = "g (float[N, 4] x) => (float[rows, columns] y) { y = Concat<axis = 1>(x, x) }"
    assert shapes(optimize(parse(text), "").graph.output) == {"y": ["rows", 8]}


def test_a_dim_is_fixed_wherever_it_is_named(optimize):
    graph = optimize(parse(LAYERS, w=W), "--dim batch=3").graph
    assert list(shapes([*graph.input, *graph.output]).values()) == [[3, "length", 32]] * 3


def test_names_are_facts_only_if_they_are_trusted(optimize):
    assert "Reshape" in ops(optimize(parse(LAYERS, w=W), ""))
    assert ops(optimize(parse(LAYERS, w=W), "--trust-dim-names")) == ["MatMul", "Relu", "Mul"]


def test_a_cut_keeps_what_lies_between(optimize):
    result = optimize(parse(LAYERS, w=W), "--inputs same --outputs r")
    assert (ops(result), list(result.graph.initializer)) == (["Relu"], [])
    assert_agree([np.maximum(rand(2, 3, 32), 0)], run(result, {"same": rand(2, 3, 32)}))


def test_a_cut_at_one_result_of_a_node_keeps_the_other(optimize):
    model = parse("g (float[4] x) => (float[2] y) { a, b = Split<num_outputs = 2>(x)  y = Sub(a, b) }")
    feed = {"a": rand(2), "x": rand(4)}
    assert_agree([feed["a"] - feed["x"][2:]], run(optimize(model, "--inputs a"), feed))


def test_a_cut_may_be_given_a_shape(optimize):
    result = optimize(parse(LAYERS, w=W), "--inputs same --outputs r --input-shape same:2,3,32")
    assert shapes(result.graph.output) == {"r": [2, 3, 32]}


def test_a_cut_sees_through_local_functions(optimize):
    text = """g (float[2] x) => (float[2] y) { t = local.F(x)  y = Cos(t) }
        <domain: "local", opset_import: ["": 18]> F (v) => (r) { r = Sin(v) }"""
    result = optimize(parse(text, domains=["local"]), "--outputs t")
    assert (ops(result), shapes(result.graph.output)) == (["Sin"], {"t": [2]})


def test_a_weight_may_become_an_input(optimize):
    result = optimize(parse(LAYERS, w=W), "--inputs w --outputs h")
    assert shapes(result.graph.input) == {"w": [32, 32], "x": ["batch", "length", 32]}


def test_kept_tensors_survive_but_are_no_outputs(optimize):
    result = optimize(parse(LAYERS, w=W), "--trust-dim-names --keep-tensor same --keep-tensor shape")
    assert {"same", "shape"} <= {name for node in result.graph.node for name in node.output}
    assert list(shapes(result.graph.output)) == ["y"]


DEFAULT = "g (float[2] x, float[2] k) => (float[2] y) <float[2] k = {1, 1}> { t = Mul(x, k)  y = Sin(t) }"


def test_defaults_are_constants_only_when_frozen(optimize):
    assert ops(optimize(parse(DEFAULT), "")) == ["Mul", "Sin"]
    frozen = optimize(parse(DEFAULT), "--freeze-initializers")
    assert (ops(frozen), list(shapes(frozen.graph.input))) == (["Sin"], ["x"])


def test_defaults_are_constants_before_ir_4(optimize):
    model = parse(DEFAULT, opset=7)
    model.ir_version = 3
    result = optimize(model, "")
    assert (result.ir_version, ops(result), list(shapes(result.graph.input))) == (4, ["Sin"], ["x"])


@pytest.mark.parametrize(("old", "new"), [(9, 18), (13, 11)])
def test_another_opset_keeps_results_weights_and_notes(optimize, old, new):
    model = parse("g (float[N, 32] x) => (float[N, 32] y) { h = MatMul(x, w)  y = Softmax<axis = 1>(h) }", old, w=W)
    model.graph.node[0].metadata_props.add(key="layer", value="first")
    result, feed = optimize(model, f"--opset {new}"), {"x": rand(3, 32)}
    assert result.opset_import[0].version == new
    assert result.graph.node[0].metadata_props[0].value == "first"
    assert_agree(run(model, feed), run(result, feed))


@pytest.mark.parametrize(
    ("node", "old", "new", "reason"),
    [
        ("Resize(x, scales)", 10, 11, "may shrink"),
        ("AveragePool<kernel_shape = [2], dilations = [2]>(x)", 19, 18, "dilations"),
    ],
)
def test_a_conversion_that_would_go_wrong_is_refused(optimize, node, old, new, reason):
    model = parse(f"g (float[1, 2, 5] x) => (float[1, 2, N] y) {{ y = {node} }}", old, scales=np.float32([1, 1, 0.6]))
    assert reason in optimize(model, f"--opset {new}")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--input-shape x:1,5", "needs 3 sizes"),
        ("--input-shape x:1,5,31", "is 32, not 31"),
        ("--input-shape 1,5,32", "needs a name"),
        ("--input-shape z:1", "no tensor input 'z'"),
        ("--dim width=2", "no input has a size named 'width'"),
        ("--outputs z", "no tensor 'z'"),
        ("--keep-tensor z", "no tensor 'z'"),
    ],
)
def test_a_wrong_request_is_named(optimize, flags, complaint):
    assert complaint in optimize(parse(LAYERS, w=W), flags)
