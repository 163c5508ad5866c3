"""The ONNX operators that a UOp stands for."""

from shapeopt.ir.args import Move, Node, Pool, Reduce
from shapeopt.ir.ops import LEAVES, Op
from shapeopt.ir.uop import UOp


def operators(u: UOp) -> list[str]:
    match u.arg:
        case Move(_, steps):
            return [step.operator for step in steps]
        case Node(op_type):
            return [op_type]
        case Reduce(kind, _, True):
            return ["GlobalMaxPool" if kind == "Max" else "GlobalAveragePool"]
        case Reduce(kind):
            return [f"Reduce{kind}"]
        case Pool(kind):
            return ["MaxPool" if kind == "Max" else "AveragePool"]
    if u.op in LEAVES or u.op is Op.PICK:
        return []
    return [u.attrs["op_type"] if u.op is Op.MAP else u.op.value]
