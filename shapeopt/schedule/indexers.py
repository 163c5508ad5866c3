"""For each operator, how one element of its result follows from elements of its sources.

An indexer is a generator: it yields each source element that it needs, is sent the statement that holds it,
and returns its own. So a kernel can inline a chain of any depth without recursion.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Move, Pad, Pool, Ramp, Reduce, Window
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import ELEMENTWISE, Links, Op, Role
from shapeopt.ir.uop import NO_ATTRS, UOp
from shapeopt.schedule.kernel import Accumulate, Apply, Number, Select, Statement
from shapeopt.schedule.variables import Index, Variables, ravel

Element = tuple[UOp, Index | Dim]  # a value, and an index into it or a flat address
Indexing = Generator[Element, Statement, Statement]
Added = TypeVar("Added", bound=Statement)


class Code:
    """The statements of a kernel so far."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.variables = Variables(self.statements)

    def add(self, statement: Added) -> Added:
        self.statements.append(statement)
        return statement

    def arithmetic(self, op: Op, u: UOp, *operands: Statement) -> Statement:
        return self.add(Apply(op.value, operands, NO_ATTRS, u.dtype))

    def scaled(self, u: UOp, value: Statement, factor: float) -> Statement:
        return value if factor == 1 else self.arithmetic(Op.MUL, u, value, self.add(Number(factor, u.dtype)))


def is_indexed(u: UOp) -> bool:
    """Any other operator is an opaque kernel."""
    return u.op in INDEXERS and u.is_typed and not (isinstance(u.arg, Pad) and u.arg.mode != "constant")


def _linked(code: Code, u: UOp, index: Index, source: UOp, links: Links, own: Iterable[Dim] = ()) -> Element:
    """The element of `source` that `index` leads to. `own` indexes the axes that have a role in place of a link."""
    rest = iter(own)

    def follow(size: Dim, link: int | Role) -> Dim:
        if isinstance(link, Role):
            return next(rest)
        if size == 1:
            return 0
        # A size that may be 1 broadcasts only in those runs where it is.
        return index[link] if size == u.shape[link] else code.variables.let(dim.minimum(index[link], size - 1), size)

    return source, tuple(map(follow, source.shape, links))


def _first(code: Code, u: UOp, index: Index, own: Iterable[Dim]) -> Element:
    return _linked(code, u, index, u.src[0], u.relation.links[0], own)


def _broadcast(code: Code, u: UOp, index: Index, source: UOp) -> Element:
    return _linked(code, u, index, source, tuple(range(u.rank - source.rank, u.rank)))


def _copy(code: Code, u: UOp, index: Index) -> Indexing:
    return (yield _broadcast(code, u, index, u.src[0]))


def _elementwise(code: Code, u: UOp, index: Index) -> Indexing:
    operands: list[Statement | None] = []
    for source in u.src:
        operands.append(None if source.op is Op.ABSENT else (yield _broadcast(code, u, index, source)))
    return code.add(Apply(operators(u)[0], tuple(operands), u.attrs, u.dtype))


def _ramp(code: Code, u: UOp, index: Index) -> Indexing:
    yield from ()
    ramp = u.arg_as(Ramp)
    return code.add(Number(ramp.start + ramp.step * index[0], ramp.dtype))


def _view(code: Code, u: UOp, index: Index) -> Indexing:
    view, source, position = u.arg_as(Move).view, u.src[0], ravel(index, u.shape)
    if view.is_reshape or (placed := view.index_map(source.shape)) is None:
        digits = code.variables.unravel(position, tuple(sub.length for sub in view.subs))
        return (yield source, view.offset + dim.total(i * sub.stride for i, sub in zip(digits, view.subs)))
    ranges = [r for group in placed.ranges for r in group]
    moved = list(placed.offsets)
    for i, r in zip(code.variables.unravel(position, tuple(r.length for r in ranges)), ranges):
        if r.axis is not None:
            moved[r.axis] += i * r.stride
    return (yield source, tuple(moved))


def _reduce(code: Code, u: UOp, index: Index) -> Indexing:
    reduction = u.arg_as(Reduce)
    inner, ranges = code.variables.ranges("k", (u.src[0].shape[axis] for axis in reduction.axes))
    return code.add(Accumulate(reduction.kind, (yield _first(code, u, index, inner)), ranges))


def _matmul(code: Code, u: UOp, index: Index) -> Indexing:
    links = u.relation.links
    inner, ranges = code.variables.ranges("k", [u.src[0].shape[links[0].index(Role.CONTRACTED)]])
    left = yield _linked(code, u, index, u.src[0], links[0], inner)
    right = yield _linked(code, u, index, u.src[1], links[1], inner)
    return code.add(Accumulate("Sum", code.arithmetic(Op.MUL, u, left, right), ranges))


def _gemm(code: Code, u: UOp, index: Index) -> Indexing:
    product = code.scaled(u, (yield from _matmul(code, u, index)), u.attrs.get("alpha", 1))
    if u.src[2].op is Op.ABSENT:
        return product
    bias = yield _broadcast(code, u, index, u.src[2])
    return code.arithmetic(Op.ADD, u, product, code.scaled(u, bias, u.attrs.get("beta", 1)))


def _padding(u: UOp, window: Window) -> Pad:
    """The padding of each spatial axis, with `auto_pad` worked out."""
    if not window.auto_pad:
        return Pad(window.before, window.after)
    sizes = enumerate(zip(u.src[0].shape[2:], u.shape[2:]))
    needed = [dim.maximum((new - 1) * window.strides[axis] + window.span(axis) - old, 0) for axis, (old, new) in sizes]
    less, more = tuple(n // 2 for n in needed), tuple(n - n // 2 for n in needed)
    return Pad(less, more) if window.auto_pad == "SAME_UPPER" else Pad(more, less)


def _under_window(window: Window, index: Index, taps: Index) -> Index:
    """Where a tap of the window at `index` lies in the padded source."""
    return tuple(i * by + k * gap for i, by, k, gap in zip(index[2:], window.strides, taps, window.dilations))


def _shifted(index: Iterable[Dim], by: Shape) -> Index:
    return tuple(i - offset for i, offset in zip(index, by))


def _pool(code: Code, u: UOp, index: Index) -> Indexing:
    pool, sizes = u.arg_as(Pool), u.src[0].shape[2:]
    taps, ranges = code.variables.ranges("k", pool.window.kernel)
    pad, padded = _padding(u, pool.window), _under_window(pool.window, index, taps)
    inner = _shifted(padded, pad.before)
    value = yield _first(code, u, index, inner)
    guards = code.variables.guards(inner, sizes)
    if pool.counts_pads:
        value = code.add(Select(guards, value, code.add(Number(0, u.dtype))))
        guards = code.variables.guards(padded, map(dim.total, zip(pad.before, sizes, pad.after)))
    return code.add(Accumulate(pool.kind, value, ranges, guards))


def _conv(code: Code, u: UOp, index: Index) -> Indexing:
    conv, (x, weight, bias) = u.arg_as(Conv), u.src
    taps, ranges = code.variables.ranges("k", weight.shape[1:])
    group, _ = code.variables.unravel(index[1], (conv.group, weight.shape[0] // conv.group))
    inner = _shifted(_under_window(conv.window, index, taps[1:]), _padding(u, conv.window).before)
    left = yield _first(code, u, index, (group * weight.shape[1] + taps[0], *inner))
    right = yield weight, (index[1], *taps)
    guards = code.variables.guards(inner, x.shape[2:])
    total = code.add(Accumulate("Sum", code.arithmetic(Op.MUL, u, left, right), ranges, guards))
    return total if bias.op is Op.ABSENT else code.arithmetic(Op.ADD, u, total, (yield bias, index[1]))


def _pad(code: Code, u: UOp, index: Index) -> Indexing:
    pad, (x, fill) = u.arg_as(Pad), u.src
    inner = _shifted(index, pad.before)
    guards = code.variables.guards((inner[axis] for axis in pad.axes), (x.shape[axis] for axis in pad.axes))
    return code.add(Select(guards, (yield x, inner), (yield fill, 0)))


def _concat(code: Code, u: UOp, index: Index) -> Indexing:
    axis = u.attrs["axis"]
    position, result = index[axis], None
    for source in u.src:
        piece = yield source, (*index[:axis], position, *index[axis + 1 :])
        guards = code.variables.guards([position], [source.shape[axis]])
        result = piece if result is None else code.add(Select(guards, piece, result))
        position -= source.shape[axis]
    assert result
    return result


def _gather(code: Code, u: UOp, index: Index) -> Indexing:
    position = yield _linked(code, u, index, u.src[1], u.relation.links[1])
    return (yield _first(code, u, index, [code.variables.lookup(position, u.src[0].shape[u.attrs["axis"]])]))


INDEXERS: dict[Op, Callable[[Code, UOp, Index], Indexing]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    Op.IDENTITY: _copy,
    Op.EXPAND: _copy,
    Op.RAMP: _ramp,
    Op.VIEW: _view,
    Op.REDUCE: _reduce,
    Op.MATMUL: _matmul,
    Op.GEMM: _gemm,
    Op.POOL: _pool,
    Op.CONV: _conv,
    Op.PAD: _pad,
    Op.CONCAT: _concat,
    Op.GATHER: _gather,
}
ACCUMULATING = frozenset({Op.REDUCE, Op.MATMUL, Op.GEMM, Op.POOL, Op.CONV})
