"""Channels that are split, joined or grouped in ways that would take an image out of NCHWc, or that are dead."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Move
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import ELEMENTWISE, FLOAT32, Op
from shapeopt.ir.steps import Cut, Resize, Slice
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp, concat
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import FURTHEST, folded, total
from shapeopt.passes.patterns.resizes import upsampling_factors
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import blocked_time, pass_time
from shapeopt.targets.ort_cpu.nchwc import can_block, has_whole_blocks
from shapeopt.targets.ort_cpu.target import OrtCpu


def _channel_range(u: UOp) -> tuple[int, int] | None:
    """Where `u` is a slice of its source's channels."""
    source = u.src[0].shape
    if not isinstance(u.arg, Move) or u.rank != 4 or not (placed := u.arg.view.index_map(source)):
        return None
    if not (found := dim.static((placed.offsets[1], placed.offsets[1] + u.shape[1]))):
        return None
    start, end = found
    return (start, end) if u.arg.view == Slice(source, (Cut(1, start, end),)).view else None


def _images(u: UOp) -> list[UOp]:
    """The sources from whose channels `u` makes its own, one by one."""
    if u.op in ELEMENTWISE:
        return [x for x in u.src if x.op is not Op.ABSENT and not (x.is_constant and x.count == 1)]
    return [u.src[0]] if upsampling_factors(u) else []


def _pointwise(u: UOp) -> Linear | None:
    linear = Linear.of(u) if u.op is Op.CONV and u.arg_as(Conv).group == 1 else None
    return linear if linear and linear.is_pointwise else None


def _makers(whole: UOp, users: Users) -> list[UOp] | None:
    """The pointwise Convs behind `whole` and all that lies between, in order, if nothing else reads them."""
    inside = {whole}
    for u in (pending := [whole]):
        if len(pending) > FURTHEST or u.rank != 4 or u.shape[1] != whole.shape[1] or not (_images(u) or _pointwise(u)):
            return None
        pending += (fresh := set(_images(u)) - inside)
        inside |= fresh
    is_closed = not users.exits(inside - {whole}, inside)
    return toposort([whole], sources=_images) if is_closed else None


def _remade(makers: list[UOp], instead: Callable[[Linear], UOp]) -> UOp:
    """The last of `makers`, with something else for each Conv."""
    new: dict[UOp, UOp] = {}
    for u in makers:
        if linear := _pointwise(u):
            new[u] = instead(linear)
        elif factors := upsampling_factors(u):
            new[u] = new[u.src[0]].step(Resize(new[u.src[0]].shape, factors)).from_nodes_of(u)
        else:
            new[u] = u.redo(*(new.get(x, x) for x in u.src)).from_nodes_of(u)
    return new[makers[-1]]


def _part(makers: list[UOp], start: int, end: int) -> UOp:
    return _remade(makers, lambda linear: linear.of_outputs(lambda x, axis: x.narrow(axis, start, end)).build())


def _time(values: list[UOp]) -> float:
    return sum(blocked_time(u) for u in values if u.op is Op.CONV)


@specialize.regional_rule(Op.VIEW, target=OrtCpu)
def split_filters_not_images(u: UOp, users: Users) -> Iterator[Alternative]:
    """A Split would leave the blocked layout. The pointwise Conv and activation before it make each part instead."""
    whole = u.src[0]
    if not can_block(whole) or users.escapes(whole) or not _channel_range(u) or not (makers := _makers(whole, users)):
        return
    ranges = {reader: found for reader in users[whole] if (found := _channel_range(reader))}
    joins = [reader for reader in users[whole] if reader not in ranges]
    if any(whole not in join.parts(1) for join in joins) or not all(map(has_whole_blocks, ranges)):
        return
    pieces = list(pairwise(sorted({0, dim.number(whole.shape[1]), *chain(*ranges.values())})))
    if len(pieces) < 2 or not set(ranges.values()) <= set(pieces):
        return
    parts = {piece: _part(makers, *piece) for piece in pieces}
    # Narrow Convs are slower. What they spare is a reorder, the Split, and the way back.
    narrow = toposort(parts.values(), sources=_images)
    pays = _time(narrow) < _time(makers) + 3 * pass_time(whole)
    rejoined = {whole: concat(parts.values(), 1)} if joins else {}
    yield Alternative({reader: parts[piece] for reader, piece in ranges.items()} | rejoined, pays=pays)


@specialize.regional_rule(Op.CONV, exact=False, target=OrtCpu)
def drop_dead_channels(u: UOp, users: Users) -> Iterator[Proposal]:
    """A channel whose filter is all zeros is a constant, which goes into the bias of the Conv that reads it.

    Pruning leaves such channels. So does weight decay, with subnormal numbers around them that are very slow.
    """
    whole, reader = u.src[0], Linear.of(u)
    if not reader or u.arg_as(Conv).group > 1 or not reader.sees_whole_windows or not can_block(whole):
        return
    if not users.only(whole) or not (makers := _makers(whole, users)):
        return
    if any(x.op is Op.VIEW or x.dtype != FLOAT32 for x in makers):
        return
    filters = [linear.weight for x in makers if (linear := _pointwise(x))]
    is_live = np.any([weight.values.any(axis=(1, 2, 3)) for weight in filters], axis=0)
    live = np.flatnonzero(is_live)
    # Copies of live channels, which the reader ignores, fill the last block.
    kept = np.resize(live, -(-live.size // CPU.block) * CPU.block)
    if not 0 < kept.size < is_live.size:
        return
    levels = folded(_remade(makers, _bias_as_image))
    if levels.op is not Op.CONST or not np.isfinite(levels.values).all() or not all(map(is_finite, (*makers, u))):
        raise Declined("a weight of 0 would make NaN of an infinity")
    thinned = _remade(makers, lambda linear: linear.of_outputs(partial(_taken, indices=kept)).build())
    reader = reader.shift_inputs(u.constant(np.where(is_live, 0, levels.values.reshape(-1))))
    reader = replace(reader, x=thinned, weight=_taken(reader.weight, 1, kept))
    yield {u: reader.scale_inputs(u.constant(np.arange(kept.size) < live.size)).build()}


def _bias_as_image(linear: Linear) -> UOp:
    channels = dim.number(linear.weight.shape[0])
    return (linear.bias or linear.weight.constant(np.zeros(channels))).reshape((1, channels, 1, 1))


def _taken(constant: UOp, axis: int, indices: Array) -> UOp:
    shape = (*constant.shape[:axis], indices.size, *constant.shape[axis + 1 :])
    key = "taken", axis, indices.tobytes()
    return constant.arena.derive(lambda values: values.take(indices, axis), (constant,), shape, key)


@specialize.regional_rule(Op.CONV, exact=False, target=OrtCpu)
def convolve_parts_apart(u: UOp, users: Users) -> Iterator[Alternative]:
    """A Conv of a Concat is a sum of Convs of its parts, each of which takes on an Add.

    Only `--tune` picks it: it is level on small images, and slower without the blocked layout.
    """
    joined, linear = u.src[0], Linear.of(u)
    if joined.op is not Op.CONCAT or joined.attrs["axis"] != 1 or not users.only(joined) or not linear:
        return
    others = {(part.shape[0], *part.shape[2:]) for part in joined.src}
    if len(others) == 1 and all(map(can_block, joined.src)) and u.arg_as(Conv).group == 1:
        yield Alternative(lambda: {u: total(map(Linear.build, linear.terms()))}, "apart", keeps_promise=False)


@specialize.regional_rule(Op.CONV, exact=False, target=OrtCpu)
def widen_groups_to_blocks(u: UOp, _: Users) -> Iterator[Alternative]:
    """Groups of 2, 4 or 8 channels are joined into groups of a whole block, with zeros between them.

    Only `--tune` picks it: the filters grow, and without the blocked layout so does the work.
    """
    conv, linear, block = u.arg_as(Conv), Linear.of(u), CPU.block
    if not linear or not can_block(u) or not has_whole_blocks(u) or u.shape[1] != linear.x.shape[1]:
        return
    channels, width, *kernel = map(dim.number, linear.weight.shape)
    if not 1 < width < block or block % width or not is_finite(u):
        return

    def propose() -> Proposal:
        # Left as an expression, the new filters take no more room in the file than the old.
        is_own = u.constant(np.repeat(np.eye(block // width), width, axis=0)[..., None])
        rows = linear.weight.reshape((channels // block, block, 1, linear.weight.count // channels))
        filters = (rows * is_own).reshape((channels, block, *kernel))
        return {u: u.arena.make(Op.CONV, (u.src[0], filters, u.src[2]), replace(conv, group=channels // block))}

    yield Alternative(propose, "blocks", keeps_promise=False)
