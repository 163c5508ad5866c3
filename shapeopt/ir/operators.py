"""The ONNX operators that a UOp stands for."""

from shapeopt.ir.args import Move, Node, Pool, Reduce
from shapeopt.ir.ops import LEAVES, Op
from shapeopt.ir.steps import Expand, Step
from shapeopt.ir.uop import UOp

SINCE = {Op.HARD_SWISH: 14, Op.LAYER_NORM: 17, Op.GELU: 20, Op.RMS_NORM: 23}  # before, they are spelled out
# Before these opsets they cannot be written at all.
INTRODUCED = {Op.EXPAND: 8, Op.ERF: 9, Op.IS_NAN: 9, Op.WHERE: 9, Op.MOD: 10, Op.IS_INF: 10, Op.RAMP: 11}
INTRODUCED |= {Op.LESS_EQUAL: 12, Op.GREATER_EQUAL: 12}
RMS_NORM_PARTS = ["Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul"]


def op_type(u: UOp) -> str:
    """The value of its Op, or the name that a MAP or a standard NODE has in ONNX."""
    if isinstance(u.arg, Node):
        return "" if u.arg.domain else u.arg.op_type
    return str(u.attrs["op_type"]) if u.op is Op.MAP else u.op


def is_float(u: UOp) -> bool:
    """A value of unknown type may be one. The floats that numpy lacks are of the kind V."""
    return u.op is not Op.ABSENT and (u.type.dtype is None or u.dtype.kind in "fV")


def floats(u: UOp) -> list[UOp]:
    return [x for x in u.src if is_float(x)]


def operators(u: UOp) -> list[str]:
    match u.arg:
        case Move(_, steps):
            return [step.operator for step in steps]
        case Node(name):
            return [name]
        case Reduce(kind, _, True):
            return ["GlobalMaxPool" if kind == "Max" else "GlobalAveragePool"]
        case Reduce(kind):
            return [f"Reduce{kind}"]
        case Pool(kind):
            return ["MaxPool" if kind == "Max" else "AveragePool"]
    if u.op in LEAVES or u.op is Op.PICK:
        return []
    return [str(op_type(u))]


def opaque_type(u: UOp) -> str | None:
    """The operator, where `u` is the one result of a standard one that has no Op of its own."""
    if isinstance(u.arg, Node):
        return u.arg.op_type if not u.arg.domain and len(u.arg.outputs) == 1 else None
    return u.attrs["op_type"] if u.op is Op.MAP else None


def written_operators(u: UOp) -> list[str]:
    """Those that the written model has for `u`, apart from any that compute sizes."""
    if u.as_read and u.as_read.operands is not None:
        return [u.as_read.op_type]
    if is_spelled_out(u):
        return _parts(u)
    if isinstance(u.arg, Move) and u.arg.steps and is_fill(u.src[0], u.arg.steps[0]):
        return ["ConstantOfShape", *operators(u)[1:]]
    return operators(u)


def is_spelled_out(u: UOp) -> bool:
    return u.arena.dialect.opset < SINCE.get(u.op, 0)


def is_fill(x: UOp, step: Step) -> bool:
    """Whether this step from `x` is written as a ConstantOfShape."""
    is_one_value = isinstance(step, Expand) and x.op is Op.CONST and x.count == 1
    return is_one_value and x.arena.dialect.opset >= 9 and x.dtype.kind in "biuf"


def _parts(u: UOp) -> list[str]:
    if u.op is Op.HARD_SWISH:
        return ["Add", "Clip", "Mul", "Div"] if u.arena.dialect.hard_swish_by_clip else ["HardSigmoid", "Mul"]
    if u.op is Op.GELU:
        inside = (
            ["Div", "Erf"] if u.attrs.get("approximate", "none") == "none" else ["Pow", "Mul", "Add", "Mul", "Tanh"]
        )
        return [*inside, "Add", "Mul", "Mul"]
    return ["ReduceMean", "Sub", *RMS_NORM_PARTS, "Add"] if u.op is Op.LAYER_NORM else RMS_NORM_PARTS
