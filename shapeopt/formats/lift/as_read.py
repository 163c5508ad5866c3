"""Remember how the model wrote a node, so that lifting alone changes nothing."""

from __future__ import annotations

from collections.abc import Sequence

from shapeopt.formats.lift.call import Call
from shapeopt.ir.args import Move
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import AsRead, Operand, UOp


def main_part(call: Call, result: UOp) -> UOp:
    """The UOp that does the node's work: a reduction that drops its axes lifts to two."""
    drops_axes = result.op is Op.VIEW and call.node.op_type.startswith("Reduce")
    return result.src[0] if drops_axes else result


def as_read(call: Call, results: Sequence[UOp]) -> AsRead:
    node, sources = call.node, main_part(call, results[0]).src
    operands: list[Operand] = []
    for x in call.inputs:
        position = sources.index(x) if x in sources else None
        operands.append(Operand(position, x if x.op in (Op.CONST, Op.ABSENT) else None))
    is_complete = Operand(None, None) not in operands
    pieces = tuple(u.arg_as(Move).steps[0] for u in results) if node.op_type == "Split" else ()
    return AsRead(node.op_type, node.encoded, node.attrs, tuple(operands) if is_complete else None, pieces)
