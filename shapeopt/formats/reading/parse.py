"""Parse a model file without its large tensors, which become references into the file itself."""

from typing import BinaryIO, cast

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from shapeopt.formats.disk import wire
from shapeopt.formats.disk.stored import File
from shapeopt.formats.model import is_external, make_external
from shapeopt.formats.reading.validate import MODEL_START, Malformed, look_alike

OWN_FILE = "\0"  # the location of a tensor in the model's own file; no path holds this character

# Packed floats are laid out as raw data is. Packed integers are not, and are parsed.
_RAW_FIELDS = (
    TensorProto.RAW_DATA_FIELD_NUMBER,
    TensorProto.FLOAT_DATA_FIELD_NUMBER,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER,
)


def parse(source: File) -> ModelProto:
    if not source.size:
        raise Malformed("is empty")
    with source.open() as file:
        start = file.read(64)
        try:
            pieces = wire.edit_tensors(file, source.size, _refer_to_data)
            return ModelProto.FromString(b"".join(cast(list[bytes], pieces)))
        except DecodeError as error:
            raise Malformed(_diagnose(start, source.size, error)) from None


def _refer_to_data(file: BinaryIO, start: int, end: int) -> list[bytes]:
    fields = [field for field in wire.large_fields(file, start, end) if field.number in _RAW_FIELDS]
    if fields:
        data = fields[0]
        rest = TensorProto.FromString(wire.read(file, start, data.start) + wire.read(file, data.end, end))
        if not (is_external(rest) or rest.raw_data or rest.float_data or rest.double_data):
            make_external(rest, location=OWN_FILE, offset=data.payload, length=data.end - data.payload)
            return [rest.SerializeToString()]
    return [wire.read(file, start, end)]


def _diagnose(start: bytes, size: int, error: DecodeError) -> str:
    if kind := look_alike(start):
        return f"is {kind}, not an ONNX model"
    if not start.startswith(MODEL_START):
        return "is not an ONNX model"
    if isinstance(error, wire.CutOff):
        return f"is cut off or damaged: it should be longer than its {size:,} bytes"
    return "is damaged, or not an ONNX model"
