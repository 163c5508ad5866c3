"""The operators, and the one table that says how each one's axes relate to those of its sources."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from enum import Enum, StrEnum
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Attrs, Conv, Move, Pad, Pool, Reduce
from shapeopt.ir.dim import Dim, Shape

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)


class Op(StrEnum):
    """An operator that stays whole has its ONNX name as its value."""

    PARAM = "param"
    CONST = "const"
    SIZES = "sizes"
    ABSENT = "absent"
    NODE = "node"
    PICK = "pick"  # one output of a NODE that has several
    VIEW = "view"
    REDUCE = "reduce"
    POOL = "pool"
    RAMP = "Range"
    EXPAND = "Expand"  # only where it is not known whether an axis broadcasts
    TRANSPOSE = "Transpose"  # one that must stay, because the runtime takes it into its reader. Any other is a VIEW
    CONCAT = "Concat"
    GATHER = "Gather"
    PAD = "Pad"
    MATMUL = "MatMul"
    GEMM = "Gemm"
    CONV = "Conv"
    CONV_TRANSPOSE = "ConvTranspose"
    SOFTMAX = "Softmax"
    LOG_SOFTMAX = "LogSoftmax"
    LAYER_NORM = "LayerNormalization"
    RMS_NORM = "RMSNormalization"
    INSTANCE_NORM = "InstanceNormalization"
    BATCH_NORM = "BatchNormalization"
    # The rest is elementwise.
    IDENTITY = "Identity"
    MAP = "map"  # one that no rule knows by name; its `op_type` is an attribute
    ADD = "Add"
    SUB = "Sub"
    MUL = "Mul"
    DIV = "Div"
    MOD = "Mod"
    POW = "Pow"
    SUM = "Sum"
    MAX = "Max"
    MIN = "Min"
    NEG = "Neg"
    ABS = "Abs"
    SQRT = "Sqrt"
    RECIPROCAL = "Reciprocal"
    EXP = "Exp"
    LOG = "Log"
    ERF = "Erf"
    TANH = "Tanh"
    SIGMOID = "Sigmoid"
    RELU = "Relu"
    LEAKY_RELU = "LeakyRelu"
    GELU = "Gelu"
    HARD_SIGMOID = "HardSigmoid"
    HARD_SWISH = "HardSwish"
    CLIP = "Clip"
    CAST = "Cast"
    WHERE = "Where"
    NOT = "Not"
    AND = "And"
    OR = "Or"
    XOR = "Xor"
    EQUAL = "Equal"
    LESS = "Less"
    LESS_EQUAL = "LessOrEqual"
    GREATER = "Greater"
    GREATER_EQUAL = "GreaterOrEqual"
    IS_NAN = "IsNaN"
    IS_INF = "IsInf"


ELEMENTWISE = frozenset(list(Op)[list(Op).index(Op.IDENTITY) :])
COMPARISONS = frozenset({Op.EQUAL, Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL})
PREDICATES = COMPARISONS | {Op.IS_NAN, Op.IS_INF}
ROUNDINGS = ("Floor", "Ceil", "Round", "Sign")  # the MAPs whose results are whole numbers
MOVES = (Op.VIEW, Op.TRANSPOSE, Op.EXPAND, Op.GATHER, Op.CONCAT, Op.IDENTITY)
PRODUCTS = (Op.CONV, Op.CONV_TRANSPOSE, Op.GEMM, Op.MATMUL)
NORMS = (Op.LAYER_NORM, Op.RMS_NORM, Op.INSTANCE_NORM, Op.BATCH_NORM)
LEAVES = frozenset({Op.PARAM, Op.CONST, Op.SIZES, Op.ABSENT})


class Role(Enum):
    """What happens to a source axis that is not simply carried to the result."""

    REDUCED = "reduced"
    CONTRACTED = "contracted"  # summed over, together with another source's axis
    FIXED = "fixed"  # the operator looks along it in a way of its own


Links = tuple[int | Role, ...]


class Relation(NamedTuple):
    """For each source axis, the result axis that it is (or broadcasts to), or its role."""

    links: tuple[Links, ...]
    sizes: dict[int, Dim]  # what the operator itself says of result axes


Shapes = tuple[Shape, ...]


def _right_aligned(shape: Shape, rank: int) -> Links:
    return tuple(range(rank - len(shape), rank))


def _except(rank: int, axes: Iterable[int], role: Role) -> Links:
    special = set(axes)
    return tuple(role if axis in special else axis for axis in range(rank))


def _opaque(shapes: Shapes) -> tuple[Links, ...]:
    return tuple((Role.FIXED,) * len(shape) for shape in shapes)


def _along(shapes: Shapes, sizes: dict[int, Dim], role: Role = Role.FIXED) -> Relation:
    """The first source keeps its rank and changes along some axes; the others are parameters."""
    return Relation((_except(len(shapes[0]), sizes, role), *_opaque(shapes[1:])), sizes)


def _elementwise(shapes: Shapes, _: Attrs) -> Relation:
    rank = max(map(len, shapes))
    return Relation(tuple(_right_aligned(shape, rank) for shape in shapes), {})


def _expand(shapes: Shapes, attrs: Attrs) -> Relation:
    target = attrs["shape"]
    rank = max(len(shapes[0]), len(target))
    return Relation((_right_aligned(shapes[0], rank),), dict(enumerate(target, rank - len(target))))


def _view(shapes: Shapes, move: Move) -> Relation:
    return Relation(_opaque(shapes), dict(enumerate(move.view.shape)))


def _transpose(shapes: Shapes, attrs: Attrs) -> Relation:
    return Relation((tuple(map(attrs["perm"].index, range(len(shapes[0])))),), {})


def _reduce(shapes: Shapes, reduction: Reduce) -> Relation:
    return _along(shapes, dict.fromkeys(reduction.axes, 1), Role.REDUCED)


def _pool(shapes: Shapes, pool: Pool) -> Relation:
    return _along(shapes, dict(enumerate(pool.positions(shapes[0][2:]), 2)))


def _pad(shapes: Shapes, pad: Pad) -> Relation:
    return _along(shapes, {axis: shapes[0][axis] + pad.before[axis] + pad.after[axis] for axis in pad.axes})


def _softmax(shapes: Shapes, attrs: Attrs) -> Relation:
    return _along(shapes, {attrs["axis"]: shapes[0][attrs["axis"]]})


def _layer_norm(shapes: Shapes, attrs: Attrs) -> Relation:
    return _along(shapes, dict(list(enumerate(shapes[0]))[attrs["axis"] :]))


def _instance_norm(shapes: Shapes, _: Attrs) -> Relation:
    return _along(shapes, dict(enumerate(shapes[0][1:], 1)))


def _batch_norm(shapes: Shapes, _: Attrs) -> Relation:
    return _along(shapes, {1: shapes[0][1]})


def _concat(shapes: Shapes, attrs: Attrs) -> Relation:
    axis = attrs["axis"]
    links = _except(len(shapes[0]), [axis], Role.FIXED)
    return Relation((links,) * len(shapes), {axis: dim.total(shape[axis] for shape in shapes)})


def _gather(shapes: Shapes, attrs: Attrs) -> Relation:
    (data, indices), axis = shapes, attrs["axis"]
    end = axis + len(indices)
    return Relation(((*range(axis), Role.FIXED, *range(end, end + len(data) - axis - 1)), tuple(range(axis, end))), {})


def _matmul(shapes: Shapes, _: Attrs) -> Relation:
    a, b = shapes
    batch = max(len(a[:-2]), len(b[:-2]))
    rows = (batch,) * (len(a) > 1)
    columns = (batch + len(rows),) * (len(b) > 1)
    left = (*_right_aligned(a[:-2], batch), *rows, Role.CONTRACTED)
    return Relation((left, (*_right_aligned(b[:-2], batch), Role.CONTRACTED, *columns)), {})


def _gemm(shapes: Shapes, attrs: Attrs) -> Relation:
    a: Links = (Role.CONTRACTED, 0) if attrs.get("transA") else (0, Role.CONTRACTED)
    b: Links = (1, Role.CONTRACTED) if attrs.get("transB") else (Role.CONTRACTED, 1)
    return Relation((a, b, *_opaque(shapes[2:])), {})


def _conv(shapes: Shapes, conv: Conv) -> Relation:
    x, weight = shapes[:2]
    return _along(shapes, dict(enumerate((weight[0], *conv.window.positions(x[2:])), 1)))


def _conv_transpose(shapes: Shapes, conv: Conv) -> Relation:
    (x, weight), window = shapes[:2], conv.window
    extra = [pad - window.before[axis] - window.after[axis] for axis, pad in enumerate(conv.output_padding)]
    sizes = [(size - 1) * window.strides[axis] + window.span(axis) + extra[axis] for axis, size in enumerate(x[2:])]
    return _along(shapes, dict(enumerate((weight[1] * conv.group, *sizes), 1)))


RELATIONS: dict[Op, Callable[[Shapes, Any], Relation]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    Op.EXPAND: _expand,
    Op.VIEW: _view,
    Op.TRANSPOSE: _transpose,
    Op.REDUCE: _reduce,
    Op.POOL: _pool,
    Op.PAD: _pad,
    Op.SOFTMAX: _softmax,
    Op.LOG_SOFTMAX: _softmax,
    Op.LAYER_NORM: _layer_norm,
    Op.RMS_NORM: _layer_norm,
    Op.INSTANCE_NORM: _instance_norm,
    Op.BATCH_NORM: _batch_norm,
    Op.CONCAT: _concat,
    Op.GATHER: _gather,
    Op.MATMUL: _matmul,
    Op.GEMM: _gemm,
    Op.CONV: _conv,
    Op.CONV_TRANSPOSE: _conv_transpose,
}


@lru_cache(maxsize=4096)
def relation_of(op: Op, shapes: Shapes, arg: Hashable) -> Relation:
    return RELATIONS[op](shapes, arg)


@lru_cache(maxsize=4096)
def result_shape(op: Op, shapes: Shapes, arg: Hashable) -> Shape:
    links, sizes = relation_of(op, shapes, arg)
    linked: dict[int, list[Dim]] = {axis: [size] for axis, size in sizes.items()}
    for shape, source in zip(shapes, links):
        for size, link in zip(shape, source):
            if isinstance(link, int):
                linked.setdefault(link, []).append(size)
    # The operands of a Concat do not broadcast: they agree, and a number says most.
    combine = (lambda a, b: b if isinstance(b, int) else a) if op is Op.CONCAT else dim.broadcast
    return tuple(reduce(combine, linked[axis]) for axis in range(len(linked)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    return result_shape(Op.ADD, shapes, None)
