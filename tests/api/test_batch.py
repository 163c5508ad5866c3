"""A fixed batch is freed or changed, and each sample gets what the original gives it."""

import numpy as np
import onnx
import pytest
from api.models import named, operators
from helpers import assert_agree, parse, rand, run

import shapeopt
from shapeopt.pipeline.batch.rebuild import Rebuilder

WEIGHTS = {"w": rand(8, 8), "token": rand(1, 1, 8), "filters": rand(2, 2, 1, 1), "gates": rand(1, 12, 8)}
WEIGHTS |= {"loop": rand(1, 12, 3), "scale": np.float32(0.05), "zero": np.int8(0)}


def model(body, batch=1, inputs="float[B, 4, 8] x", **weights):
    """`B` is the batch, and `$(...)` a constant list, which may compute with it."""
    while "$(" in body:
        sizes = body.partition("$(")[2].partition(")")[0]
        weights[name := f"k{len(weights)}"] = np.int64(eval(f"[{sizes}]", {"B": batch, "counting": range(64)}))
        body = body.replace(f"$({sizes})", name)
    used = {name: weight for name, weight in WEIGHTS.items() if name in body}
    made = named(parse(f"g ({inputs.replace('B', str(batch))}) => (y) {{ {body} }}", **used | weights))
    return onnx.shape_inference.infer_shapes(made)


def assert_sample_by_sample(original, result, batch, count, axis=0):
    declared = {
        value.name: [d.dim_value or 4 for d in value.type.tensor_type.shape.dim] for value in original.graph.input
    }
    feeds = [{name: rand(*shape, seed=seed) for name, shape in declared.items()} for seed in range(count)]
    expected = np.concatenate([run(original, feed)[0] for feed in feeds], axis)
    joined = {name: np.concatenate([f[name] for f in feeds], shape.index(batch)) for name, shape in declared.items()}
    assert_agree([expected], run(result, joined))


CASES = {
    "heads": """h = Reshape(x, $(B, 4, 2, 4))  t = Transpose<perm = [0, 2, 1, 3]>(h)  m = Reshape(t, $(2 * B, 4, 4))
        s = MatMul(m, m)  p = Softmax(s)  y = Reshape(p, $(B, -1))""",
    "time first": """t = Transpose<perm = [1, 0, 2]>(x)  r = Reshape(t, $(4 * B, 8))  p = Gemm(r, w)
        s = Reshape(p, $(4, B, 8))  y = Transpose<perm = [1, 0, 2]>(s)""",
    "class token": "t = Expand(token, $(B, 1, 8))  y = Concat<axis = 1>(t, x)",
    "baked bias": "t = Expand(token, $(B, 4, 8))  s = Sin(t)  y = Add(x, s)",
    "resize to sizes": """i = Reshape(x, $(B, 2, 4, 4))  c = Conv(i, filters)
        y = Resize<mode = "linear">(c, , , $(B, 2, 6, 6))""",
    "split and reduce": """a, b = Split<axis = 2, num_outputs = 2>(x)  p = Mul(a, b)
        y = ReduceMax<keepdims = 0>(p, $(1))""",
    "as strided": """f = Reshape(x, $(-1))  i = Reshape($(*counting[: B * 32]), $(B, 32, 1))
        g = Gather(f, i)  y = Reshape(g, $(B, 32))""",
    "whole slice": "y = Slice(x, $(0, 1), $(B, 3), $(0, 1))",
    "top k": "v, i = TopK(x, $(3))  y = GatherElements<axis = 2>(x, i)",
    "einsum": 'y = Einsum<equation = "...td,...sd->...ts">(x, x)',
    "quantized": """q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        y = Reshape(d, $(B, 32))""",
    "recurrent": """t = Transpose<perm = [1, 0, 2]>(x)  h = ConstantOfShape<value = float[1] {0.5}>($(1, B, 3))
        all, last = LSTM<hidden_size = 3>(t, gates, loop, , , h)  y = Reshape(last, $(B, 3))""",
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("body", CASES.values(), ids=CASES)
def test_a_freed_batch(body, batch):
    original = model(body, batch)
    result = shapeopt.optimize(original, dynamic_batch=True, strict=True)
    assert result.report.batch_axes == ["x[0]=batch"]
    assert result.model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert_sample_by_sample(original, result.model, batch, 3)
    assert shapeopt.inspect(result.model, dynamic_batch=True).status == "unchanged"


@pytest.mark.parametrize("batch", [1, 2])
def test_a_flatten_stays_one(batch):
    body = """p = MatMul(x, w)  f = Flatten<axis = 2>(p)  n = BatchNormalization(f, each, each, each, each)
        y = Reshape(n, $(B, 4, 8))"""
    original = model(body, batch, each=np.abs(rand(8)) + 1)
    result = shapeopt.optimize(original, dynamic_batch=True, strict=True, skip=["simplify", "algebra", "layout"]).model
    assert operators(result)[:2] == ["MatMul", "Flatten"]
    assert_sample_by_sample(original, result, batch, 3)


def test_a_flatten_of_one_sample_may_keep_the_samples_apart():
    original = model("f = Flatten<axis = 0>(x)  y = Softmax(f)")
    assert_sample_by_sample(original, shapeopt.optimize(original, dynamic_batch=True, strict=True).model, 1, 3)


def test_a_changed_batch_is_fixed():
    original = model(CASES["heads"])
    result = shapeopt.optimize(original, input_shapes={"": (5, 4, 8)}).model
    assert [d.dim_value for d in result.graph.output[0].type.tensor_type.shape.dim] == [5, 32]
    assert_sample_by_sample(original, result, 1, 5)
    assert not shapeopt.verify(original, result, input_shapes={"x": (5, 4, 8)}).mismatch


def test_other_sizes_stay_dynamic():
    original = model("r = Reshape(x, $(-1, 8))  p = MatMul(r, w)  y = Reshape(p, $(B, -1, 8))", 1, "float[B, T, 8] x")
    result = shapeopt.optimize(original, dynamic_batch=True).model
    assert [d.dim_param for d in result.graph.input[0].type.tensor_type.shape.dim] == ["batch", "T", ""]
    assert_sample_by_sample(original, result, 1, 3)


def test_a_state_may_have_its_batch_in_another_axis():
    original = model(
        "t = Transpose<perm = [1, 0, 2]>(x)  y = Add(t, state)", 1, "float[B, 4, 8] x, float[4, B, 8] state"
    )
    result = shapeopt.optimize(original, dynamic_batch=True)
    assert result.report.batch_axes == ["x[0]=batch", "state[1]=batch"]
    assert_sample_by_sample(original, result.model, 1, 3, axis=1)


def test_a_setting_is_shared_by_the_samples():
    result = shapeopt.optimize(model("y = Mul(x, gain)", 1, "float[1] gain, float[B, 4, 8] x"), dynamic_batch=True)
    assert (result.report.batch_axes, operators(result.model)) == (["x[0]=batch"], ["Mul"])


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("body", "node"),
    [
        ("m = ReduceMean(x, $(0))  y = Sub(x, m)", "ReduceMean node '/net/m' mixes"),
        ("y = Softmax<axis = 0>(x)", "Softmax node '/net/y' mixes"),
        ("f = Flatten(x)  t = Transpose(f)  y = MatMul(t, f)", "MatMul node '/net/y' mixes"),
        ("f = Flatten(x)  t = Transpose(f)  y = MatMul(f, t)", "MatMul node '/net/y' mixes"),
        ("f = Reshape(x, $(-1))  y = Softmax(f)", "Softmax node '/net/y' mixes"),
        ("y = Concat<axis = 0>(x, x)", "Concat node '/net/y' mixes"),
        ("q, s, z = DynamicQuantizeLinear(x)  y = Cast<to = 1>(q)", "DynamicQuantizeLinear node '/net/q' is not known"),
    ],
)
def test_a_model_that_mixes_samples_is_refused(body, node, batch):
    with pytest.raises(shapeopt.BadInput, match=node):
        shapeopt.optimize(model(body, batch), dynamic_batch=True, verify=False)


def test_a_constant_that_differs_by_sample_is_refused():
    with pytest.raises(shapeopt.BadInput, match="Add node '/net/y' treats the samples of a batch differently"):
        shapeopt.optimize(model("y = Add(x, each)", 2, each=rand(2, 1, 8)), input_shapes={"x": (4, 4, 8)})


def test_samples_that_land_in_the_wrong_place_are_caught(monkeypatch):
    def flipped(self, step, source, result):
        right = step_of(self, step, source, result)
        return type(right)(right.source, (right.cuts[0]._replace(start=-1, end=-(2**63), step=-1), right.cuts[1]))

    step_of = Rebuilder._step
    monkeypatch.setattr(Rebuilder, "_step", flipped)
    with pytest.raises(shapeopt.CheckFailed, match="sample by sample"):
        shapeopt.optimize(model(CASES["whole slice"]), dynamic_batch=True)
