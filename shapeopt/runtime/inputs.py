"""A model's inputs, as it declares them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx import ModelProto, TypeProto, ValueInfoProto, helper

from shapeopt.ir.tensor import DType

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Input:
    name: str
    dtype: DType
    dims: tuple[int | str, ...] | None
    """A free size is its name, or "" if it has none. None if even the rank is free."""
    container: Literal["tensor", "sequence", "map"] = "tensor"
    has_default: bool = False
    is_mask: bool = False
    """Not declared, but seen from its readers."""

    @property
    def whole_range(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or boolean input."""
        return (
            (0, 1) if self.dtype.kind == "b" else (np.iinfo(self.dtype).min, min(np.iinfo(self.dtype).max, 2**63 - 1))
        )

    def accepts(self, shape: Shape) -> bool:
        return self.dims is None or (
            len(shape) == len(self.dims) and all(isinstance(d, str) or d == size for d, size in zip(self.dims, shape))
        )

    def __str__(self) -> str:
        dims = "" if self.dims is None else f"[{', '.join(str(dim) or '?' for dim in self.dims)}]"
        return f"{type_name(self.dtype)}{dims}"


def inputs_of(model: ModelProto) -> list[Input]:
    """Before IR 4 every initializer is listed as an input, but none can be fed."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [
        _declared(value, has_default=value.name in defaults)
        for value in model.graph.input
        if model.ir_version >= 4 or value.name not in defaults
    ]


def _declared(value: ValueInfoProto, has_default: bool) -> Input:
    kind: TypeProto = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    if kind.HasField("map_type"):
        return Input(value.name, _dtype(kind.map_type.value_type.tensor_type.elem_type), (), "map")
    sequence = kind.HasField("sequence_type")
    tensor = (kind.sequence_type.elem_type if sequence else kind).tensor_type
    dims = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in tensor.shape.dim)
    shape = dims if tensor.HasField("shape") else None
    return Input(value.name, _dtype(tensor.elem_type), shape, "sequence" if sequence else "tensor", has_default)


def shapes_of(feed: Mapping[str, Any]) -> dict[str, list[int]]:
    """A sequence or a map counts as a list of its items."""
    return {name: list(v.shape) if isinstance(v, np.ndarray) else [len(v)] for name, v in feed.items()}


def summary(feed: Mapping[str, Any]) -> str:
    shown = [f"{name}{shape}".replace(" ", "") for name, shape in shapes_of(feed).items()]
    return " ".join(shown[:3]) + " ..." * (len(shown) > 3) or "no inputs"


def type_name(dtype: DType) -> str:
    return "string" if dtype.hasobject else dtype.name


def _dtype(code: int) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code) if code else np.float32)
