"""Read and check what the user says about the inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from shapeopt.errors import BadInput
from shapeopt.formats.reading.validate import NOT_UTF8, is_utf8
from shapeopt.runtime.inputs import Input, inputs_of, type_name
from shapeopt.runtime.session import Values
from shapeopt.runtime.settings import VerifySettings


def check_options(settings: VerifySettings) -> None:
    numbers = {"rtol": settings.rtol, "atol": settings.atol, "seed": settings.seed, "max-memory": settings.max_memory}
    for flag, number in numbers.items():
        if number is not None and not 0 <= number < math.inf:
            raise BadInput(f"--{flag}: {number} is not a number of zero or more")
    if not 0 < settings.max_run_seconds < math.inf:
        raise BadInput(f"--max-run-seconds: {settings.max_run_seconds} is not a positive number")
    for library in map(Path, settings.custom_ops):
        if not library.is_file():
            raise BadInput(f"--custom-ops: {library}: no such file")
        if not is_utf8(library.resolve()):
            raise BadInput(f"--custom-ops: {library}: {NOT_UTF8}")
    for source in settings.input_data:  # a damaged archive is refused now, not after the rewriting
        if not isinstance(source, Mapping):
            _read(Path(source), [])


def check_shapes_and_ranges(settings: VerifySettings, inputs: Sequence[Input]) -> None:
    for name, shape in settings.test_shapes.items():
        spec = _named(name, inputs, "--test-shape")
        if not spec.accepts(tuple(shape)) or min(shape, default=0) < 0:
            raise BadInput(f"--test-shape: input '{name}' is {spec}, and cannot have the shape {list(shape)}")
    for name, (low, high) in settings.input_ranges.items():
        spec = _named(name, inputs, "--input-range")
        if not _holds_a_value(spec, low, high):
            raise BadInput(f"--input-range: input '{name}' is {spec}, and cannot range from {low} to {high}")


def read_feeds(settings: VerifySettings, inputs: Sequence[Input]) -> list[Values]:
    feeds = []
    for source in settings.input_data:
        feed = source if isinstance(source, Mapping) else _read(Path(source), inputs)
        where = "--input-data" if isinstance(source, Mapping) else str(source)
        feeds.append({name: _checked(value, _named(name, inputs, where), where) for name, value in feed.items()})
        if missing := [spec for spec in inputs if spec.name not in feed and not spec.has_default]:
            raise BadInput(f"{where}: has no value for input '{missing[0].name}', which is {missing[0]}")
    return feeds


def given_shapes(settings: VerifySettings, model: onnx.ModelProto) -> dict[str, Sequence[int]]:
    """What the user says of the size profile: the test shapes, and those of the first feed."""
    check_shapes_and_ranges(settings, inputs := inputs_of(model))
    feeds = read_feeds(replace(settings, input_data=settings.input_data[:1]), inputs)
    fed = {name: value.shape for feed in feeds for name, value in feed.items() if isinstance(value, np.ndarray)}
    return {**settings.test_shapes, **fed}


def _holds_a_value(spec: Input, low: float, high: float) -> bool:
    if spec.dtype.hasobject or not math.isfinite(high - low):
        return False
    if spec.dtype.kind not in "iub":
        return low <= high
    least, most = spec.whole_range
    return max(math.ceil(low), least) <= min(math.floor(high), most)


def _named(name: str, inputs: Sequence[Input], where: str) -> Input:
    for spec in inputs:
        if spec.name == name:
            return spec
    names = ", ".join(spec.name for spec in inputs[:8]) + ", ..." * (len(inputs) > 8)
    raise BadInput(f"{where}: the model has no input '{name}'; its inputs are {names}")


def _checked(value: Any, spec: Input, where: str) -> Any:
    if spec.container == "map":
        return value
    if spec.container == "sequence":
        if isinstance(value, np.ndarray) and not value.ndim:
            raise BadInput(f"{where}: input '{spec.name}' is {spec}, not a scalar")
        return [np.asarray(item) for item in value]
    array = np.asarray(value)
    try:
        array = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except UnicodeDecodeError:
        raise BadInput(f"{where}: input '{spec.name}' holds text that is not UTF-8") from None
    array = array.astype(object) if array.dtype.kind == "U" else array
    if array.dtype != spec.dtype or not spec.accepts(array.shape):
        raise BadInput(f"{where}: input '{spec.name}' is {spec}, not {type_name(array.dtype)}{list(array.shape)}")
    return array


def _read(path: Path, inputs: Sequence[Input]) -> Values:
    try:
        if path.is_dir():
            return _read_test_data(path, [spec for spec in inputs if not spec.has_default])
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror or error}") from error
    except Exception as error:  # zipfile, zlib, numpy and protobuf each have their own
        raise BadInput(f"{path}: is not an .npz file of arrays or a test_data_set folder: {error}") from error


def _read_test_data(folder: Path, inputs: Sequence[Input]) -> Values:
    """The files `input_N.pb`, which are taken in order unless they hold the name of an input."""
    feed: Values = {}
    for index, spec in enumerate(inputs):
        if (file := folder / f"input_{index}.pb").exists():
            if spec.container == "sequence":
                feed[spec.name] = numpy_helper.to_list(onnx.SequenceProto.FromString(file.read_bytes()))
            else:
                tensor = onnx.load_tensor(file)
                named = any(other.name == tensor.name for other in inputs)
                feed[tensor.name if named else spec.name] = numpy_helper.to_array(tensor, str(folder))
    return feed
