"""The value of an operator whose sources are constants."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node, Ramp
from shapeopt.ir.graph import toposort
from shapeopt.ir.ops import FLOAT16, INT32, INT64, LEAVES, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import nbytes

LARGEST_SCRATCH = 1 << 26  # no step of a fold makes more bytes than this, unless it reads as many
UNROUNDED = (Op.VIEW, Op.CONCAT, Op.GATHER)
# Operators whose every result IEEE 754 or integer arithmetic fixes. The runtime computes the others.
EXACT: dict[Op, Callable[..., Array]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.SQRT: np.sqrt,
    Op.RECIPROCAL: np.reciprocal,
    Op.MAX: lambda *values: reduce(np.maximum, values),
    Op.MIN: lambda *values: reduce(np.minimum, values),
    Op.WHERE: np.where,
    Op.NOT: np.logical_not,
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
    Op.XOR: np.logical_xor,
    Op.EQUAL: np.equal,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.GREATER: np.greater,
    Op.GREATER_EQUAL: np.greater_equal,
}


def numpy_form(u: UOp) -> Callable[..., Array] | None:
    """`u` as a function of its sources' values, which may be Dims where it only moves them."""
    match u.arg:
        case Move(view):
            return view.apply if view.is_static else None
        case Ramp(int(start), step, int(length)):
            return lambda: start + step * np.arange(length)
    match u.op:
        case Op.CONCAT:
            return lambda *parts: np.concatenate(parts, u.attrs["axis"])
        case Op.GATHER if u.src[1].op is Op.CONST:
            size, indices = dim.number(u.src[0].shape[u.attrs["axis"]]), u.src[1].values
            inside = ((-size <= indices) & (indices < size)).all()
            return (lambda data, at: np.take(data, at.astype(np.intp), u.attrs["axis"])) if inside else None
        case Op.CAST if u.dtype.kind not in "iu" or u.src[0].dtype.kind in "biu" or u.dtype in (INT32, INT64):
            return np.asarray
        case Op.DIV if u.dtype.kind == "f":
            return np.divide
        case Op.DIV | Op.MOD if u.dtype.kind in "iu" and u.src[1].op is Op.CONST and u.src[1].values.all():
            if u.op is Op.DIV:
                return lambda a, b: (a - np.fmod(a, b)) // b
            return np.fmod if u.attrs.get("fmod") else np.mod
    return EXACT.get(u.op)


def computed(u: UOp) -> UOp | None:
    """`u`, whose sources are constants, as a constant."""
    whole = u.src[0] if u.op is Op.PICK else u
    if u.type.dtype is None or nbytes(u) > max(LARGEST_SCRATCH, sum(map(nbytes, whole.src))):
        return None
    if all(x.op in LEAVES for x in u.src) and (function := numpy_form(u)):
        shape = dim.static(u.shape)
        return None if shape is None else u.arena.derive(function, u.src, shape, (u.op, u.arg), u.dtype)
    if (key := ("evaluated", whole)) not in u.arena.memo:
        divides = u.op in (Op.DIV, Op.MOD) and u.dtype.kind in "iu"  # by zero, which is the runtime's to report
        u.arena.memo[key] = None if divides else u.arena.evaluate(whole)
    if (results := u.arena.memo[key]) is None:
        return None
    present = (
        [index for index, output in enumerate(whole.arg.outputs) if output] if isinstance(whole.arg, Node) else [0]
    )
    result = results[present.index(u.arg_as(int) if u.op is Op.PICK else 0)]
    return u.arena.const(result) if result.dtype == u.dtype else None


def rounds_to_half(u: UOp) -> bool:
    """The CPU keeps float32 between float16 operators, so a run of them is evaluated in one piece."""
    return u.type.dtype is not None and u.dtype == FLOAT16 and u.op not in (*LEAVES, *UNROUNDED)


def constant_value(root: UOp) -> UOp | None:
    """A value that is the same in every run, as a constant."""
    values: dict[UOp, UOp | None] = root.arena.memo.setdefault("constants", {})
    for u in toposort([root], values):
        sources = tuple(value for source in u.src if (value := values[source]))
        if len(sources) < len(u.src):
            values[u] = None
        else:
            rebuilt = u.with_sources(sources)
            has_picks = isinstance(u.arg, Node) and len(u.arg.outputs) > 1
            values[u] = rebuilt if u.op in LEAVES or has_picks or rounds_to_half(u) else computed(rebuilt)
    value = values[root]
    value = computed(value) if value and rounds_to_half(value) else value
    return value if value and value.op is Op.CONST else None
