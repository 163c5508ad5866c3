"""Tensors that stay in their file, and the bytes that ONNX keeps for any tensor."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from shapeopt.errors import BadInput
from shapeopt.formats.elements import DTYPES
from shapeopt.ir.tensor import Array, DType, Tensor

_CHUNK_BYTES = 1 << 18  # small enough to stay in the cache between the read and the write

# numpy gives each element of these types a byte; ONNX packs them.
_PACKED_BITS: dict[DType, int] = {
    dtype: int(packed[1])
    for code, dtype in DTYPES.items()
    if (packed := re.fullmatch(r"(?:U?INT|FLOAT)([246])(?:E.*)?", TensorProto.DataType.Name(code)))
}


@dataclass(frozen=True)
class File:
    """A file as it was when first seen. It is open only while it is read, so that it can be replaced on any system."""

    path: Path
    size: int
    version: tuple[int, int]

    @staticmethod
    def at(path: Path) -> File:
        status = path.stat()
        return File(path.absolute(), status.st_size, (status.st_ino, status.st_mtime_ns))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                if (status.st_size, (status.st_ino, status.st_mtime_ns)) != (self.size, self.version):
                    raise BadInput(f"{self.path}: has changed since the model was loaded")
                yield file
        except OSError as error:
            raise BadInput(f"{self.path}: cannot be read: {error.strerror}") from error


class StoredTensor(Tensor):
    """A tensor whose raw data starts at `offset` in `file`."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], file: File, offset: int) -> None:
        super().__init__(dtype, shape, lambda: self._leading(self.size).reshape(shape))
        self.file, self.offset = file, offset

    def head(self) -> bytes:
        return self._leading(min(self.size, 64)).tobytes()[:64]

    def parts(self) -> Iterator[Array]:
        if self.dtype in _PACKED_BITS:
            return super().parts()
        return (np.frombuffer(chunk, self.dtype) for chunk in raw_chunks(self))

    def _leading(self, count: int) -> Array:
        with self.file.open() as file:
            file.seek(self.offset)
            raw = file.read(_packed_size(self.dtype, count))
        if self.dtype in _PACKED_BITS:
            data_type = helper.np_dtype_to_tensor_dtype(self.dtype)
            return numpy_helper.to_array(TensorProto(data_type=data_type, dims=[count], raw_data=raw))
        return np.frombuffer(raw, self.dtype)


def raw_size(tensor: Tensor) -> int:
    return _packed_size(tensor.dtype, tensor.size)


def raw_chunks(tensor: Tensor) -> Iterator[bytes | memoryview]:
    """The raw data of `tensor`. That of a stored one is copied as it is, a little at a time."""
    if isinstance(tensor, StoredTensor):
        with tensor.file.open() as file:
            file.seek(tensor.offset)
            for left in range(raw_size(tensor), 0, -_CHUNK_BYTES):
                yield file.read(min(left, _CHUNK_BYTES))
        return
    values = tensor.array()
    assert (values.dtype, values.shape) == (tensor.dtype, tensor.shape), "room was made for other values"
    if tensor.dtype in _PACKED_BITS:
        yield numpy_helper.from_array(values).raw_data
    else:
        yield values.ravel().view(np.uint8).data


def _packed_size(dtype: DType, count: int) -> int:
    return (count * _PACKED_BITS.get(dtype, 8 * dtype.itemsize) + 7) // 8
