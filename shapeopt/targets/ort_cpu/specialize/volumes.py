"""3-D convolutions in NCHWc, which only takes images: the planes of a volume become the batch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Window
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp, concat
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import total
from shapeopt.rewrite.cost import elements, products
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.nchwc import FUSED_ACTIVATIONS, has_whole_blocks
from shapeopt.targets.ort_cpu.target import OrtCpu
from shapeopt.targets.ort_cpu.weight_room import has_room

LEAST_ODD_DEPTH = 9  # the last pair of an odd depth is half waste
LEAST_PLANE = 16  # pixels


def _in_plane(window: Window) -> Window:
    sides = window.kernel, window.strides, window.dilations, window.before, window.after
    kernel, strides, dilations, before, after = (side[1:] for side in sides)
    return Window(kernel, strides, dilations, before, after)


def _numbered(like: UOp, shape: Shape) -> UOp:
    return like.arena.ramp(dim.product(shape)).reshape(shape)


def _picked(x: UOp, places: UOp) -> UOp:
    """Planes of `x`, by their number. Unlike a Transpose, a Gather uses every thread."""
    return x.reshape((dim.product(x.shape[:-2]), *x.shape[-2:])).gather(places, axis=0)


def _pair_terms(linear: Linear, pairs: Dim) -> Iterator[UOp]:
    """Images whose sum has two planes of the result as its channels. Those read four planes, the middle two in common.

    A Conv for each of the three taps would copy half as much again, and be 15% slower than the original without NCHWc.
    """
    u, x, window = linear.result, linear.x, linear.result.arg_as(Conv).window
    after = window.after[0] + 2 * pairs - u.shape[2]
    padded = x.pad((0, 0, window.before[0], 0, 0), (0, 0, after, 0, 0))
    middle = u.arena.ramp(2 * pairs, 1).reshape((pairs, 2))
    outer = middle + u.arena.sizes((-1, 1))

    def convolved(depths: UOp, filters: UOp, bias: UOp, group: int) -> UOp:
        places = _numbered(u, padded.shape[:3]).gather(depths, axis=2).transpose((0, 2, 3, 1))
        image = _picked(padded, places.reshape((x.shape[0] * pairs, 2 * x.shape[1])))
        return u.arena.make(Op.CONV, (image, filters, bias), Conv(_in_plane(window), group)).from_nodes_of(u)

    # Left as Concats, the new filters take no more room in the file than the old.
    shape = linear.weight.shape[:2] + linear.weight.shape[3:]
    front, centre, back = (linear.weight.narrow(2, tap, tap + 1).reshape(shape) for tap in range(3))
    shared = concat([concat([centre, back], 1), concat([front, centre], 1)], 0)
    yield convolved(middle, shared, u.constant(np.tile(linear.bias.values, 2)) if linear.bias else u.arena.absent, 1)
    yield convolved(outer, concat([front, back], 0), u.arena.absent, 2)


def _in_pairs(linear: Linear, users: Users) -> Proposal:
    u, x = linear.result, linear.x
    (batch, outputs, depth), parts = u.shape[:3], [linear]
    if x.op is Op.CONCAT and x.attrs["axis"] == 1 and users.only(x) and all(map(has_whole_blocks, x.src)):
        parts = linear.terms()
    pairs = dim.ceildiv(depth, 2)
    # onnxruntime reorders all the inputs of a chain of fused Adds before it starts, so each part is summed by itself.
    image = total(total(_pair_terms(part, pairs)) for part in parts)
    if (after := users.only(u)) and after.op in FUSED_ACTIVATIONS and after.src[0] is u:
        u, image = after, after.redo(image, *after.src[1:]).from_nodes_of(after)
    places = _numbered(u, (batch, 2 * pairs, outputs)).transpose((0, 2, 1))
    return {u: _picked(image, places.gather(u.arena.ramp(depth), axis=2))}


@specialize.regional_rule(Op.CONV, types=[FLOAT32], since=11, exact=False, target=OrtCpu)
def convolve_planes_in_pairs(u: UOp, users: Users) -> Iterator[Alternative]:
    """A 3-D Conv that is three planes deep runs in the blocked layout, as 2-D Convs that make two planes at a time."""
    conv, window = u.arg_as(Conv), u.arg_as(Conv).window
    if u.rank != 5 or conv.group != 1 or window.auto_pad:
        return
    if (window.kernel[0], window.strides[0], window.dilations[0]) != (3, 1, 1) or not (linear := Linear.of(u)):
        return
    if not all(has_whole_blocks(x) and all(dim.at_most(1, size) for size in x.shape[2:]) for x in (u, linear.x)):
        return
    pays = products(u) >= CPU.products_per_plane_copy * (elements(u) + elements(linear.x)) and not linear.x.is_constant
    depth, plane = dim.typical(u.shape[2]), dim.typical(dim.product(u.shape[3:]))
    is_wasteful = (depth % 2 and depth < LEAST_ODD_DEPTH) or plane < LEAST_PLANE
    is_safe = not is_wasteful and dim.number(u.shape[1]) <= CPU.most_volume_filters and has_room(u, users)
    yield Alternative(partial(_in_pairs, linear, users), "pairs", is_safe, pays)
