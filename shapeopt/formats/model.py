"""An ONNX model whose large tensors live beside its proto."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onnx import ModelProto, TensorProto, helper, numpy_helper

from shapeopt.formats.disk.stored import File, raw_chunks
from shapeopt.formats.walk import all_tensors
from shapeopt.ir.tensor import Tensor

SMALL_BYTES = 1024  # tensors up to this size stay in the proto, where shape inference can read them


@dataclass
class Model:
    """A hollow tensor in `proto` is marked external, with a location `#n` that is its key in `weights`."""

    proto: ModelProto
    weights: dict[str, Tensor] = field(default_factory=dict)
    path: Path | None = None  # the file that it was loaded from
    data_files: dict[str, File] = field(default_factory=dict)  # the external data of that file, by location

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in set(self.weights.values()))

    def tensor(self, proto: TensorProto) -> Tensor:
        """The data of any tensor of this model."""
        return self.weights[proto.external_data[0].value] if is_external(proto) else inline_tensor(proto)

    def store(self, name: str, tensor: Tensor) -> TensorProto:
        """A proto for `tensor` to be put in this model: hollow, unless it is small or holds strings."""
        if stays_inline(tensor):
            return numpy_helper.from_array(tensor.array(), name)
        proto = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(tensor.dtype), dims=tensor.shape)
        self.hollow(proto, tensor)
        return proto

    def hollow(self, proto: TensorProto, tensor: Tensor) -> None:
        """Make `proto`, which holds no data, stand for `tensor`."""
        key = f"#{len(self.weights)}"
        self.weights[key] = tensor
        make_external(proto, location=key)

    def hollow_tensors(self) -> Iterator[tuple[TensorProto, Tensor]]:
        return ((proto, self.tensor(proto)) for proto, _ in all_tensors(self.proto) if is_external(proto))

    def copy(self) -> Model:
        """A model with the same weights, whose proto can be edited."""
        return Model(copy.deepcopy(self.proto), self.weights, self.path, self.data_files)

    def to_proto(self) -> ModelProto:
        """A whole, standalone proto."""
        whole = self.copy()
        for proto, tensor in whole.hollow_tensors():
            make_inline(proto, tensor)
        return whole.proto


def inline_tensor(proto: TensorProto) -> Tensor:
    dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
    return Tensor(dtype, tuple(proto.dims), lambda: numpy_helper.to_array(proto))


def stays_inline(tensor: Tensor) -> bool:
    return tensor.nbytes <= SMALL_BYTES or tensor.dtype.hasobject


def is_external(proto: TensorProto) -> bool:
    return proto.data_location == TensorProto.EXTERNAL


def make_external(proto: TensorProto, **entries: str | int) -> None:
    clear_location(proto)
    proto.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        proto.external_data.add(key=key, value=str(value))


def make_inline(proto: TensorProto, tensor: Tensor) -> None:
    clear_location(proto)
    proto.raw_data = b"".join(raw_chunks(tensor))


def clear_location(proto: TensorProto) -> None:
    """Forget where the data of `proto` is, and any raw data that it holds."""
    for name in ("data_location", "external_data", "raw_data"):
        proto.ClearField(name)
