"""A fixed height or width changes, and the result is what an export at the new size would be."""

import numpy as np
import onnx
import pytest
from api.models import named
from helpers import assert_agree, parse, rand, run

import shapeopt
from shapeopt.pipeline.resize import resizes

WEIGHTS = {"conv": rand(4, 4, 3, 3), "mix": rand(4, 16, 1, 1), "dense": rand(4, 4), "token": rand(1, 1, 4)}
HALF = "Conv <pads=[1, 1, 1, 1], strides=[2, 2]> (x, conv)"
TOKENS = "f = Reshape(x, $[1, 4, H * W]) t = Transpose <perm=[0, 2, 1]> (f)"


def model(body, height=16, width=16, inputs="float[1, 4, H, W] x", outputs="y"):
    """`$[...]` is a list of integers and `%[...]` one of floats. Both may compute with the sizes `H` and `W`."""
    weights = {name: weight for name, weight in WEIGHTS.items() if name in body}
    for mark, kind in (("$[", np.int64), ("%[", np.float32)):
        while mark in body:
            text = body.partition(mark)[2].partition("]")[0]
            weights[name := f"k{len(weights)}"] = kind(eval(f"[{text}]", {"H": height, "W": width}))
            body = body.replace(f"{mark}{text}]", name)
    inputs = inputs.replace("H", str(height)).replace("W", str(width))
    return onnx.shape_inference.infer_shapes(named(parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **weights)))


def resized(original, height, width, **options):
    return shapeopt.optimize(original, input_shapes={"x": (1, 4, height, width)}, **options)


def assert_as_exported(result, body, height, width):
    feed = {"x": rand(1, 4, height, width)}
    assert_agree(run(model(body, height, width), feed), run(result, feed))


FOLLOWING = {
    "convolution": f"y = {HALF}",
    "tokens and back": f"""{TOKENS} m = MatMul(t, dense) b = Transpose <perm=[0, 2, 1]> (m)
        y = Reshape(b, $[1, 4, H, W])""",
    "rows and columns swapped": "t = Transpose <perm=[0, 1, 3, 2]> (x) y = Reshape(t, $[4 * W, H])",
    "groups": "g = Reshape(x, $[1, 2, -1]) s = Softmax(g) y = Reshape(s, $[1, 4, H, W])",
    "blocks into channels": """b = Reshape(x, $[1, 4, H // 2, 2, W // 2, 2])
        t = Transpose <perm=[0, 1, 3, 5, 2, 4]> (b) c = Reshape(t, $[1, 16, H // 2, W // 2]) y = Conv(c, mix)""",
    "skip": f"h = {HALF} u = Resize(h, , , $[1, 4, H, W]) y = Add(u, x)",
    "doubled": "y = Resize(x, , , $[1, 4, 2 * H, 2 * W])",
    "pooled and spread": "p = GlobalAveragePool(x) y = Resize(p, , , $[1, 4, H, W])",
    "pool that rounds up": """p = MaxPool <kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1> (x)
        c = Conv <pads=[1, 1, 1, 1]> (p, conv) y = Resize(c, , , $[1, 4, H, W])""",
    "class token": f"{TOKENS} c = Concat <axis=1> (token, t) s = Softmax <axis=1> (c) y = Gather <axis=1> (s, $[0])",
    "attention": f"{TOKENS} s = MatMul(t, f) d = Div(s, %[2]) p = Softmax(d) m = MatMul(p, t) y = Mul(m, %[0.3])",
    "computed mean": "s = ReduceSum(x, $[2, 3]) n = Size(x) c = Cast <to=1> (n) y = Div(s, c)",
}


@pytest.mark.parametrize("body", FOLLOWING.values(), ids=FOLLOWING)
@pytest.mark.parametrize("sizes", [(24, 10), ("height", -1)], ids=["fixed", "free"])
def test_the_result_is_the_export_at_the_new_size(body, sizes):
    assert_as_exported(resized(model(body), *sizes, verify=False).model, body, 24, 10)


BAKED = {
    "table of positions": ("y = Add(x, %[*range(W)])", "Add .* needs a size of 16"),
    "classifier": ("f = Reshape(x, $[-1, 4 * H * W]) y = MatMul(f, %[*range(4 * H * W)])", "MatMul"),
    "mean by division": ("s = ReduceSum(x, $[2, 3]) r = Relu(s) y = Mul(r, %[0.7 / H / W])", "Mul .* a sum"),
    "division before a sum": ("d = Div(x, %[4 * H * W]) y = ReduceSum(d)", "Div .* number 1024"),
    "Bessel's correction": ("m = ReduceMean(x) y = Mul(m, %[4 * H * W / (4 * H * W - 1)])", "Mul"),
    "row of a peak": ("f = Flatten <axis=2> (x) a = ArgMax <axis=1> (f) y = Div(a, $[W])", "Div .* a position"),
    "boxes in pixels": ("p = GlobalMaxPool(x) y = Mul(p, %[W, H])", "Mul .* number 16"),
    "global pool": ("y = AveragePool <kernel_shape=[16, 16]> (x)", "AveragePool .* window of 16"),
    "adaptive pool": ("y = AveragePool <kernel_shape=[4, 4], strides=[4, 4]> (x)", "AveragePool"),
    "windows": ("w = Reshape(x, $[4, H // 8, 8, W]) y = Softmax <axis=2> (w)", "Reshape .* 2 by 8"),
    "one window": ("w = Reshape(x, $[1, 4, H // 16, 16, W // 16, 16]) y = Softmax(w)", "single window"),
    "quarter": ("y = Slice(x, $[0], $[H // 4], $[2])", "Slice .* position 4"),
    "roll": ("y = Slice(x, $[-H // 4], $[2**62], $[2])", "Slice .* position -4"),
    "middle": ("y = Gather <axis=2> (x, $[H // 2])", "Gather .* position 8"),
    "sort": ("y, i = TopK(x, $[W])", "TopK"),
    "padded to a size": ("y = Pad(x, $[0, 0, 0, 0, 0, 0, 32 - H, 32 - W])", "Pad"),
    "spread": ("p = GlobalMaxPool(x) y = Expand(p, $[1, 4, H, W])", "Expand"),
    "preprocessing": ("r = Resize(x, , , $[1, 4, 16, 16]) y = Conv(r, conv)", "Resize"),
    "thumbnail": (f"h = {HALF} y = Resize(h, , , $[1, 4, 4, 4])", "Resize"),
    "anchors": ("y = Identity(%[*range(H * W)])", "output 'y' is a constant"),
}


@pytest.mark.parametrize(("body", "reason"), BAKED.values(), ids=BAKED)
def test_a_node_that_is_made_for_the_old_size_is_named(body, reason):
    with pytest.raises(shapeopt.BadInput, match=reason):
        resized(model(body), 32, 32, verify=False)


SAME = "y = Conv <pads=[0, 0, 1, 1], strides=[2, 2]> (x, conv)"


@pytest.mark.parametrize("body", [SAME, FOLLOWING["skip"]])
def test_sizes_at_which_the_export_could_differ_are_refused(body):
    with pytest.raises(shapeopt.BadInput, match="try 20 or 22 for axis 2"):
        resized(model(body), 21, 16)
    assert_as_exported(resized(model(body), 20, 6, verify=False).model, body, 20, 6)


def test_a_free_size_comes_with_its_condition():
    assert "keep h at 16 plus or minus a multiple of 2" in resized(model(FOLLOWING["skip"]), "h", 16).report.hints[0]
    with pytest.raises(shapeopt.BadInput, match="cannot be free"):
        resized(model(SAME), "h", 16)


def test_even_pads_of_tensorflow_depend_on_the_size_too():
    original = model(f"y = {HALF}", 15, 15)
    resized(original, 16, 16, verify=False)
    original.producer_name = "tf2onnx"
    with pytest.raises(shapeopt.BadInput, match="leaves 1 when divided by 2"):
        resized(original, 16, 16)


def test_inputs_that_must_fit_change_together():
    original = model("y = Mul(x, mask)", inputs="float[1, 4, H, W] x, float[H, W] mask")
    with pytest.raises(shapeopt.BadInput, match="to fit 'mask'"):
        resized(original, 8, 8)
    result = shapeopt.optimize(original, input_shapes={"x": (1, 4, 8, 8), "mask": (8, 8)})
    assert result.report.resized_axes == ["x[2]=8", "x[3]=8", "mask[0]=8", "mask[1]=8"]


def test_the_batch_changes_with_the_size_and_the_report_says_what_was_compared():
    original, options = model(FOLLOWING["tokens and back"]), {"input_shapes": {"x": (2, 4, 6, 8)}}
    result = shapeopt.optimize(original, **options)
    assert [size.dim_value for size in result.model.graph.output[0].type.tensor_type.shape.dim] == [2, 4, 6, 8]
    for verification in (result.report.verification, shapeopt.verify(original, result.model, **options)):
        assert "not with a new export" in verification.notes[-1]


def test_minus_one_beside_a_size_that_is_set_may_stay():
    original = model(f"y = {HALF}", inputs="float[n, 4, H, W] x")
    report = shapeopt.optimize(original, input_shapes={"x": (1, -1, -1, -1)}, verify=False).report
    assert (report.fixed_axes, report.resized_axes) == (["x[0]=1"], [])


def test_a_fault_at_the_old_size_is_caught(monkeypatch):
    monkeypatch.setattr(resizes, "_size", lambda call, sizes, axis, old: call.x.shape[axis])
    with pytest.raises(shapeopt.CheckFailed, match="at the old one"):
        resized(model(f"h = {HALF} y = Resize(h, , , $[1, 4, H, W])"), 8, 8)
