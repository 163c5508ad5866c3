"""Follow small integer tensors as Dims, so that Shape/Gather/Concat chains vanish."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Reduce
from shapeopt.ir.dim import Dim, at_most
from shapeopt.ir.ops import BOOL, COMPARISONS, INT32, INT64, Op
from shapeopt.ir.tensor import Array, DType
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.evaluation import numpy_form
from shapeopt.rewrite.stages import fold

MOST_SIZES = 64


def _require(proven: bool, what: str) -> None:
    if not proven:
        raise Declined(f"the sizes' bounds do not decide {what}")


def _divide(a: Dim, b: Dim) -> Dim:
    """ONNX truncates, which is to round down only for what is not negative."""
    if (exact := dim.divide(a, b)) is not None:
        return exact
    _require(b != 0 and at_most(0, b) and (at_most(0, a) or at_most(a, 0)), "a sign")
    return a // b if at_most(0, a) else -(-a // b)


def _modulo(a: Dim, b: Dim) -> Dim:
    _require(at_most(1, b) and (isinstance(b, int) or at_most(0, a)), "a sign")
    return a % b


def _folded(join: Callable[[Dim, Dim], Dim], sizes: Iterable[Dim]) -> Dim:
    """Each further factor or maximum may double the length, so this stops early."""
    result, *rest = sizes
    for size in rest:
        if dim.is_tangled(result):
            raise Declined("the size is too long to follow")
        result = join(result, size)
    return result


ARITHMETIC: dict[Op, Callable[..., Dim]] = {
    Op.ADD: lambda a, b: a + b,
    Op.SUB: lambda a, b: a - b,
    Op.MUL: lambda a, b: a * b,
    Op.DIV: _divide,
    Op.MOD: _modulo,
    Op.NEG: lambda a: -a,
    Op.ABS: lambda a: dim.maximum(a, -a),
    Op.CAST: lambda a: a,
    Op.MAX: lambda *sizes: _folded(dim.maximum, sizes),
    Op.MIN: lambda *sizes: _folded(dim.minimum, sizes),
}
TOTALS = {"Sum": Op.ADD, "Prod": Op.MUL, "Max": Op.MAX, "Min": Op.MIN}


def _operands(u: UOp) -> list[Array] | None:
    """The sources as arrays of Dims, if one of them is not constant and all are known."""
    if not any(source.op is Op.SIZES for source in u.src) or not at_most(u.count, MOST_SIZES):
        return None
    arrays = []
    for source in u.src:
        if source.op is Op.CONST and source.dtype == BOOL:
            arrays.append(source.values)
        elif source.dims is None:
            return None
        else:
            arrays.append(np.array(source.dims, object).reshape(dim.static(source.shape) or ()))
    return arrays


def _each(function: Callable[..., object], operands: list[Array]) -> Array:
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)


@fold.rule(*ARITHMETIC, Op.VIEW, Op.CONCAT, Op.GATHER, Op.WHERE, Op.REDUCE)
def fold_sizes(u: UOp) -> UOp | None:
    """Arithmetic on sizes is done symbolically. Only the sizes that are still needed are computed again."""
    if u.op is Op.WHERE and u.dtype == INT64 and u.src[0].op is Op.LESS and u.src[0].src == u.src[1:]:
        u = u.src[1].apply(Op.MIN, u.src[2])  # as it is spelled before opset 12
    if u.dtype not in (INT32, INT64) or (shape := dim.static(u.shape)) is None or not (operands := _operands(u)):
        return None
    if isinstance(u.arg, Reduce) and u.arg.kind in TOTALS and u.count == 1:
        result = np.asarray(_folded(ARITHMETIC[TOTALS[u.arg.kind]], operands[0].flat), object)
    elif u.op is Op.MOD and u.attrs.get("fmod"):
        result = _each(lambda a, b: a - _divide(a, b) * b, operands)
    elif u.op in ARITHMETIC:
        result = _each(ARITHMETIC[u.op], operands)
    elif move := numpy_form(u):
        result = np.asarray(move(*operands), object)
    else:
        return None
    values = result.reshape(-1).tolist()
    return u.arena.sizes(values, shape, u.dtype) if all(_can_follow(value, u.dtype) for value in values) else None


def _can_follow(size: Dim, dtype: DType) -> bool:
    """Dims do not wrap around as integers do, and a long one costs more to rebuild than to leave."""
    return not dim.is_tangled(size) and abs(dim.generic(size)) <= np.iinfo(dtype).max


def compare(op: Op, a: Dim, b: Dim) -> bool:
    if op in (Op.GREATER, Op.GREATER_EQUAL):
        a, b = b, a
    if op is Op.EQUAL:
        holds, fails = a == b, at_most(a + 1, b) or at_most(b + 1, a)
    else:
        a += op in (Op.LESS, Op.GREATER)
        holds, fails = at_most(a, b), at_most(b + 1, a)
    _require(holds or fails, "the comparison")
    return holds


@fold.rule(*COMPARISONS, Op.CAST)
def decide_size_comparisons(u: UOp) -> UOp | None:
    """A comparison of sizes that their bounds decide is a constant: no size is -1."""
    if u.dtype != BOOL or not (operands := _operands(u)):
        return None
    if u.op is Op.CAST:
        return u.constant(_each(lambda size: not compare(Op.EQUAL, size, 0), operands))
    return u.constant(_each(lambda a, b: compare(u.op, a, b), operands))
