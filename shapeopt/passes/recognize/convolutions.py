"""Windows that feed a product are a convolution."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Window
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import Sub, View, regroup, strides_of
from shapeopt.passes.patterns.match import traced
from shapeopt.passes.recognize.windows import Walk, Windows, regrouped, window_over
from shapeopt.rewrite.stages import recognize


def _is_convolution(windows: Windows, channel: int) -> bool:
    batch, *rest = windows.axes
    spatial = [axis for index, axis in enumerate(rest, 1) if index != channel]
    return 1 <= len(spatial) <= 3 and batch.is_untouched and windows.axes[channel].is_consumed


def _filters(weight: UOp, windows: Windows, before: dim.Shape, after: dim.Shape) -> UOp:
    """`weight`, which has one axis in the order of the taps, with that axis as one for each of the source's."""
    kernels = tuple(axis.kernel for axis in windows.axes[1:])
    order = windows.tap_view().inverse(kernels)
    inner = dim.product(after)
    subs = (Sub(dim.product(before), order.extent * inner), *(Sub(n, s * inner) for n, s in order.subs), Sub(inner, 1))
    return weight.view(View.of(weight.count, 0, subs, (*before, *kernels, *after)))


@recognize.rule(Op.MATMUL, types=[FLOAT32], exact=False, must_pay=True)
def recognize_convolution(u: UOp) -> UOp | None:
    """A constant matrix times windows that take in every channel (im2col, or patches). Misses grouped ones."""
    side = next((side for side in (0, 1) if u.src[1 - side].op is Op.CONST and u.src[side].op is Op.VIEW), None)
    if side is None or (matrix := u.src[1 - side]).rank != 2 or u.src[side].rank < 2:
        return None
    x, view = traced(u.src[side])
    contracted = len(view.shape) - 1 - side
    walk = Walk.of(view, [contracted]) if x.rank > 2 else None
    windows = walk and walk.windows(x.shape)
    if not windows or not any(axis.slides for axis in windows.axes):
        return None
    if (channel := next((axis for axis in (1, x.rank - 1) if _is_convolution(windows, axis)), None)) is None:
        return None
    if any(axis.may_be_empty for axis in windows.axes[1:]):
        raise Declined("an axis that would become spatial may be empty")
    perm = (0, channel, *(axis for axis in range(1, x.rank) if axis != channel))
    windows, matrix = windows.transposed(perm), matrix if side else matrix.transpose((1, 0))
    image, window = window_over(regrouped(x, [[axis] for axis in perm]), windows.axes[2:])
    filters = _filters(matrix, windows, matrix.shape[:1], ())
    conv = u.arena.make(Op.CONV, (image, filters, u.arena.absent), Conv(window))
    return _as_product(conv, windows, u.shape, contracted)


def _as_product(conv: UOp, windows: Windows, shape: dim.Shape, filter_axis: int) -> UOp | None:
    """The result of `conv` in the `shape` and the order that the product has."""
    strides = strides_of(conv.shape)
    positions = windows.positions_in(strides)
    if (others := regroup(positions, (*shape[:filter_axis], *shape[filter_axis + 1 :]))) is None:
        return None
    axes = (*others[:filter_axis], (Sub(conv.shape[1], strides[1]),), *others[filter_axis:])
    return conv.view(View.of_axes(conv.count, axes))


@recognize.rule(Op.CONV, exact=False, must_pay=True)
def absorb_view_into_filters(u: UOp) -> UOp | None:
    """A channel shuffle or a space-to-depth before a Conv is undone in its filters."""
    conv, (moved, filters, bias) = u.arg_as(Conv), u.src
    if moved.op is not Op.VIEW or filters.op is not Op.CONST or conv.group != 1 or conv.window.auto_pad:
        return None
    x, view = traced(moved)
    if not view.is_permutation or view.is_reshape or set(conv.window.dilations) != {1}:
        return None
    walk = Walk.of(view, [1]) if x.rank == u.rank else None
    windows = walk and walk.windows(x.shape)
    if not windows or not _is_convolution(windows, 1) or not windows.result_view(()).is_reshape:
        return None
    if tuple(axis.positions for axis in windows.axes) != (moved.shape[0], 1, *moved.shape[2:]):
        return None
    if any(axis.dilation != 1 for axis in windows.axes[2:]):
        return None
    blocks, old, rank = tuple(axis.kernel for axis in windows.axes[2:]), conv.window, u.rank - 2
    grown = (
        tuple(n * block for n, block in zip(part, blocks)) for part in (old.kernel, old.strides, old.before, old.after)
    )
    kernel, strides, before, after = grown
    split = _filters(filters, windows, filters.shape[:1], old.kernel)  # [filters, channels, *blocks, *kernel]
    interleaved = split.transpose((0, 1, *(axis + shift for axis in range(2, 2 + rank) for shift in (rank, 0))))
    sources = (x, interleaved.reshape((*split.shape[:2], *kernel)), bias)
    return u.arena.make(Op.CONV, sources, Conv(Window(kernel, strides, old.dilations, before, after)))
