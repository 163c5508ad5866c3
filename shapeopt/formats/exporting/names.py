"""Names in the written model: of tensors and nodes, and of sizes."""

from __future__ import annotations

import itertools
from collections import defaultdict

from onnx import GraphProto, TypeProto, ValueInfoProto, helper

from shapeopt.formats.edits.prepare import input_size_names
from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Graph

LONGEST_SIZE_NAME = 48


class Names:
    """Each name is given out once. A new one is none of the original's, which stand for what they stood for."""

    def __init__(self, reserved: set[str]) -> None:
        self.reserved = reserved
        self.taken: set[str] = set()
        self._serials = itertools.count()

    def claim(self, wish: str, stem: str) -> str:
        name = wish
        while not name or name in self.taken or (name is not wish and name in self.reserved):
            name = f"{stem}_{next(self._serials)}"
        self.taken.add(name)
        return name


class SizeNames:
    """One name for each distinct Dim. Runtimes take equal names for equal sizes."""

    def __init__(self, declared: GraphProto, graph: Graph) -> None:
        meanings: dict[str, set[Dim | None]] = defaultdict(set)
        for value, u in (*zip(declared.input, graph.params), *zip(declared.output, graph.outputs)):
            sizes = value.type.tensor_type.shape.dim
            for size, true in zip(sizes, u.type.shape or [None] * len(sizes)):
                meanings[size.dim_param].add(true)
        self._names = Names(set(meanings))
        self._names.taken.update(meanings)
        self._given: dict[object, str] = {
            size: name for name, (size, *others) in reversed(meanings.items()) if name and not others
        }
        self._types: dict[object, TypeProto] = {}
        self._input_names = input_size_names(declared)
        self._inputs = {s for param in graph.params for size in param.type.shape or () for s in dim.symbols(size)}

        # Equal names let a runtime fuse more and round differently, which a dynamic quantizer turns into whole
        # steps. There, sizes share a name only if they did before.
        operators = {node.op_type for node in declared.node}
        is_touchy = "DynamicQuantizeLinear" in operators
        # They also let onnxruntime fuse an Add into a slower norm, which a model for converters cannot keep it from.
        if not operators.isdisjoint(("LayerNormalization", "ReduceMean")):
            is_touchy |= any(u.arena.dialect.wary_size_names for u in graph.params)
        self._before = {v.name: v.type.tensor_type.shape.dim for v in declared.value_info} if is_touchy else None

    def _name(self, size: Dim, kind: str = "") -> str:
        if (key := (size, kind) if kind else size) not in self._given:
            text = str(size)
            self._given[key] = self._names.claim(text if len(text) <= LONGEST_SIZE_NAME else "", "size")
        return self._given[key]

    def type_proto(self, type: Type, tensor: str) -> TypeProto:
        """For the tensor of this name. The answer is shared, and must not be changed."""
        key = type if self._before is None else (type, tensor)
        if key not in self._types:
            assert type.dtype is not None
            shape = None if type.shape is None else [self._size(n, tensor, axis) for axis, n in enumerate(type.shape)]
            self._types[key] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype), shape)
        return self._types[key]

    def _size(self, size: Dim, tensor: str, axis: int) -> int | str | None:
        if isinstance(size, int):
            return size
        if self._before is None:
            return self._name(size)
        kind = "".join(old.dim_param for old in self._before.get(tensor, ())[axis : axis + 1])
        return self._name(size, kind) if kind else None

    def describe(self, value: ValueInfoProto, type: Type) -> None:
        value.type.tensor_type.CopyFrom(self.type_proto(type, value.name).tensor_type)

    def correct(self, output: ValueInfoProto, type: Type, *, is_read: bool) -> None:
        """Write an output's sizes that are known, keep the names of the others, and replace what is false.

        A number that cannot be confirmed stays, unless a node reads the output: a runtime would build on it.
        """
        if type.dtype is None or type.shape is None or output.type.WhichOneof("value") not in (None, "tensor_type"):
            return
        shape = output.type.tensor_type.shape
        if len(shape.dim) != len(type.shape) or not output.type.tensor_type.HasField("shape"):
            self.describe(output, type)
            return
        for declared, size in zip(shape.dim, type.shape):
            if declared.dim_param and (declared.dim_param in self._input_names or not isinstance(size, int)):
                continue
            if isinstance(size, int):
                declared.dim_value = size
            elif declared.dim_value <= 0 or is_read or self._contradicts(size, declared.dim_value):
                declared.dim_param = self._name(size)

    def _contradicts(self, size: Dim, number: int) -> bool:
        """A number that is wrong only for empty inputs stays: an earlier run may have known that they are refused."""
        return dim.symbols(size) <= self._inputs and dim.substitute(size, lambda each: dim.symbol(each) + 1) != number
