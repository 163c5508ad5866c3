"""The contents of a model's files, as pieces that are read or computed only when they are written."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import TensorProto

from shapeopt.formats.disk import wire
from shapeopt.formats.disk.stored import StoredTensor, raw_chunks, raw_size
from shapeopt.formats.disk.wire import Piece
from shapeopt.formats.model import SMALL_BYTES, Model, clear_location, is_external, make_external
from shapeopt.formats.writing.shards import Shard


def with_inline_weights(model: Model) -> Sequence[Piece]:
    def fill(file: BinaryIO, start: int, end: int) -> list[Piece]:
        serialized = wire.read(file, start, end)
        proto = TensorProto.FromString(serialized)
        if not is_external(proto):
            return [serialized]
        tensor = model.tensor(proto)
        clear_location(proto)
        return [proto.SerializeToString(), *wire.raw_data_field(tensor)]

    padded = model.copy()
    for proto, _ in padded.hollow_tensors():
        proto.raw_data = bytes(SMALL_BYTES)  # the scan is quick because it looks only into large messages
    serialized = padded.proto.SerializeToString()
    return wire.edit_tensors(io.BytesIO(serialized), len(serialized), fill)


def with_external_weights(model: Model, shards: Iterable[Shard]) -> Sequence[Piece]:
    places = {tensor: (shard.location, offset) for shard in shards for tensor, offset in shard.offsets.items()}
    placed = model.copy()
    for proto, tensor in placed.hollow_tensors():
        location, offset = places[tensor]
        make_external(proto, location=location, offset=offset, length=raw_size(tensor))
    return [placed.proto.SerializeToString()]


def shard_contents(shard: Shard) -> Iterator[Piece]:
    if whole := shard.copy_of:
        yield StoredTensor(np.dtype(np.uint8), (whole.size,), whole, 0)
        return
    end = 0
    for tensor, offset in shard.offsets.items():
        yield bytes(offset - end)
        yield tensor
        end = offset + raw_size(tensor)


def write(path: Path, pieces: Iterable[Piece]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        for piece in pieces:
            file.writelines([piece] if isinstance(piece, bytes) else raw_chunks(piece))
