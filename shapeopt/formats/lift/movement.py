"""Lifters for the operators that only move or make data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from onnx import numpy_helper

from shapeopt.formats.lift.call import Call, axes_of, known, lifts, require, require_broadcastable
from shapeopt.formats.lift.zero_sizes import doubtful_axes
from shapeopt.ir import dim, steps
from shapeopt.ir.args import Attrs, Pad, Ramp, Type
from shapeopt.ir.dim import Dim, Shape, at_most, product
from shapeopt.ir.ops import Op, broadcast_shapes
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp, opaque

AnyStep = TypeVar("AnyStep", bound=steps.Step)
MOST_ELEMENTS = 2**44
# The sampling modes that repeat each element for every whole factor.
REPEATING = {("asymmetric", "floor")} | set(
    itertools.product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil"))
)


def take(x: UOp, step: steps.Step) -> UOp:
    return x.step(_not_empty(step))


@lru_cache(maxsize=4096)
def _not_empty(step: AnyStep) -> AnyStep:
    """Cached, so that the equal steps of a model's layers share one View."""
    require(0 not in step.source and 0 not in step.shape)
    return step


def reshaped(x: UOp, shape: Shape) -> UOp:
    return take(x, steps.Reshape(x.shape, shape))


def sizes_operand(call: Call, index: int) -> Shape:
    sizes = known(call.dims(index))
    require(all(at_most(0, size) for size in sizes))
    return sizes


@lifts("Reshape")
def reshape(call: Call) -> UOp:
    x, target, literal = call.x, list(known(call.dims(1))), call.attrs.get("allowzero")
    require(all(size == -1 or at_most(0, size) for size in target) and target.count(-1) <= 1 and 0 not in x.shape)
    if not literal:
        require(0 not in target[x.rank :])
        target = [x.shape[axis] if size == 0 else size for axis, size in enumerate(target)]
        require(not doubtful_axes(call, target))
    free = target.index(-1) if -1 in target else None
    if free is not None:
        others = product(size for size in target if size != -1)
        require(others != 0)
        # With `allowzero`, onnxruntime has its own idea of a division by 0.
        require(not literal or at_most(1, others) or dim.divide(x.count, others) is not None)
        target[free] = call.implied.quotient(x.count, others)
        if not literal:
            call.implied.at_least(others, 1)
    equal_counts(call, x.shape, tuple(target))
    step = _not_empty(steps.Reshape(x.shape, tuple(target)))
    return take(x, step if step.is_safe(call.arena.dialect) else steps.Reshape(x.shape, step.target, free))


def note_inferred_size(call: Call, result: UOp) -> None:
    """For a Reshape that stays a NODE: what its -1 stands for."""
    target = call.inputs[-1].dims or ()
    if -1 in target and call.x.is_typed and result.is_typed and 0 not in call.x.shape + result.shape:
        sizes = list(result.shape)
        inferred = sizes.pop(target.index(-1))
        call.implied.quotient(call.x.count, product(sizes), inferred)


def equal_counts(call: Call, old: Shape, new: Shape) -> None:
    """Sizes that both sides share cancel, unless they may be 0."""
    a, b = product(old), product(new)
    if a != b and a != 0 and b != 0:
        left, right = dim.cancel(a, b)
        if at_most(1, known(dim.divide(a, left))):
            call.agree(left, right)
        require(not isinstance(left - right, int) or not isinstance(a, int))


@lifts("Flatten")
def flatten(call: Call) -> UOp:
    shape, axis = call.x.shape, call.attrs.get("axis", 1)
    require(abs(axis) <= len(shape))
    return reshaped(call.x, (product(shape[:axis]), product(shape[axis:])))


@lifts("Squeeze")
def squeeze(call: Call) -> UOp:
    shape, axes = call.x.shape, call.ints(1, "axes")
    if axes is None:
        require(all(isinstance(size, int) or at_most(2, size) for size in shape))
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    else:
        require(axes)
    axes = axes_of(axes, len(shape))
    for axis in axes:
        call.agree(shape[axis], 1)
    source = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return take(call.x, steps.Reshape(source, tuple(size for axis, size in enumerate(shape) if axis not in axes)))


@lifts("Unsqueeze")
def unsqueeze(call: Call) -> UOp:
    added = known(call.ints(1, "axes"))
    rank, sizes = call.x.rank + len(added), iter(call.x.shape)
    axes = axes_of(added, rank)
    return reshaped(call.x, tuple(1 if axis in axes else next(sizes) for axis in range(rank)))


@lifts("Transpose")
def transpose(call: Call) -> UOp:
    x = call.x
    perm = call.attrs.get("perm", tuple(reversed(range(x.rank))))
    require(sorted(perm) == list(range(x.rank)))
    return take(x, steps.Transpose(x.shape, perm))


@lifts("Expand")
def expand(call: Call) -> UOp:
    x, target = call.x, sizes_operand(call, 1)
    require_broadcastable(x.shape, target)
    shape = broadcast_shapes(x.shape, target)
    if 0 in shape and call.opset >= 9 and x.dtype.kind in "biuf":
        # onnxruntime's optimizer drops an Expand from 1 to a constant 0, which this one may now have become.
        return opaque("ConstantOfShape", [call.arena.sizes(shape)], Type(x.dtype, shape), value=x.constant([0]))
    if all(old in (1, new) for old, new in zip(reversed(x.shape), reversed(shape))):
        return take(x, steps.Expand(x.shape, shape))
    return x.apply(Op.EXPAND, shape=target)


def fill_value(call: Call) -> Array:
    return numpy_helper.to_array(call.attrs["value"]) if "value" in call.attrs else np.zeros((), np.float32)


@lifts("ConstantOfShape")
def constant_of_shape(call: Call) -> UOp:
    value = fill_value(call)
    require(value.size == 1)
    return take(call.arena.const(value.reshape(())), steps.Expand((), sizes_operand(call, 0)))


@lifts("Tile")
def tile(call: Call) -> UOp:
    repeats = sizes_operand(call, 1)
    require(len(repeats) == call.x.rank)
    return take(call.x, steps.Tile(call.x.shape, repeats))


@lifts("Slice")
def slice_(call: Call) -> UOp:
    x, starts, ends = call.x, known(call.dims(1, "starts")), known(call.dims(2, "ends"))
    axes = axes_of(call.ints(3, "axes") or range(len(starts)), x.rank)
    strides = call.ints(4) or (1,) * len(starts)
    require(0 < len(starts) == len(ends) == len(axes) == len(strides))
    # Some exporters write "to the end" as a number such as 1e9, which no axis of a real tensor reaches.
    others = [math.prod(max(dim.low(n), 0) for a, n in enumerate(x.shape) if a != axis) for axis in axes]
    ends = tuple(
        steps.END if step > 0 and dim.low(end) * rest >= MOST_ELEMENTS else end
        for end, step, rest in zip(ends, strides, others)
    )
    cuts = tuple(sorted(map(steps.Cut, axes, starts, ends, strides), key=lambda cut: cut.axis))
    require(all(cut.resolve(x.shape[cut.axis]) for cut in cuts))
    return take(x, steps.Slice(x.shape, cuts))


def pieces(x: UOp, axis: int, lengths: tuple[int, ...]) -> list[UOp]:
    require(min(lengths, default=0) > 0 and sum(lengths) == x.shape[axis])
    ends = itertools.accumulate(lengths)
    return [take(x, steps.Slice(x.shape, (steps.Cut(axis, end - n, end),))) for n, end in zip(lengths, ends)]


def chunks(size: Dim, chunk: int) -> tuple[int, ...]:
    """Equal pieces, of which the last may be short."""
    (size,) = known(dim.static([size]))
    require(chunk > 0)
    return tuple(min(chunk, size - start) for start in range(0, size, chunk))


@lifts("Split")
def split(call: Call) -> list[UOp]:
    axis, count = call.axis(0), len(call.node.output)
    size = call.x.shape[axis]
    if not (lengths := call.ints(1, "split")):
        (length,) = known(dim.static([size]))
        lengths = chunks(length, -(-length // count))
    require(len(lengths) == count)
    call.agree(size, sum(lengths))
    return pieces(call.x, axis, lengths)


@lifts("DepthToSpace")
def depth_to_space(call: Call) -> UOp:
    x, block = call.x, call.attrs.get("blocksize", 0)
    require(x.rank == 4 and block > 0 and dim.divide(x.shape[1], block * block))
    return take(x, steps.DepthToSpace(x.shape, block, call.attrs.get("mode", "DCR")))


@lifts("SpaceToDepth")
def space_to_depth(call: Call) -> UOp:
    x, block = call.x, call.attrs.get("blocksize", 0)
    require(x.rank == 4 and block > 0 and len(call.attrs) == 1 and all(dim.divide(n, block) for n in x.shape[2:]))
    return take(x, steps.SpaceToDepth(x.shape, block))


def resize_scales(call: Call) -> list[float] | None:
    """The constant scales of a Resize that has no sizes."""
    scales = call.input(2 if call.node.op_type == "Resize" and call.opset >= 11 else 1)
    return scales.values.tolist() if scales and scales.op is Op.CONST and scales.shape == (call.x.rank,) else None


@lifts("Resize")
def resize(call: Call) -> UOp:
    x, attrs = call.x, call.attrs
    sampling = (
        attrs.get("coordinate_transformation_mode", "half_pixel"),
        attrs.get("nearest_mode", "round_prefer_floor"),
    )
    require(call.opset >= 11 and attrs.get("mode", "nearest") == "nearest" and sampling in REPEATING)
    require("axes" not in attrs and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    scales: Sequence[float | Dim] = resize_scales(call) or [
        known(dim.divide(*pair)) for pair in zip(known(call.dims(3)), x.shape)
    ]
    # The runtime samples in float32, which is exact for powers of two.
    factors = tuple(known(next((n for n in (1, 2, 4, 8, 16, 32) if n == scale), None)) for scale in scales)
    require(len(factors) == x.rank)
    return take(x, steps.Resize(x.shape, factors))


@lifts("Concat")
def concat(call: Call) -> UOp:
    return joined(call, call.inputs, call.axis())


def joined(call: Call, parts: tuple[UOp, ...], axis: int) -> UOp:
    first = parts[0]
    require(all(x.rank == first.rank and x.type.dtype == first.dtype for x in parts))
    sides = [x.shape[:axis] + x.shape[axis + 1 :] for x in parts]
    # onnxruntime lets an empty part have any sizes, so nothing follows from them.
    require(not any(0 in side for side in sides) and (len(set(sides)) == 1 or not any(0 in x.shape for x in parts)))
    for side in sides[1:]:
        for size, other in zip(side, sides[0]):
            call.agree(size, other)
    return call.arena.make(Op.CONCAT, parts, Attrs(axis=axis))


@lifts("Gather")
def gather(call: Call) -> UOp:
    axis, indices = call.axis(0), known(call.input(1))
    if positions := dim.static(indices.dims or ()):
        needed = max(max(positions) + 1, -min(positions))
        require(not at_most(call.x.shape[axis], needed - 1))
        call.implied.at_least(call.x.shape[axis], needed)
    return call.x.gather(indices, axis=axis)


@lifts("Pad")
def pad(call: Call) -> UOp:
    x, pads = call.x, known(call.dims(1, "pads"))
    axes = axes_of(call.ints(3) or range(x.rank), x.rank)
    require(len(pads) == 2 * len(axes) and all(at_most(0, size) for size in pads))
    sides = (dict(zip(axes, side)) for side in (pads, pads[len(axes) :]))
    before, after = (tuple(side.get(axis, 0) for axis in range(x.rank)) for side in sides)
    mode = call.attrs.get("mode", "constant")
    require(not math.isnan(call.attrs.get("value", 0)))
    value = call.input(2) if mode == "constant" else None
    return call.arena.make(Op.PAD, (x, value or x.constant(call.attrs.get("value", 0))), Pad(before, after, mode))


@lifts("Range")
def range_(call: Call) -> UOp:
    start, limit, (step, *_) = known(call.dims(0)), known(call.dims(1)), known(call.ints(2))
    require(len(start) == len(limit) == 1 and step != 0)
    length = dim.ceildiv(dim.maximum((limit[0] - start[0]) * (1 if step > 0 else -1), 0), abs(step))
    return call.arena.make(Op.RAMP, (), Ramp(start[0], step, length, call.x.dtype))
