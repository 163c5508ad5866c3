"""Read a model, leaving its weights where they are."""

from pathlib import Path
from typing import Any

from google.protobuf.message import Message
from onnx import GraphProto, ModelProto

from shapeopt.errors import BadInput
from shapeopt.formats.disk.stored import File
from shapeopt.formats.model import Model, inline_tensor, is_external, make_inline, stays_inline
from shapeopt.formats.reading.expansion import check_expansion
from shapeopt.formats.reading.external import ExternalData
from shapeopt.formats.reading.order import sort_nodes
from shapeopt.formats.reading.parse import parse
from shapeopt.formats.reading.validate import (
    NOT_UTF8,
    Malformed,
    check_element_types,
    check_header,
    check_inline_data,
    check_names,
    is_utf8,
)
from shapeopt.formats.walk import all_tensors

_DATA_FIELDS = {"raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"}


def load(source: Path | ModelProto) -> Model:
    """A model with sorted nodes, in which only large weights are hollow. `source` is not changed."""
    name = source if isinstance(source, Path) else "the model"
    try:
        model = _read(source) if isinstance(source, Path) else _borrow(source)
        sort_nodes(model.proto)
        check_expansion(model.proto)
    except Malformed as error:
        raise BadInput(f"{name}: {error}") from None
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror}") from error
    return model


def _read(path: Path) -> Model:
    if path.is_symlink() and not path.exists():
        raise Malformed(f"is a link to {path.readlink()}, which is missing")
    if not path.is_file():
        raise Malformed(
            "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "no such file"
        )
    if not is_utf8(path.absolute()):
        raise Malformed(NOT_UTF8)
    file = File.at(path)
    external = ExternalData(file)
    model = Model(parse(file), path=file.path, data_files=external.files)
    check_header(model.proto)
    check_names(model.proto)
    check_element_types(model.proto)
    for proto, is_weight in all_tensors(model.proto):
        if is_external(proto):
            tensor = external.tensor(proto)
            if is_weight and not stays_inline(tensor):
                model.hollow(proto, tensor)
            else:
                make_inline(proto, tensor)
        elif is_weight:
            check_inline_data(proto)
    return model


def _borrow(source: ModelProto) -> Model:
    """A copy of `source` that reads its large initializers from it, so that they are held once."""
    check_header(source)
    check_names(source)
    check_element_types(source)
    for proto, is_weight in all_tensors(source):
        if is_external(proto):
            raise Malformed(f"the external data of tensor {proto.name!r} is not loaded: pass the model's path")
        if is_weight:
            check_inline_data(proto)
    graph = GraphProto(**_fields(source.graph, but={"initializer"}))
    model = Model(ModelProto(**_fields(source, but={"graph"}), graph=graph))
    for proto in source.graph.initializer:
        tensor = inline_tensor(proto)
        if stays_inline(tensor):
            model.proto.graph.initializer.append(proto)
        else:
            model.hollow(model.proto.graph.initializer.add(**_fields(proto, but=_DATA_FIELDS)), tensor)
    return model


def _fields(message: Message, but: set[str]) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name not in but}
