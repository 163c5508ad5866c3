"""Make NODEs, with operands where the model's opset has them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from shapeopt.ir.args import Node, Type
from shapeopt.ir.steps import Reshape, unit_axes
from shapeopt.ir.uop import Arena, AsRead, UOp

# The opset from which a list of integers is an input and no longer an attribute.
AXES_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "Split": 13, "ReduceSum": 13}
OTHER_REDUCTIONS = 18


class Writer:
    def __init__(self, arena: Arena) -> None:
        self.arena, self.opset = arena, arena.dialect.opset

    def nodes(self, op_type: str, inputs: Sequence[UOp], types: Sequence[Type], **attrs: Hashable) -> list[UOp]:
        return self.arena.operator(op_type, inputs, types, "", **dict(sorted(attrs.items())))

    def node(self, op_type: str, inputs: Sequence[UOp], type: Type, **attrs: Hashable) -> UOp:
        return self.nodes(op_type, inputs, [type], **attrs)[0]

    def as_read(self, read: AsRead, src: Sequence[UOp], types: Sequence[Type]) -> list[UOp]:
        """The node that was read, on these sources."""
        inputs = []
        for position, constant in read.operands or ():
            operand = src[position] if position is not None and position < len(src) else constant
            assert operand
            inputs.append(operand)
        return self.arena.node(Node(read.op_type, tuple(types), encoded=read.encoded), tuple(inputs))

    def with_list(
        self, op_type: str, x: UOp, name: str, values: tuple[int, ...], types: Sequence[Type], **attrs: Hashable
    ) -> list[UOp]:
        if self.opset >= AXES_INPUT.get(op_type, OTHER_REDUCTIONS):
            return self.nodes(op_type, (x, self.arena.sizes(values)), types, **attrs)
        return self.nodes(op_type, (x,), types, **attrs, **{name: values})

    def gather(self, x: UOp, indices: UOp, axis: int, type: Type) -> UOp:
        """OpenVINO moves a shuffle along `axis=1` into the next Conv's filters, and gets them wrong."""
        is_shuffle = axis == 1 and x.is_typed and x.rank > 2 and type.shape == x.shape
        return self.node("Gather", (x, indices), type, axis=axis - x.rank if is_shuffle else axis)

    def unit_axes(self, x: UOp, step: Reshape) -> UOp:
        """A Squeeze or an Unsqueeze."""
        axes = unit_axes(step.source, step.target) or unit_axes(step.target, step.source) or ()
        return self.with_list(step.operator, x, "axes", axes, [Type(x.dtype, step.target)])[0]
