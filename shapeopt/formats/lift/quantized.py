"""The reader of a dequantized value belongs to a quantize group, which runtimes match as it stands."""

from dataclasses import replace

from shapeopt.formats.lift.call import Call
from shapeopt.ir import dim, steps
from shapeopt.ir.args import Move, Node
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp


def is_in_group(call: Call, lifted: UOp) -> bool:
    for u in call.inputs:
        if isinstance(u.arg, Node) and u.arg.op_type == "DequantizeLinear":
            return lifted.op not in (Op.SIZES, Op.CONST, Op.IDENTITY)
    return False


def member(call: Call, lifted: UOp) -> Call:
    """The node as it stays in its group: a Reshape needs no size computations if a constant says the same."""
    if call.node.op_type == "Reshape" and not call.attrs.get("allowzero") and call.inputs[1].op is Op.SIZES:
        (step,) = lifted.arg_as(Move).steps
        if isinstance(step, steps.Reshape) and dim.static(step.operand) is not None:
            return replace(call, inputs=(call.x, call.arena.sizes(step.operand)))
    return call
