"""Types that are known only in part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx import TypeProto, helper

from shapeopt.ir.dim import Dim
from shapeopt.ir.tensor import DType

PartialShape = Sequence[Dim | None]


class PartialType(NamedTuple):
    """A type in which any part may be unknown."""

    dtype: DType | None = None
    shape: PartialShape | None = None
    container: TypeProto | None = None  # for a value that is no tensor
    typical: tuple[int, ...] = ()  # what its sizes probably are, if anything hints at that
    is_misinferred: bool = False  # onnx has a number for one of its unknown sizes, which may be wrong

    def join(self, other: PartialType) -> PartialType:
        """What is true of a value that is either."""
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return self._replace(shape=None)
        return self._replace(shape=tuple(a if a == b else None for a, b in zip(self.shape, other.shape)))


def declared(proto: TypeProto, sizes: dict[str, Dim] | None = None) -> PartialType:
    """Of the named sizes, only those in `sizes` are believed."""
    if proto.WhichOneof("value") != "tensor_type":
        return PartialType(container=_without_shapes(proto) if proto.WhichOneof("value") else None)
    tensor = proto.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else (sizes or {}).get(d.dim_param)
        for d in tensor.shape.dim
    )
    return PartialType(dtype, shape if tensor.HasField("shape") else None)


def _without_shapes(proto: TypeProto) -> TypeProto:
    """The elements of a container may differ in shape, and onnx's inference forgets that in places."""
    bare = TypeProto()
    bare.CopyFrom(proto)
    inner = bare
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bare
