"""A layer never multiplies what is only repeated."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.relayout import Relayout
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import Axes, Sub, View, strides_of
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import WIDE_FLOATS, folded, keeps_rows, total, traced
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import algebra

# The fewest multiplications that must be spared: for each result, to repay an Add that is not fused, and in all.
LEAST_TERMS, LEAST_CONV_TERMS, LEAST_SPARED = 16, 64, 1 << 16


class Repeated(NamedTuple):
    once: UOp
    axes: dict[int, tuple[Sub, ...]]  # those along which it repeats in part, and so needs more than a broadcast

    def spread(self, y: UOp) -> UOp:
        """A layer's result for `once`, as it broadcasts to that for all the repeats."""
        picks: dict[int, tuple[dim.Dim, Axes]] = {}
        for axis, subs in self.axes.items():
            strides = strides_of(tuple(sub.length if sub.stride else 1 for sub in subs))
            picks[axis] = 0, (tuple(Sub(sub.length, by if sub.stride else 0) for sub, by in zip(subs, strides)),)
        return y.view(View.windows(y.shape, picks))


@algebra.regional_rule(Op.MATMUL, Op.GEMM, Op.CONV, types=WIDE_FLOATS, exact=False)
def multiply_repeats_once(u: UOp, users: Users) -> Iterator[Proposal]:
    """The part of a layer's input that is the same at every position, as a global feature is, is multiplied once."""
    if not (linear := _dense_layer(u, users)) or not (parts := _parts(linear := _before_flattening(linear))):
        return
    free = _free_axes(linear)
    repeated = {index: found for index, part in enumerate(parts) if (found := _repeated(part, free, linear))}
    per_channel = elements(linear.weight) // dim.number(linear.x.shape[linear.axis])
    channels = {index: dim.number(parts[index].shape[linear.axis]) for index in repeated}
    terms = sum(channels.values()) * per_channel // dim.number(linear.product.shape[linear.axis])
    spared = sum(dim.generic(parts[index].count - each.once.count) for index, each in repeated.items()) * per_channel
    if terms < (LEAST_CONV_TERMS if linear.conv else LEAST_TERMS) or spared < LEAST_SPARED:
        return
    others = [index for index in range(len(parts)) if index not in repeated]
    whole = replace(linear.of_parts(parts, others), bias=None).build() if others else None
    bias, minus = linear.bias, folded(u.constant(-1).expand((linear.product.shape[linear.axis],)))
    for index, each in repeated.items():
        term = replace(linear.of_parts(parts, [index]) if len(parts) > 1 else linear, x=each.once, bias=bias)
        if whole and linear.conv:  # an Add would be taken for the Conv's residual, which may not broadcast
            whole -= each.spread(term.scale_outputs(minus).build())
        else:
            whole = total([*filter(None, [whole]), each.spread(term.build())])
        bias = None
    assert whole
    whole = whole.expand(linear.product.shape)
    yield {linear.result: whole if linear.product is u else whole.reshape(u.shape)}


@algebra.regional_rule(Op.MATMUL, Op.GEMM, Op.CONV, types=WIDE_FLOATS, exact=False, must_pay=True)
def add_weights_of_copies(u: UOp, users: Users) -> Iterator[Proposal]:
    """Channels that are copies, as of a grey image for a colour network, are read once, with the sum of the weights."""
    if not (linear := _dense_layer(u, users)):
        return
    x, axis = linear.x, linear.axis
    subs: tuple[Sub, ...]
    if x.op is Op.CONCAT and x.attrs["axis"] == axis and len(set(x.src)) == 1:
        once, subs = x.src[0], (Sub(len(x.src), 0), Sub(x.src[0].shape[axis], 1))
    elif found := _without_repeats(x, [axis]):
        once, subs = found[0], found[1][axis]
    else:
        return
    inputs, shape = 1 - linear.output_axis, linear.weight.shape
    split = dim.static((*shape[:inputs], *(sub.length for sub in subs), *shape[inputs + 1 :]))
    copies = tuple(inputs + index for index, sub in enumerate(subs) if sub.stride == 0)

    def compute(weight: Array) -> Array:
        return np.asarray(weight.reshape(split).sum(copies, np.float64))

    if split and copies:
        narrow = (*shape[:inputs], once.shape[axis], *shape[inputs + 1 :])
        weight = u.arena.derive(compute, (linear.weight,), narrow, ("copies", split, copies))
        yield {linear.result: replace(linear, x=once, weight=weight).build()}


def _dense_layer(u: UOp, users: Users) -> Linear | None:
    if u.src[0].op not in (Op.VIEW, Op.CONCAT, Op.EXPAND) or u.is_constant or not (linear := Linear.of(u, users)):
        return None
    return linear if linear.groups == 1 and isinstance(linear.x.shape[linear.axis], int) else None


def _before_flattening(linear: Linear) -> Linear:
    """A product of a Concat whose rows were reshaped, on the Concat itself, where repeats have their own axes."""
    x = linear.x
    if linear.conv or not isinstance(x.arg, Move) or not x.arg.view.is_reshape or x.src[0].op is not Op.CONCAT:
        return linear
    joined, matrix = x.src[0], linear.matrix(1)
    product = (joined @ matrix).from_nodes_of(linear.product) if keeps_rows(x) else None
    return replace(linear, product=product, x=joined, weight=matrix) if product else linear


def _parts(linear: Linear) -> list[UOp]:
    """The values whose channels make up the input, each laid out as the input is."""
    x = linear.x
    joined = x.src[0] if isinstance(x.arg, Move) else x
    if joined.op is not Op.CONCAT:
        return [x]
    if not any(part.op is Op.EXPAND or traced(part)[1].broadcasts for part in joined.src):
        return []
    axis, parts = joined.attrs["axis"], list(joined.src)
    if isinstance(x.arg, Move):
        if not (relayout := Relayout.of(x.arg.view, joined.shape)):
            return []
        axis = relayout.new_axis(axis, joined.rank)
        views = [relayout.rebase(part.shape) for part in parts]
        parts = [part.view(view, compose=True) for part, view in zip(parts, views) if view]
    is_whole = axis == linear.axis and dim.total(part.shape[axis] for part in parts) == x.shape[axis]
    return parts if is_whole else []


def _free_axes(linear: Linear) -> list[int]:
    """The axes along which the layer treats each index alone."""
    if not linear.conv:
        return list(range(linear.axis))
    window = linear.conv.window
    geometry = enumerate(zip(window.kernel, window.before, window.after), 2)
    return [0, *(axis for axis, each in geometry if each == (1, 0, 0))]


def _repeated(x: UOp, free: Collection[int], linear: Linear) -> Repeated | None:
    if x.op is Op.EXPAND:
        once = x.src[0].reshape((1,) * (x.rank - x.src[0].rank) + x.src[0].shape)
        is_free = all(axis in free or size == x.shape[axis] for axis, size in enumerate(once.shape))
        return Repeated(once, {}) if is_free and not (linear.conv and set(linear.conv.window.strides) != {1}) else None
    if not (found := _without_repeats(x, free)):
        return None
    once, axes = found
    partly = {axis: axes[axis] for axis in free if once.shape[axis] not in (1, x.shape[axis])}
    # An upsampled image has rules of its own.
    return None if linear.conv and set(partly) - {0} else Repeated(once, partly)


def _without_repeats(x: UOp, along: Collection[int]) -> tuple[UOp, Axes] | None:
    """`x` with its repeats along some axes left out, if it has any, and the sub-axes of `x`."""
    source, view = traced(x)
    if not view.broadcasts or view.axes is None:
        return None
    axes = tuple(tuple(sub for sub in subs if sub.stride or axis not in along) for axis, subs in enumerate(view.axes))
    return (source.view(View.of_axes(view.extent, axes, view.offset)), view.axes) if axes != view.axes else None
