"""A small model with weights, and ways to put it on disk and get it back."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from shapeopt.formats.reading.load import load
from shapeopt.formats.writing.save import Layout, stage

WEIGHT_BYTES = 4000


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "local": 1]> {text}')


def ramp(scale=1):
    return np.arange(1000, dtype=np.float32) * scale


def weighted(scale=1):
    """Gives `x + ramp(6 * scale)`, from three weights."""
    model = parse("g (float[1000] x) => (float[1000] y) { y = Sum(x, a, b, c) }")
    for factor, name in enumerate("abc", start=1):
        model.graph.initializer.append(numpy_helper.from_array(ramp(factor * scale), name))
    return model


def move_out(tensor, folder, location):
    """Append the data of `tensor` to a file, and refer to it there."""
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    with (folder / location).open("ab") as file:
        onnx.external_data_helper.set_external_data(tensor, location, file.tell(), len(tensor.raw_data))
        file.write(tensor.raw_data)
    tensor.ClearField("raw_data")


def write(path, *locations, model=None):
    """Write `model`, dealing its initializers out to the `locations`, if there are any."""
    model = model or weighted()
    for index, tensor in enumerate(model.graph.initializer if locations else ()):
        move_out(tensor, path.parent, locations[index % len(locations)])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def save(model, output, **layout):
    with stage(model, output, Layout(**layout)) as staged:
        staged.commit()
    return output


def resave(path, output, **layout):
    return save(load(path), output, **layout)


def run(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": ramp(0)})[0]


def scale_of(path):
    """The `scale` of the weighted model at `path`, which must be whole."""
    onnx.checker.check_model(path)
    result = run(path)
    np.testing.assert_array_equal(result, ramp(result[1]))
    return result[1] / 6


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def hugging_face_cache(folder):
    write(folder / "blobs/model", "model.onnx_data")
    (folder / "blobs/model.onnx_data").rename(folder / "blobs/data")
    snapshot = folder / "snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/model")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/data")
    return snapshot / "model.onnx"
