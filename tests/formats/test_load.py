import pickle
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from formats.weighted import hugging_face_cache, move_out, parse, ramp, weighted, write
from onnx import TensorProto, helper, numpy_helper

from shapeopt.errors import BadInput
from shapeopt.formats.model import is_external
from shapeopt.formats.reading.load import load
from shapeopt.formats.walk import all_tensors
from shapeopt.ir.tensor import Tensor


def refusal(path):
    with pytest.raises(BadInput) as caught:
        load(path)
    name, cause = str(caught.value).split(": ", 1)
    assert name == str(path)
    assert "\n" not in cause
    return cause


def tensors_everywhere():
    model = parse("""
        g (bool c) => (float[1000] y) {
            k = Constant<value = float {0}>()
            o = local.Custom<table = float {0}>()
            y = If(c) <then_branch = t () => (float[1000] t) { t = Add(inner, k) },
                       else_branch = e () => (float[1000] e) { e = local.F() }>
        }
        <domain: "local", opset_import: ["": 21]> F () => (f) { f = Constant<value = float {0}>() }""")
    constant, custom, branch = model.graph.node
    sparse = model.graph.sparse_initializer.add(dims=[2000])
    sparse.indices.CopyFrom(numpy_helper.from_array(np.arange(1000), "indices"))
    places = {
        "outer": model.graph.initializer.add(),
        "inner": branch.attribute[0].g.initializer.add(),
        "constant": constant.attribute[0].t,
        "attribute": custom.attribute[0].t,
        "function": model.functions[0].node[0].attribute[0].t,
        "sparse": sparse.values,
    }
    for scale, (name, tensor) in enumerate(places.items()):
        tensor.CopyFrom(numpy_helper.from_array(ramp(scale), name))
    model.graph.initializer.append(numpy_helper.from_array(ramp()[:256], "small"))
    return model


@pytest.mark.parametrize("external", [False, True])
def test_only_large_weights_are_hollow(tmp_path, external):
    written = tensors_everywhere()
    for tensor, _ in all_tensors(written) if external else ():
        move_out(tensor, tmp_path, "data")
    model = load(write(tmp_path / "m.onnx", model=written))
    assert {proto.name for proto, _ in model.hollow_tensors()} == {"outer", "inner", "constant"}
    assert model.to_proto() == tensors_everywhere()


@pytest.mark.parametrize("data_type", sorted(helper.get_all_tensor_dtypes() - {TensorProto.STRING}))
@pytest.mark.parametrize("raw", [False, True])
def test_every_type_is_read(tmp_path, data_type, raw):
    values = np.random.default_rng(0).integers(0, 2, (3, 1667)).astype(helper.tensor_dtype_to_np_dtype(data_type))
    written = parse("g () => (w) {}")
    proto = numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", data_type, values.shape, values)
    written.graph.initializer.append(proto)
    expected = Tensor.of(numpy_helper.to_array(proto))
    model = load(write(tmp_path / "m.onnx", model=written))
    (proto,) = model.proto.graph.initializer
    tensor = model.tensor(proto)
    assert is_external(proto) == (raw or helper.tensor_dtype_to_field(data_type) in ("float_data", "double_data"))
    assert (tensor.dtype, tensor.shape, tensor.head()) == (expected.dtype, expected.shape, expected.head())
    assert tensor.array().tobytes() == expected.array().tobytes()


def test_weights_are_not_read(tmp_path):
    written = weighted()
    written.graph.initializer.append(numpy_helper.from_array(np.ones(2_000_000, np.float32), "large"))
    path = write(tmp_path / "m.onnx", model=written)
    tracemalloc.start()
    model = load(path)
    head = model.tensor(model.proto.graph.initializer[-1]).head()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert head == np.ones(16, np.float32).tobytes()
    assert peak < 500_000


def test_a_proto_is_left_as_it_is():
    source = weighted()
    source.graph.initializer[0].doc_string = "kept"
    source.graph.node.insert(0, helper.make_node("Neg", ["y"], ["z"]))
    before = source.SerializeToString()
    whole = load(source).to_proto()
    assert source.SerializeToString() == before
    assert [node.op_type for node in whole.graph.node] == ["Sum", "Neg"]
    assert whole.graph.initializer == source.graph.initializer


def test_a_proto_needs_its_data(tmp_path):
    with pytest.raises(BadInput, match="'a' is not loaded: pass the model's path"):
        load(onnx.load(write(tmp_path / "m.onnx", "data"), load_external_data=False))


@pytest.mark.parametrize("name", ["M.ONNX", "model", "model.json", "un modèle [1].onnx"])
def test_any_name_will_do(tmp_path, name):
    assert load(write(tmp_path / name, f"poids é/{name}.data")).to_proto() == weighted()


def test_the_hugging_face_cache(tmp_path):
    assert load(hugging_face_cache(tmp_path)).to_proto() == weighted()


def test_a_relative_path_outlives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load(write(tmp_path / "m.onnx", "data").relative_to(tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    assert model.to_proto() == weighted()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "is a Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08archive/data.pkl", "is a PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}, protocol=2), "is a PyTorch checkpoint"),
        (b'\x10\0\0\0\0\0\0\0{"weight":{}}', "is a safetensors file"),
        (b"<!DOCTYPE html><html>", "is a web page"),
        (b"some notes\n", "is not an ONNX model"),
        (weighted().SerializeToString()[:5000], "is cut off or damaged: it should be longer than its 5,000 bytes"),
        (onnx.ModelProto(ir_version=10).SerializeToString(), "has no graph"),
        (onnx.ModelProto(graph=weighted().graph).SerializeToString(), "imports no operator set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert refusal(tmp_path / "m.onnx").startswith(cause)


def test_what_is_not_a_file(tmp_path):
    assert refusal(tmp_path / "m.onnx") == "no such file"
    assert refusal(tmp_path) == "is a folder"


def test_damage_raises_nothing_but_bad_input(tmp_path):
    whole = write(tmp_path / "m.onnx", "data").read_bytes()
    rng, refused = random.Random(0), 0
    for index in range(len(whole)):
        path = tmp_path / f"{index}.onnx"
        path.write_bytes(whole[:index] + rng.randbytes(1) + whole[index + 1 :])
        try:
            load(path).to_proto()
        except BadInput:
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data_type": 1, "dims": [10**12], "raw_data": bytes(4)}, "has 4 bytes, but float32[1000000000000] takes"),
        ({"data_type": 1, "dims": [1000], "raw_data": bytes(3000)}, "has 3,000 bytes, but float32[1000] takes 4,000"),
        ({"data_type": 7, "dims": [3], "int64_data": [1]}, "does not hold the values of int64[3]"),
        ({"data_type": 1, "dims": [-1]}, "has the negative shape [-1]"),
        ({"data_type": 99}, "has the unknown element type 99"),
        ({"data_type": 1, "data_location": 1}, "has no valid place for its external data"),
    ],
)
def test_a_bad_tensor(tmp_path, fields, cause):
    model = weighted()
    model.graph.initializer.add(name="w", **fields)
    assert refusal(write(tmp_path / "m.onnx", model=model)).startswith(f"tensor 'w' {cause}")


def test_bad_external_data(tmp_path):
    path, data = write(tmp_path / "m.onnx", "data"), tmp_path / "data"
    data.write_bytes(bytes(5000))
    assert refusal(path) == "its external data 'data' is cut off: it has 5,000 bytes, and at least 8,000 are needed"
    data.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert refusal(path).startswith("its external data 'data' is a Git LFS pointer")
    data.unlink()
    assert refusal(path) == "its external data 'data' is missing"


def test_data_outside_the_folder_is_refused(tmp_path):
    (tmp_path / "model").mkdir()
    for location in ("../data", str(tmp_path / "data")):
        path = write(tmp_path / "model/m.onnx", location)
        assert refusal(path) == f"its external data {location!r} is not in the model's folder"


@pytest.mark.parametrize(("link", "target", "location"), [("data", "../data", "data"), ("up", "..", "up/data")])
def test_a_link_out_of_the_folder_is_refused(tmp_path, link, target, location):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / link).symlink_to(target)
    path = write(tmp_path / "model/m.onnx", location)
    assert refusal(path) == f"its external data {location!r} is a link that leaves the model's folder"
