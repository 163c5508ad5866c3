"""Take a node back through the versions of its operator, and check it against each one's schema."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, defs, helper

from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.ir.args import Node, Type
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp
from shapeopt.pipeline.editing import attributes, edited

Step = Callable[["Draft"], UOp | None]  # it changes the draft, or returns what replaces the node

_STEPS: dict[tuple[str, int], list[Step]] = defaultdict(list)
_AS_ATTRIBUTE = {"constant_value": "value", "K": "k"}  # inputs that had another name as attributes
_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional


def before(version: int, *op_types: str) -> Callable[[Step], Step]:
    """Register what the schemas do not show of a change that `version` made to these operators."""

    def register(step: Step) -> Step:
        for op_type in op_types:
            _STEPS[op_type, version].append(step)
        return step

    return register


def with_older_nodes(spelled: Graph, newer: int, opset: int) -> Graph:
    """Raises Declined, which names a node that `opset` cannot say."""
    names = {u.src[0]: u.name for each in spelled.nested() for u in reversed(each.order) if u.op is Op.PICK and u.name}

    def change(old: UOp, u: UOp) -> UOp:
        if (
            not isinstance(node := u.arg, Node)
            or node.domain not in DEFAULT_DOMAIN
            or not defs.has(node.op_type, newer)
        ):
            return u
        try:
            return Draft.of(u, node, newer, opset).finished()
        except Declined as error:
            exists = defs.has(node.op_type, opset) or node.op_type == "Resize"  # which was an Upsample
            reason = error if exists else "has no spelling there"
            raise Declined(f"{_described(old, node, old.name or names.get(old))} {reason}") from None

    return edited(spelled, change)


def _described(u: UOp, node: Node, result: str | None) -> str:
    origin = next(iter(u.origins), None)
    op_type = origin.op_type if origin else node.op_type
    which = f"that makes {result!r}" if result else f"node {origin.name!r}" if origin and origin.name else "node"
    return f"the {op_type} {which}" + f" is spelled with {node.op_type}, which" * (op_type != node.op_type)


@dataclass
class Draft:
    """A node on its way from the opset `version` down to `opset`."""

    u: UOp  # as it was
    op_type: str
    inputs: list[UOp]
    attrs: dict[str, Any]
    version: int
    opset: int

    @staticmethod
    def of(u: UOp, node: Node, version: int, opset: int) -> Draft:
        return Draft(u, node.op_type, list(u.src[: len(u.src) - node.captures]), attributes(node), version, opset)

    @property
    def node(self) -> Node:
        return self.u.arg_as(Node)

    def input(self, index: int) -> UOp | None:
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].op is not Op.ABSENT else None

    def set_input(self, index: int, value: UOp) -> None:
        self.inputs += [self.u.arena.absent] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def constant(self, index: int) -> Array | None:
        return x.values if (x := self.input(index)) and x.op is Op.CONST else None

    def text(self, name: str, default: str) -> str:
        value = self.attrs.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    def make(self, op_type: str, inputs: Sequence[UOp], type: Type, **attrs: Any) -> UOp:
        """A further node, which is given in its form of the opset before `version`."""
        u = self.u.arena.make(Op.NODE, tuple(inputs), node := Node(op_type, (type,), tuple(attrs.items())), type)
        return Draft.of(u, node, self.version - 1, self.opset).finished().from_nodes_of(self.u)

    def finished(self) -> UOp:
        while (schema := defs.get_schema(self.op_type, self.version)).since_version > self.opset:
            self.version = schema.since_version
            for step in _STEPS.get((self.op_type, self.version), ()):
                if result := step(self):
                    return result
            self.version -= 1
            if not defs.has(self.op_type, self.version):
                raise Declined
            self._restate(schema, defs.get_schema(self.op_type, self.version))
        if schema.since_version != defs.get_schema(self.node.op_type, self.u.arena.dialect.opset).since_version:
            self._check_operands(schema)
        return self._written(schema)

    def _restate(self, new: defs.OpSchema, old: defs.OpSchema) -> None:
        for index, formal in reversed(list(enumerate(new.inputs[: len(self.inputs)]))):
            name = _AS_ATTRIBUTE.get(formal.name, formal.name)
            if index >= old.max_input and (name in old.attributes or not self.input(index)):
                if self.input(index):
                    self._as_attribute(index, old.attributes[name])
                del self.inputs[index]
            elif index >= old.max_input:
                raise Declined(f"has no input {formal.name} there")
        for name, attribute in new.attributes.items():
            if name not in old.attributes:
                if self.attrs.pop(name, _default(attribute)) not in (_default(attribute), _text(_default(attribute))):
                    raise Declined(f"has no attribute {name} there")
            elif _default(attribute) not in (None, _default(old.attributes[name])):
                self.attrs.setdefault(name, _default(attribute))

    def _as_attribute(self, index: int, attribute: defs.OpSchema.Attribute) -> None:
        if (values := self.constant(index)) is None:
            raise Declined(f"needs its {attribute.name} as a constant there")
        if attribute.type == defs.OpSchema.AttrType.FLOAT and values.item() != np.float32(values).item():
            raise Declined(f"needs its {attribute.name} as a float32 there")
        if attribute.required and not values.size:
            raise Declined(f"cannot have an empty list of {attribute.name} there")
        is_list = attribute.type in (defs.OpSchema.AttrType.INTS, defs.OpSchema.AttrType.FLOATS)
        if values.size:
            self.attrs[attribute.name] = values.reshape(-1).tolist() if is_list else values.item()

    def _check_operands(self, schema: defs.OpSchema) -> None:
        given = [x.type if x.op is not Op.ABSENT else None for x in self.inputs]
        for index, formal in enumerate(schema.inputs):
            if formal.option != _OPTIONAL and index < schema.min_input and not self.input(index):
                raise Declined(f"needs its input {formal.name} there")
        if any(self.node.outputs[schema.max_output :]):
            raise Declined(f"has only {schema.max_output} of its outputs there")
        bound: dict[str, str] = {}
        for formals, types in ((schema.inputs, given), (schema.outputs, self.node.outputs)):
            for index, type in enumerate(types):
                if type and type.dtype is not None:
                    formal = formals[min(index, len(formals) - 1)]
                    name = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(type.dtype)).lower()
                    if f"tensor({name})" not in formal.types:
                        raise Declined(f"has the unsupported type {name} for {formal.name} there")
                    if formal.is_homogeneous and bound.setdefault(formal.type_str, name) != name:
                        raise Declined(f"cannot mix {bound[formal.type_str]} and {name} there")

    def _written(self, schema: defs.OpSchema) -> UOp:
        node, old, src = self.node, attributes(self.node), self.u.src
        kept = {name for name, value in self.attrs.items() if name in old and value == old[name]}
        encoded = [each for each in node.encoded if AttributeProto.FromString(each).name in kept]
        for name in sorted(self.attrs.keys() - kept):
            encoded.append(helper.make_attribute(name, self.attrs[name]).SerializeToString())
        attrs = tuple(each for each in node.attrs if each[0] in kept)
        written = replace(node, op_type=self.op_type, encoded=tuple(encoded), attrs=attrs)
        written = replace(written, outputs=node.outputs[: schema.max_output])
        return self.u.arena.make(Op.NODE, (*self.inputs, *src[len(src) - node.captures :]), written, self.u.type)


def _default(attribute: defs.OpSchema.Attribute) -> Any:
    return helper.get_attribute_value(attribute.default_value) if attribute.default_value.type else None


def _text(value: object) -> object:
    return value.decode() if isinstance(value, bytes) else value
