"""Tell what is wrong with a file or a tensor, in words for the user."""

import re

from onnx import ModelProto, TensorProto, helper

from shapeopt.formats.model import inline_tensor
from shapeopt.formats.stored import raw_size
from shapeopt.ir.tensor import Tensor

MODEL_START = b"\x08"  # the tag of `ir_version`, which every protobuf library writes first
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
    except ValueError:
        raise Malformed(f"tensor {proto.name!r} does not hold the values of {_type(tensor)}") from None


def check_raw_size(proto: TensorProto, tensor: Tensor, size: int) -> None:
    if size != raw_size(tensor):
        raise Malformed(f"tensor {proto.name!r} has {size:,} bytes, but {_type(tensor)} takes {raw_size(tensor):,}")


def _type(tensor: Tensor) -> str:
    return f"{'string' if tensor.dtype.hasobject else tensor.dtype}{list(tensor.shape)}"
