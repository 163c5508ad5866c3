"""Tell what is wrong with a file or a tensor, in words for the user."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from shapeopt.formats.disk.stored import raw_size
from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.formats.elements import unsupported_type
from shapeopt.formats.model import inline_tensor
from shapeopt.formats.walk import subgraphs
from shapeopt.ir.tensor import Tensor

MODEL_START = b"\x08"  # the tag of `ir_version`, which every protobuf library writes first
NOT_UTF8 = "its path is not UTF-8, which ONNX and onnxruntime need"
_DATA_TYPES = frozenset(helper.get_all_tensor_dtypes())

# What is handed over by mistake, by how it starts.
_LOOK_ALIKES = {
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the file)",
    rb"PK\x03\x04": "a PyTorch checkpoint or another zip archive",
    rb"\x80[\x02-\x05]": "a PyTorch checkpoint or another pickle",
    rb"\x1f\x8b": "a gzip archive",
    rb"\x89HDF": "a Keras model or another HDF5 file",
    rb"GGUF": "a GGUF file",
    rb"....ORTM": "in onnxruntime's ORT format",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....\x00{4}\{": "a safetensors file",
    rb"\s*<(?i:!doctype|html)": "a web page",
}


class Malformed(Exception):
    """What is wrong with a model. `load` adds the name of the file."""


def look_alike(start: bytes) -> str | None:
    """What a file that starts like this is, if it is known not to be a model or its data."""
    return next((kind for pattern, kind in _LOOK_ALIKES.items() if re.match(pattern, start, re.DOTALL)), None)


def check_header(model: ModelProto) -> None:
    if not model.HasField("graph"):
        raise Malformed("has no graph: it is cut off, or not an ONNX model")
    if not model.opset_import:
        raise Malformed("imports no operator set: it is cut off, or older than ONNX 1.0")


def check_element_types(model: ModelProto) -> None:
    if name := unsupported_type(model):
        raise Malformed(f"has the element type {name}, for which onnx {onnx.__version__} is too old: upgrade that")


def is_utf8(path: Path | str) -> bool:
    return isinstance(_text(os.fsencode(path)), str)


def check_names(model: ModelProto) -> None:
    """protobuf gives bytes for a name that is not UTF-8, and takes none back."""
    for names in _model_names(model):
        if bytes in map(type, names):
            name = next(name for name in names if isinstance(name, bytes))
            raise Malformed(f"the name '{name.decode(errors='backslashreplace')}' is not UTF-8")


Names = Iterator[list[str | bytes]]


def _model_names(model: ModelProto) -> Names:
    yield [entry.domain for entry in model.opset_import]
    yield from _graph_names(model.graph)
    for function in model.functions:
        yield [function.name, function.domain, function.overload, *function.input, *function.output]
        yield [*function.attribute, *(attribute.name for attribute in function.attribute_proto)]
        yield [entry.domain for entry in function.opset_import]
        yield from _node_names(function.node)


def _graph_names(graph: GraphProto) -> Names:
    yield [graph.name, *(t.name for t in graph.initializer), *(t.values.name for t in graph.sparse_initializer)]
    for value in (*graph.input, *graph.output, *graph.value_info):
        yield [value.name, *_size_names(value.type)]
    yield from _node_names(graph.node)


def _size_names(type: TypeProto) -> list[str]:
    match type.WhichOneof("value"):
        case "sequence_type" | "optional_type" as container:
            return _size_names(getattr(type, container).elem_type)
    return [size.dim_param for size in type.tensor_type.shape.dim]


def _node_names(nodes: Iterable[NodeProto]) -> Names:
    for node in nodes:
        yield [node.name, node.op_type, node.domain, node.overload, *node.input[:], *node.output[:]]
        if attributes := node.attribute[:]:
            yield [name for attribute in attributes for name in (attribute.name, attribute.ref_attr_name)]
            if node.domain in DEFAULT_DOMAIN and node.op_type != "Constant":  # others may keep any bytes in a string
                yield [_text(attribute.s) for attribute in attributes]
            for body in subgraphs(node):
                yield from _graph_names(body)


def _text(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def declared_tensor(proto: TensorProto) -> Tensor:
    """The tensor that `proto` describes, once its type and shape are known to make sense."""
    if proto.data_type not in _DATA_TYPES:
        raise Malformed(f"tensor {proto.name!r} has the unknown element type {proto.data_type}")
    tensor = inline_tensor(proto)
    if min(tensor.shape, default=0) < 0:
        raise Malformed(f"tensor {proto.name!r} has the negative shape {list(tensor.shape)}")
    return tensor


def check_inline_data(proto: TensorProto) -> None:
    tensor = declared_tensor(proto)
    if proto.HasField("raw_data") and not tensor.dtype.hasobject:
        check_raw_size(proto, tensor, len(proto.raw_data))
        return
    try:
        tensor.array()
    except (TypeError, ValueError):
        raise Malformed(f"tensor {proto.name!r} does not hold the values of {_type(tensor)}") from None


def check_raw_size(proto: TensorProto, tensor: Tensor, size: int) -> None:
    if size != raw_size(tensor):
        raise Malformed(f"tensor {proto.name!r} has {size:,} bytes, but {_type(tensor)} takes {raw_size(tensor):,}")


def _type(tensor: Tensor) -> str:
    return f"{'string' if tensor.dtype.hasobject else tensor.dtype}{list(tensor.shape)}"
