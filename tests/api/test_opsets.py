"""`--opset` goes down as well as up."""

import numpy as np
import onnx
import pytest
from helpers import assert_agree, parse, rand, run

import shapeopt

WEIGHTS = {"gain": rand(7), "shift": rand(7, seed=1), "axes": np.int64([1]), "scales": np.float32([1, 1, 1.5])}


def model(body, opset=20):
    used = {name: weight for name, weight in WEIGHTS.items() if name in body}
    return parse(f"g (float[N, 4, 7] x) => (float[A, B, C] y) {{ {body} }}", opset, **used)


@pytest.mark.parametrize("opset", [17, 13, 11])
@pytest.mark.parametrize(
    "body",
    [
        'a = Gelu(x)  b = Gelu<approximate = "tanh">(a)  c = HardSwish(b)  y = Mish(c)',
        "n = LayerNormalization(x, gain, shift)  y = ReduceMean(n, axes)",
        "a, b = Split<axis = 2, num_outputs = 2>(x)  y = Concat<axis = 2>(b, a)",
        "s = Shape<start = 0, end = 3>(x)  f = Flatten(x)  e = Exp(f)  y = Reshape<allowzero = 1>(e, s)",
        "s = Shape<start = 1, end = 2>(x)  n = Shape<end = 1>(x)  m = Neg(axes)  t = Concat<axis = 0>(n, m, s)"
        "  y = Reshape<allowzero = 1>(x, t)",
        "a = Softmax<axis = 1>(x)  b = Softmax(a)  y = Hardmax(b)",
        'y = Resize<mode = "linear", antialias = 0>(x, , scales)',
        "y = AveragePool<kernel_shape = [2], dilations = [1]>(x)",
        "m = GreaterOrEqual(x, gain)  y = Where(m, x, shift)",
        """s = ReduceSum<keepdims = 0>(x)  c = Cast<to = 9>(s)
           y = If(c) <then_branch = t () => (float[A, B, C] a) { a = Gelu(x) },
                      else_branch = e () => (float[A, B, C] b) { b = ReduceMax(x, axes) }>""",
    ],
)
def test_down(body, opset):
    original, feed = model(body), {"x": rand(2, 4, 7)}
    result = shapeopt.optimize(original, opset=opset, strict=True).model
    assert result.opset_import[0].version == opset
    onnx.checker.check_model(result, full_check=True)
    assert_agree(run(original, feed), run(result, feed))


@pytest.mark.recent_runtime
def test_an_empty_batch_may_need_allowzero():
    text = """g (float[N, 8] x, float[N] z) => (float[N, A, 4] y) <int64[2] rest = {-1, 4}> {
        n = Shape(z)  target = Concat<axis = 0>(n, rest)  y = Reshape<allowzero = 1>(x, target) }"""
    feeds = [{"x": rand(count, 8), "z": rand(count)} for count in (3, 0)]
    result = shapeopt.optimize(parse(text), opset=13, strict=True, input_data=feeds)
    assert_agree([feeds[0]["x"].reshape(3, 2, 4)], run(result.model, feeds[0]))
    assert "empty tensor" in result.report.verification.notes[0]


def test_a_float16_norm_does_not_overflow():
    text = "g (float16[2, 7] x) => (float16[2, 7] y) { y = LayerNormalization(x, gain) }"
    result = shapeopt.optimize(parse(text, gain=np.float16(rand(7))), opset=13, verify=False).model
    types = {value.name: value.type.tensor_type.elem_type for value in result.graph.value_info}
    assert [types[node.output[0]] for node in result.graph.node if node.op_type == "Pow"] == [onnx.TensorProto.FLOAT]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Trilu(x)", "the Trilu that makes 'y' has no spelling there"),
        ('y = Resize<mode = "linear", antialias = 1>(x, , scales)', "has no attribute antialias"),
        ('y = Resize<coordinate_transformation_mode = "half_pixel_symmetric">(x, , scales)', "has no mode"),
        ("i = Cast<to = 2>(x)  s = Add(i, i)  y = Cast<to = 1>(s)", "unsupported type"),
    ],
)
def test_what_has_no_spelling_is_named(body, reason):
    with pytest.raises(shapeopt.BadInput, match=reason):
        shapeopt.optimize(model(body), opset=13)


@pytest.mark.parametrize("opset", [10, 13, 20])
def test_a_stale_shape_stops_nothing(opset):
    stale = parse("g (float[2, 3] x) => (float[9] y) <float[5, 5] t> { t = Sin(x)  y = Cos(t) }", 17)
    assert shapeopt.optimize(stale, opset=opset).model.opset_import[0].version == opset
