"""`--opset` goes down as well as up."""

import numpy as np
import onnx
import pytest
from helpers import assert_agree, parse, rand, random_feed, run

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


def lowered(text, newer, opset, **weights):
    """Asserts that the result is valid, and agrees with the model."""
    original = parse(f"g {text}", newer, **{name: np.asarray(value) for name, value in weights.items()})
    result = shapeopt.optimize(original, opset=opset, verify=False).model
    onnx.checker.check_model(result, full_check=True)
    feed = random_feed(original, {"N": 3, "M": 5})
    assert_agree(run(original, feed), run(result, feed))
    return result


@pytest.mark.parametrize("opset", [10, 9, 8, 7])
@pytest.mark.parametrize(
    "body",
    [
        "a = ReduceMax(x, last)  b = Softmax<axis = -2>(x)  y = Concat<axis = -1>(a, b)",
        "a = Unsqueeze(x, last)  b = Slice(a, first, last, back)  y = Squeeze(b, last)",
        "y = Gather(x, ends)",
        "y = Gather<axis = -1>(x, ends)",
        "y = Clip(x, low, high)",
        "y = Clip(x, high, low)",
        "y = Pad(x, pads, low, last)",
        "f = Flatten<axis = -1>(x)  y = Gemm<transB = 1>(f, f)",
        "y = Resize(x, , doubled)",
        "y, i = TopK<sorted = 0>(x, one)",
        "y = Pow(x, one)",
    ],
)
def test_far_down(body, opset):
    weights = {"last": [-1], "first": [0], "back": [-2], "ends": [-1, 0, -2], "pads": [1, 2], "one": [1]}
    weights |= {"low": np.float32(-0.5), "high": np.float32(0.25), "doubled": np.float32([1, 1, 2])}
    rank = "?, ?" if "Gemm" in body else "?, ?, ?"
    result = lowered(f"(float[N, 4, 6] x) => (float[{rank}] y) {{ {body} }}", 18, opset, **weights)
    axes = [a for node in result.graph.node for a in node.attribute if a.name in ("axis", "axes")]
    assert all(min([axis.i, *axis.ints]) >= 0 for axis in axes)
    indices = {node.input[1] for node in result.graph.node if node.op_type == "Gather"}
    assert all(onnx.numpy_helper.to_array(t).min() >= 0 for t in result.graph.initializer if t.name in indices)
    assert result.ir_version == (5 if opset == 10 else 4)


QUANTIZED = "(float[N, 4] x) => (float[N, 4] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"


@pytest.mark.parametrize("scales", [[0.1], [0.1] * 4])
def test_one_scale_becomes_a_scalar(scales):
    result = lowered(QUANTIZED, 21, 12, s=np.float32(scales), z=np.zeros(len(scales), np.uint8))
    assert not any(tensor.dims for tensor in result.graph.initializer)


def test_a_scale_for_each_channel_is_refused():
    with pytest.raises(shapeopt.BadInput, match="QuantizeLinear that makes 'q' has one scale and one zero point"):
        lowered(QUANTIZED, 13, 12, s=np.float32([1, 2, 3, 4]), z=np.zeros(4, np.uint8))


def test_a_split_whose_last_part_is_shorter():
    text = "(float[N, M] x) => (float[N, ?] a, float[N, ?] b) { a, b = Split<axis = 1, num_outputs = 2>(x) }"
    lowered(text, 18, 13)
    with pytest.raises(shapeopt.BadInput, match="needs its split as a constant"):
        lowered(text, 18, 12)


@pytest.mark.parametrize(
    ("body", "newer", "opset", "reason"),
    [
        ("y = GridSample(x, x)", 20, 19, "only pictures"),
        ("y = Gelu(x)", 20, 8, "the Gelu .*is spelled with Erf, which has no spelling"),
        ("y = MaxPool<kernel_shape = [1], strides = [2], ceil_mode = 1>(x)", 22, 21, "starts in the padding"),
        ("m = ReduceMax<keepdims = 0>(x)  y = Clip(x, m)", 13, 10, "needs its min as a constant"),
        ("s = SequenceConstruct(x)  y = Identity(s)", 14, 10, "SequenceConstruct that makes .* has no spelling"),
    ],
)
def test_a_refusal_gives_the_reason(body, newer, opset, reason):
    original = parse(f"g (float[2, 4, 6] x) => (y) {{ {body} }}", newer)
    with pytest.raises(shapeopt.BadInput, match=reason):
        shapeopt.optimize(original, opset=opset, verify=False)


def test_a_function_of_another_opset_goes_down_too():
    text = """(float[N, 4] x) => (float[N, 4] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 14]> F (a) => (b) { b = Softmax<axis = 0>(a) }"""
    original, feed = parse(f"g {text}", 17, ["local"]), {"x": rand(3, 4)}
    result = shapeopt.optimize(original, opset=11, strict=True).model
    assert_agree(run(original, feed), run(result, feed))
    assert (result.ir_version, len(result.functions)) == (6, 0)


@pytest.mark.parametrize(("type", "version"), [("float", 7), ("float8e4m3fn", 9)])
def test_the_ir_version_is_the_least_that_holds_the_model(type, version):
    original = parse(f"g (float[N] x, {type}[N] unused) => (float[N] y) {{ y = Relu(x) }}", 21)
    assert shapeopt.optimize(original, opset=13, verify=False).model.ir_version == version
