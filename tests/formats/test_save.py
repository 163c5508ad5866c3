import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest
from formats.weighted import WEIGHT_BYTES, contents, names, parse, ramp, resave, run, save, scale_of, weighted, write
from onnx import TensorProto, helper, numpy_helper

from shapeopt.errors import BadInput
from shapeopt.formats.reading.external import entries_of
from shapeopt.formats.reading.load import load
from shapeopt.formats.writing.save import Layout, stage
from shapeopt.ir.tensor import Tensor


def with_weights(model, **tensors):
    """`model` as it is emitted: with new protos for all its initializers, and some of them changed or added."""
    old = {proto.name: model.tensor(proto) for proto in model.proto.graph.initializer}
    result = replace(model.copy(), weights={})
    result.proto.graph.ClearField("initializer")
    result.proto.graph.initializer.extend(result.store(name, tensor) for name, tensor in (old | tensors).items())
    return result


def places(path):
    entries = map(entries_of, onnx.load(path, load_external_data=False).graph.initializer)
    return [(entry["location"], int(entry["offset"])) for entry in entries]


def test_an_unchanged_model_keeps_its_bytes(tmp_path):
    source = write(tmp_path / "m.onnx")
    assert resave(source, tmp_path / "out.onnx").read_bytes() == source.read_bytes()
    assert names(tmp_path) == ["m.onnx", "out.onnx"]


@pytest.mark.parametrize("external", [False, True])
def test_a_staged_model_runs_and_leaves_nothing(tmp_path, external):
    with stage(load(weighted()), tmp_path / "out.onnx", Layout(external)) as staged:
        assert scale_of(staged.path) == 1
        assert staged.size == sum(map(len, contents(tmp_path).values()))
    assert names(tmp_path) == []


@pytest.mark.parametrize("external", [False, True])
def test_weights_in_constants_and_bodies(tmp_path, external):
    model = parse("""g (float[1000] x) => (float[1000] y) <bool c = {1}> {
        k = Constant<value = float {0}>()
        y = If(c) <then_branch = t () => (float[1000] t) { t = Sum(x, k, w) },
                   else_branch = e () => (float[1000] e) { e = Neg(x) }> }""")
    model.graph.node[0].attribute[0].t.CopyFrom(helper.make_tensor("k", TensorProto.FLOAT, [1000], ramp(1)))
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(ramp(2), "w"))
    output = resave(write(tmp_path / "m.onnx", model=model), tmp_path / "out.onnx", external_data=external)
    np.testing.assert_array_equal(run(output), ramp(3))
    assert (output.stat().st_size < WEIGHT_BYTES) == external


@pytest.mark.parametrize("data_type", ["FLOAT", "BFLOAT16", "BOOL", "INT4", "UINT2", "FLOAT6E2M3"])
@pytest.mark.parametrize("external", [False, True])
def test_computed_and_copied_weights(tmp_path, data_type, external):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, data_type))
    values = np.random.default_rng(0).integers(0, 2, (41, 102)).astype(dtype)
    views = {"transposed": values.T, "strided": values.ravel()[::2], "wide": np.broadcast_to(values[0, 0], (2001,))}
    model = with_weights(load(weighted()), **{name: Tensor.of(view) for name, view in views.items()})
    computed = save(model, tmp_path / "computed.onnx", external_data=external)
    for path in (computed, resave(computed, tmp_path / "copied.onnx")):
        written = {proto.name: numpy_helper.to_array(proto) for proto in onnx.load(path).graph.initializer}
        for name, view in views.items():
            np.testing.assert_array_equal(written[name], view, strict=True)


@pytest.mark.parametrize("external", [False, True])
def test_weights_stream(tmp_path, external):
    large = Tensor.of(np.arange(3_000_001, dtype=np.int32))
    model = load(save(with_weights(load(weighted()), large=large), tmp_path / "m.onnx"))
    tracemalloc.start()
    output = save(model, tmp_path / "out.onnx", external_data=external)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < large.nbytes / 4
    assert onnx.load(output).graph.initializer[-1].raw_data == large.array().tobytes()


def test_weights_are_aligned(tmp_path):
    model = with_weights(load(weighted()), large=Tensor.of(np.zeros(1 << 20, np.int8)))
    output = save(model, tmp_path / "m.onnx", external_data="w")
    assert places(output) == [("w", 0), ("w", 4032), ("w", 8064), ("w", 12288)]


def test_tied_weights_stay_tied(tmp_path):
    tied = Tensor.of(ramp(2))
    first = save(with_weights(load(weighted()), a=tied, b=tied, c=tied), tmp_path / "a.onnx", external_data=True)
    assert scale_of(resave(first, tmp_path / "b.onnx")) == 1
    assert (tmp_path / "b.onnx.data").stat().st_size == WEIGHT_BYTES


@pytest.mark.parametrize(
    ("locations", "output", "expected"),
    [
        (["m.onnx.data"], "m.opt.onnx", ["m.opt.onnx.data"]),
        (["m.onnx_data", "m.onnx_data_1"], "o.onnx", ["o.onnx_data", "o.onnx_data_1"]),
        (["m-1-of-2.data", "m-2-of-2.data"], "o.onnx", ["o-1-of-2.data", "o-2-of-2.data"]),
        (["earlier_name.onnx_data"], "o.onnx", ["o.onnx_data"]),
        (["weights.pb"], "o.onnx", ["o.onnx.data"]),
        (["a", "b", "c"], "o.onnx", ["o.onnx.data"]),
        (["weights.pb"], "m.onnx", ["weights.pb"]),
        (["weights/all"], "m.onnx", ["weights"]),
    ],
)
def test_data_files_are_named_as_the_input_s(tmp_path, locations, output, expected):
    source = write(tmp_path / "in/m.onnx", *locations)
    (tmp_path / "out").mkdir()
    assert scale_of(resave(source, tmp_path / "out" / output)) == 1
    assert names(tmp_path / "out") == sorted([output, *expected])


def test_a_changed_weight_takes_the_room_of_the_old_one(tmp_path):
    model = load(write(tmp_path / "m.onnx", "m.onnx_data", "m.onnx_data_1", "m.onnx_data_2"))
    output = save(with_weights(model, b=Tensor.of(ramp(8))), tmp_path / "o.onnx")
    assert places(output) == [("o.onnx_data", 0), ("o.onnx_data_1", 0), ("o.onnx_data_2", 0)]
    assert scale_of(output) == 2


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"single_file": True}, []),
        ({"external_data": True}, ["o.onnx_data"]),
        ({"external_data": "w.bin"}, ["w.bin"]),
        ({"max_shard_size": 9000}, ["o.onnx_data", "o.onnx_data_1"]),
        ({"max_shard_size": 1, "external_data": "w"}, ["w", "w_1", "w_2"]),
    ],
)
def test_layouts(tmp_path, layout, expected):
    source = write(tmp_path / "in/m.onnx", "m.onnx_data")
    assert scale_of(resave(source, tmp_path / "o.onnx", **layout)) == 1
    assert names(tmp_path) == ["in", "o.onnx", *expected]


@pytest.mark.parametrize(
    "layout", [{"single_file": True, "external_data": True}, {"max_shard_size": 0}, {"external_data": "../w"}]
)
def test_impossible_layouts(layout):
    with pytest.raises(BadInput, match=r"^--"):
        Layout(**layout)


def test_what_outgrows_one_file_becomes_external(tmp_path, monkeypatch):
    monkeypatch.setattr("shapeopt.formats.writing.save.MAXIMUM_PROTOBUF", 2 * WEIGHT_BYTES)
    assert scale_of(save(load(weighted()), tmp_path / "m.onnx")) == 1
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]


def test_one_file_holds_2_gb(tmp_path):
    model = with_weights(load(weighted()), huge=Tensor.of(np.broadcast_to(np.int8(0), (1 << 31,))))
    with pytest.raises(BadInput, match="do not fit in one ONNX file"):
        save(model, tmp_path / "m.onnx", single_file=True)


def test_the_same_model_gives_the_same_bytes(tmp_path):
    source = write(tmp_path / "m.onnx", "m.onnx.data")
    resave(source, tmp_path / "o.onnx")
    first = contents(tmp_path)
    resave(source, tmp_path / "o.onnx")
    assert contents(tmp_path) == first
