"""Edit the large tensors of a serialized model without parsing the rest, or reading their data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import TensorProto

from shapeopt.formats.disk.stored import raw_size
from shapeopt.formats.model import SMALL_BYTES
from shapeopt.ir.tensor import Tensor

Piece = bytes | Tensor  # a tensor stands for its raw data
TensorEdit = Callable[[BinaryIO, int, int], Sequence[Piece]]  # what to put for the TensorProto in a range of a file

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_HEADER = 15  # a 32-bit tag and a 64-bit varint
_DEEPEST = 100  # protobuf's own limit

# The ways from a model to its weights, by message and field number.
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class CutOff(DecodeError):
    """A field is longer than what holds it."""


class Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def edit_tensors(file: BinaryIO, size: int, edit: TensorEdit) -> Sequence[Piece]:
    """The model in `file`, with `edit` applied to each TensorProto of more than SMALL_BYTES."""

    def visit(message: str, start: int, end: int, depth: int) -> Sequence[Piece]:
        if message == "tensor":
            return edit(file, start, end)
        if depth > _DEEPEST:
            raise DecodeError("messages are nested too deeply")
        pieces: list[Piece] = []
        for field in large_fields(file, start, end):
            if child := _CHILDREN[message].get(field.number):
                pieces.append(read(file, start, field.start))
                pieces += _delimited(field.number, visit(child, field.payload, field.end, depth + 1))
                start = field.end
        return [*pieces, read(file, start, end)]

    return visit("model", 0, size, 0)


def large_fields(file: BinaryIO, start: int, end: int) -> list[Field]:
    """The fields of more than SMALL_BYTES in the message between `start` and `end`."""
    fields = []
    while start < end:
        file.seek(start)
        header = file.read(_LONGEST_HEADER)
        tag, used = _decode_varint(header, 0)
        number, kind = tag >> 3, tag & 7
        if number and kind == _DELIMITED:
            size, used = _decode_varint(header, used)
        elif number and kind == _VARINT:
            size, used = 0, _decode_varint(header, used)[1]
        elif number and kind in _FIXED_SIZES:
            size = _FIXED_SIZES[kind]
        else:
            raise DecodeError(f"byte {start} starts no field")
        if size > SMALL_BYTES:
            fields.append(Field(number, start, start + used, start + used + size))
        start += used + size
    if start > end:
        raise CutOff
    return fields


def read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def raw_data_field(tensor: Tensor) -> list[Piece]:
    return _delimited(TensorProto.RAW_DATA_FIELD_NUMBER, [tensor])


def total_size(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else raw_size(piece) for piece in pieces)


def _delimited(number: int, payload: Sequence[Piece]) -> list[Piece]:
    return [_encode_varint(number << 3 | _DELIMITED) + _encode_varint(total_size(payload)), *payload]


def _decode_varint(data: bytes, at: int) -> tuple[int, int]:
    """The value that starts at `at`, and where it ends."""
    value = shift = 0
    for byte in data[at:]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise CutOff


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))
