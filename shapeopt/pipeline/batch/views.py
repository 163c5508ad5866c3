"""Respell a graph so that the samples can be followed through it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from shapeopt.ir import dim, steps
from shapeopt.ir.args import Attrs, Move, Pad, Reduce
from shapeopt.ir.dim import Shape
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.batch.independent_axes import operator_links, reshape_of
from shapeopt.pipeline.editing import edited


def with_plain_views(graph: Graph) -> Graph:
    """Each view has one step, and a Gather that keeps every element in its place is a Reshape."""

    def plain(_: UOp, u: UOp) -> UOp:
        if not isinstance(u.arg, Move):
            return u
        x = u.src[0]
        for step in u.arg.steps:
            x = x.step(steps.Reshape(step.source, step.shape) if _gathers_all(step) else step).from_nodes_of(u)
        return x

    return edited(graph, plain)


def _gathers_all(step: steps.Step) -> bool:
    """As PyTorch writes an as_strided that changes nothing."""
    is_choice = isinstance(step, steps.Gather) and step.source[step.axis] != 1
    return is_choice and step.view.is_reshape and dim.product(step.shape) == dim.product(step.source)


def with_room_for_samples(graph: Graph, sampled: Container[UOp]) -> Graph:
    """Put back what optimizing for a batch of 1 may take out: an axis for it, and Reshapes that bring it there."""

    def roomy(old: UOp, u: UOp) -> UOp:
        holds = [source in sampled and source.is_typed for source in old.src]
        if not any(holds) or u.op is Op.PICK:
            return u
        if reshape_of(u):
            return _reshaped(u.src[0], u.shape)
        if u.is_typed and not _has_spare_axis(u, holds) and (wide := _with_first_axis(u, holds)):
            return _reshaped(wide.from_nodes_of(u), u.shape)
        return u.with_sources(tuple(_reshaped(x, x.shape) if is_held else x for x, is_held in zip(u.src, holds)))

    return edited(graph, roomy)


def _reshaped(x: UOp, shape: Shape) -> UOp:
    source = x.src[0] if reshape_of(x) else x
    return source.step(steps.Reshape(source.shape, shape)).from_nodes_of(x)


def _has_spare_axis(u: UOp, holds: list[bool]) -> bool:
    linked = [set(links.values()) for links, is_held in zip(operator_links(u) or (), holds) if is_held]
    return any(size == 1 and all(axis in axes for axes in linked) for axis, size in enumerate(u.shape))


def _with_first_axis(u: UOp, holds: list[bool]) -> UOp | None:
    """The same elements as `u`, computed with one more axis, of size 1."""

    def wide(x: UOp, rank: int = 0) -> UOp:
        return _reshaped(x, (*[1] * max(rank - x.rank + 1, 1), *x.shape))

    x, make = u.src[0], u.arena.make
    if u.op in ELEMENTWISE and not (u.op is Op.CLIP and any(holds[1:])):
        return u.redo(*(wide(each, u.rank) if is_held else each for each, is_held in zip(u.src, holds)))
    if u.op is Op.MATMUL:
        right = u.src[1] if u.src[1].rank > 1 else _reshaped(u.src[1], (*u.src[1].shape, 1))
        rank = max(x.rank, right.rank)
        return u.redo(*(wide(each, rank) if is_held else each for each, is_held in zip((x, right), holds)))
    if u.op is Op.CONCAT:
        return make(u.op, tuple(map(wide, u.src)), Attrs(axis=u.attrs["axis"] + 1))
    if u.op is Op.GATHER and not holds[0]:
        return u.redo(x, wide(u.src[1]))
    if any(holds[1:]):
        return None
    src = (wide(x), *u.src[1:])
    match u.arg:
        case Reduce(kind, axes):
            return src[0].reduce(kind, (axis + 1 for axis in axes))
        case Pad(before, after, mode):
            return make(u.op, src, Pad((0, *before), (0, *after), mode))
        case Attrs() if "axis" in u.arg:
            return make(u.op, src, Attrs(u.arg, axis=u.arg["axis"] + 1))
        case Move(_, (steps.Expand(_, target),)):
            return wide(x, u.rank).step(steps.Expand(wide(x, u.rank).shape, (1, *target)))
        case Move(_, (steps.Tile(_, repeats),)):
            return src[0].step(steps.Tile(src[0].shape, (1, *repeats)))
        case Move(_, (steps.Slice(_, cuts),)):
            return src[0].step(steps.Slice(src[0].shape, tuple(cut._replace(axis=cut.axis + 1) for cut in cuts)))
        case Move(_, (steps.Gather() as step,)):
            return src[0].step(replace(step, source=src[0].shape, axis=step.axis + 1))
    return None
