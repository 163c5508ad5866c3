"""One operator for many turns at once, as JAX's `vmap` makes it. A *stack* has the turns along a new first axis."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from shapeopt.ir import dim
from shapeopt.ir.args import Attrs, Move, Pad, Reduce
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.steps import Cut, Slice, hazards
from shapeopt.ir.uop import Declined, UOp, concat
from shapeopt.ir.view import Sub, View, lattice
from shapeopt.passes.patterns.broadcasts import is_strict
from shapeopt.passes.patterns.match import folded, is_broadcast_along, traced
from shapeopt.rewrite.cost import nbytes

FREE_STACK = 1 << 20  # bytes that make no difference to a runtime's memory
LARGEST_TURN = 1 << 18  # bytes; a larger value repays its own kernel, and its stack would leave the cache
BY_SAMPLE = (Op.CONV, Op.CONV_TRANSPOSE, Op.POOL, Op.INSTANCE_NORM, Op.BATCH_NORM)

Stacks = Sequence[UOp | None]  # for each source, its stack, or None if it is the same in every turn


def batched(u: UOp, stacks: Stacks, count: Dim) -> UOp | None:
    """The stack of what `u` is in each of `count` turns, if one operator computes that."""
    with suppress(Declined):
        if u.is_typed and (batch := BATCHERS.get(u.op)):
            return _safe(batch(u, stacks, count)).from_nodes_of(u)
    return None


def stack_bytes(u: UOp, count: Dim) -> int:
    """A size profile takes a first axis for a batch of one, but turns are many wherever their axis stands."""
    least = dim.number(dim.substitute(u.count, lambda _: 1))
    return max(dim.typical(count * u.count), dim.generic(count) * least) * u.dtype.itemsize


def most_stack_bytes(edge: Iterable[UOp], count: Dim) -> int:
    """The memory that a new stack may take, where the model holds the stacks of `edge` anyway."""
    return max(FREE_STACK, 2 * sum(stack_bytes(u, count) for u in edge))


def room(edge: Iterable[UOp], count: Dim) -> Callable[[UOp], bool]:
    """Whether a value's stack is small enough to make."""
    most = most_stack_bytes(edge, count)
    return lambda u: u.is_typed and nbytes(u) <= LARGEST_TURN and stack_bytes(u, count) <= most


def evenly_spaced(values: Sequence[UOp]) -> UOp | None:
    """The stack of slices that step evenly through one value, which is a view of it."""
    source, first = traced(values[0])
    if values[0].op is not Op.VIEW or first.covers:
        return None
    views = [
        view for x, view in map(traced, values) if x is source and (view.subs, view.shape) == (first.subs, first.shape)
    ]
    if len(views) == len(values) and (spacing := lattice([view.offset for view in views])):
        with suppress(Declined):
            return source.view(
                View.of(first.extent, first.offset, (*spacing, *first.subs), (len(values), *first.shape))
            )
    return None


def stacked(values: Sequence[UOp]) -> UOp:
    """The stack of any values of one shape."""
    if stack := evenly_spaced(values):
        return stack
    joined = concat((x if x.rank else x.reshape((1,)) for x in values), 0)
    return folded(joined).reshape((len(values), *values[0].shape))


def turn_of(stack: UOp, index: int) -> UOp:
    return stack.view(View.windows(stack.shape, {0: (index, ())}))


def corner(x: UOp, shape: Shape) -> UOp:
    """The first so many indices of each axis."""
    cuts = tuple(Cut(axis, 0, size) for axis, size in enumerate(shape) if size != x.shape[axis])
    return x.step(Slice(x.shape, cuts)) if cuts else x


def moved_axis(x: UOp, source: int, destination: int) -> UOp:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x.transpose(order)


def joined_along(stack: UOp, axis: int) -> UOp:
    """The turns side by side along one of their own axes, as a Concat puts them."""
    count, *shape = stack.shape
    return moved_axis(stack, 0, axis).reshape((*shape[:axis], count * shape[axis], *shape[axis + 1 :]))


def _safe(u: UOp) -> UOp:
    """Without `allowzero`, a Reshape cannot split an axis into two sizes that may be 0."""
    if isinstance(u.arg, Move) and hazards(u.arg.steps, u.arena.dialect):
        raise Declined
    return u


def _first(stacks: Stacks) -> UOp:
    """For an operator whose other sources are its parameters."""
    if not stacks[0] or any(stacks[1:]):
        raise Declined
    return stacks[0]


def widened(stack: UOp, shape: Shape, rank: int) -> UOp:
    """The stack of values of `shape`, so that it broadcasts as they do against values of `rank`."""
    return stack.reshape((stack.shape[0], *(1,) * (rank - len(shape)), *shape))


def _view(u: UOp, stacks: Stacks, count: Dim) -> UOp:
    view = u.arg_as(Move).view
    subs = Sub(count, view.extent), *view.subs
    return _first(stacks).view(View.of(count * view.extent, view.offset, subs, (count, *view.shape)))


def _elementwise(u: UOp, stacks: Stacks, _: Dim) -> UOp:
    if u.op is Op.CLIP or is_strict(u):
        _first(stacks)
    x = stacks[0]
    is_unary = not any(stacks[1:]) and all(other.rank == 0 for other in u.src[1:])
    if x and is_unary and isinstance(x.arg, Move) and x.arg.view.is_permutation:
        # It stays beside the layer that a runtime fuses it with.
        return x.redo(u.redo(x.src[0], *u.src[1:]).from_nodes_of(u))
    if u.arena.dialect.opset < 8:
        raise Declined
    return u.redo(*(widened(stack, x.shape, u.rank) if stack else x for x, stack in zip(u.src, stacks)))


def _by_sample(u: UOp, stacks: Stacks, count: Dim) -> UOp:
    """The turns join the batch, on the side where that moves no data."""
    x, samples = _first(stacks), u.shape[0]
    if u.op in BY_SAMPLE and not dim.at_most(1, count):
        raise Declined  # some of these kernels refuse an empty batch
    swapped = traced(x)[1].then(View.transpose(x.shape, (1, 0, *range(2, x.rank))))
    axis = int(bool(swapped and swapped.is_reshape))
    x = _safe(moved_axis(x, 0, axis).reshape((count * samples, *x.shape[2:])))
    y = u.redo(x, *u.src[1:]).from_nodes_of(u)
    return _safe(moved_axis(y.reshape((*((samples, count) if axis else (count, samples)), *y.shape[1:])), axis, 0))


def _matmul(u: UOp, stacks: Stacks, count: Dim) -> UOp:
    (a, b), (left, right) = u.src, stacks
    if left and not right and b.rank <= 2:
        return left @ b
    shapes = (a.shape if a.rank > 1 else (1, *a.shape)), (b.shape if b.rank > 1 else (*b.shape, 1))
    rank = max(map(len, shapes))
    a, b = (
        widened(stack, shape, rank) if stack else x.reshape(shape) for x, stack, shape in zip(u.src, stacks, shapes)
    )
    return (a @ b).from_nodes_of(u).reshape((count, *u.shape))


def _gemm(u: UOp, stacks: Stacks, count: Dim) -> UOp:
    (a, b, bias), attrs = u.src, u.attrs
    if not any(stacks[1:]) and not attrs["transA"] and is_broadcast_along(bias, u, [0]):
        with suppress(Declined):
            return _by_sample(u, stacks, count)
    if (attrs["alpha"], attrs["beta"]) != (1, 1) or not any(stacks[:2]):
        raise Declined
    left, right = (
        moved_axis(x, x.rank - 2, x.rank - 1) if attrs[flag] else x
        for x, flag in ((stacks[0] or a, "transA"), (stacks[1] or b, "transB"))
    )
    product = (left @ right).from_nodes_of(u)
    return product if bias.op is Op.ABSENT else product + (widened(stacks[2], bias.shape, 2) if stacks[2] else bias)


def _along_axis(u: UOp, stacks: Stacks, _: Dim) -> UOp:
    return u.arena.make(u.op, (_first(stacks), *u.src[1:]), Attrs(u.attrs, axis=u.attrs["axis"] + 1))


def _reduce(u: UOp, stacks: Stacks, count: Dim) -> UOp:
    reduction = u.arg_as(Reduce)
    if reduction.pooled and dim.at_most(1, count):
        return _by_sample(u, stacks, count)
    return _first(stacks).reduce(reduction.kind, (axis + 1 for axis in reduction.axes))


def _pad(u: UOp, stacks: Stacks, _: Dim) -> UOp:
    pad = u.arg_as(Pad)
    return _first(stacks).pad((0, *pad.before), (0, *pad.after), u.src[1], pad.mode)


def _concat(u: UOp, stacks: Stacks, count: Dim) -> UOp:
    return concat((stack or x.expand((count, *x.shape)) for x, stack in zip(u.src, stacks)), u.attrs["axis"] + 1)


def _gather(u: UOp, stacks: Stacks, count: Dim) -> UOp:
    (data, indices), axis = stacks, u.attrs["axis"]
    if data or not indices:
        return _along_axis(u, stacks, count)
    if indices is u.arena.ramp(count) and dim.at_most(count, u.src[0].shape[axis]):
        shape = u.src[0].shape
        return moved_axis(corner(u.src[0], (*shape[:axis], count, *shape[axis + 1 :])), axis, 0)
    return moved_axis(u.redo(u.src[0], indices).from_nodes_of(u), axis, 0)


BATCHERS: dict[Op, Callable[[UOp, Stacks, Dim], UOp]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(BY_SAMPLE, _by_sample),
    **dict.fromkeys((Op.SOFTMAX, Op.LOG_SOFTMAX, Op.LAYER_NORM, Op.RMS_NORM), _along_axis),
    Op.VIEW: _view,
    Op.MATMUL: _matmul,
    Op.GEMM: _gemm,
    Op.REDUCE: _reduce,
    Op.PAD: _pad,
    Op.CONCAT: _concat,
    Op.GATHER: _gather,
}
