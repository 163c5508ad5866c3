"""Write the steps of a View as NODEs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import (
    DepthToSpace,
    Expand,
    Gather,
    Reshape,
    Resize,
    Slice,
    SpaceToDepth,
    Spelling,
    Step,
    Tile,
    Transpose,
)
from shapeopt.ir.uop import UOp
from shapeopt.passes.lower.sizes import SizeBuilder

Place = tuple[UOp, Spelling]  # a source, and the steps taken from it
Piece = tuple[tuple[Slice, ...], int]  # the slices that one Split stands for, and which of them this is


def find_splits(spellings: Iterable[Place]) -> dict[Place, Piece]:
    """Slices that partition one value along one axis are one Split."""
    siblings: dict[tuple[Place, int], dict[Slice, tuple[int, ...]]] = defaultdict(dict)
    for source, spelling in spellings:
        for index, step in enumerate(spelling):
            if isinstance(step, Slice) and len(step.cuts) == 1 and step.cuts[0].step == 1:
                axis = step.cuts[0].axis
                span = dim.static(step.cuts[0].resolve(step.source[axis]) or ())
                if span and span[1]:  # an empty one would follow itself in the chain below
                    siblings[(source, spelling[:index]), axis][step] = span
    pieces: dict[Place, Piece] = {}
    for ((source, before), axis), spans in siblings.items():
        by_start = {start: step for step, (start, _) in spans.items()}
        chain: list[Slice] = []
        end = 0
        while end in by_start:
            chain.append(by_start[end])
            end += spans[chain[-1]][1]
        if len(chain) > 1 and end == chain[0].source[axis]:
            slices = tuple(chain)
            pieces |= {(source, (*before, step)): (slices, index) for index, step in enumerate(slices)}
    return pieces


def write_split(sizes: SizeBuilder, x: UOp, slices: tuple[Slice, ...]) -> list[UOp]:
    axis = slices[0].cuts[0].axis
    lengths = tuple(dim.typical(step.shape[axis]) for step in slices)
    types = [Type(x.dtype, step.shape) for step in slices]
    return sizes.writer.with_list("Split", x, "split", lengths, types, axis=axis)


def write_step(sizes: SizeBuilder, x: UOp, step: Step) -> UOp:
    writer, arena, type = sizes.writer, x.arena, Type(x.dtype, step.shape)
    match step:
        case Reshape():
            return _reshape(sizes, x, step)
        case Transpose():
            return writer.node("Transpose", (x,), type, perm=step.perm)
        case Expand() if x.op is Op.CONST and x.count == 1 and writer.opset >= 9 and x.dtype.kind in "biuf":
            return writer.node("ConstantOfShape", (sizes.vector(step.shape),), type, value=x.reshape([1]))
        case Expand():
            whole = step.computes_sizes and step.shape in sizes.shapes
            return writer.node("Expand", (x, sizes.vector(step.shape if whole else step.operand)), type)
        case Tile():
            return writer.node("Tile", (x, sizes.vector(step.repeats)), type)
        case Gather():
            return writer.node("Gather", (x, arena.const(step.indices)), type, axis=step.axis)
        case Slice():
            axes, starts, ends, strides = zip(*step.cuts)
            if writer.opset < 10:
                return writer.node("Slice", (x,), type, axes=axes, starts=starts, ends=ends)
            operands = (starts, ends, axes, *[strides] * (set(strides) != {1}))
            return writer.node("Slice", (x, *map(sizes.vector, operands)), type)
        case Resize():
            roi = arena.absent if writer.opset >= 13 else arena.const(np.zeros(0, np.float32))
            sampling = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return writer.node("Resize", (x, roi, arena.const(np.array(step.factors, np.float32))), type, **sampling)
        case DepthToSpace() if step.mode != "DCR":
            return writer.node("DepthToSpace", (x,), type, blocksize=step.block, mode=step.mode)
        case DepthToSpace() | SpaceToDepth():
            return writer.node(step.operator, (x,), type, blocksize=step.block)
    raise AssertionError(step)


def _reshape(sizes: SizeBuilder, x: UOp, step: Reshape) -> UOp:
    writer, type = sizes.writer, Type(x.dtype, step.target)
    if step.operator == "Flatten":
        return writer.node("Flatten", (x,), type, axis=step.flatten_axis)
    if step.operator != "Reshape":
        return writer.unit_axes(x, step)
    is_at_hand = step.inferred is None and step.computes_sizes and step.target in sizes.shapes
    if x.arena.dialect.allowzero and (step.needs_allowzero or (is_at_hand and not step.is_literal(step.target))):
        return writer.node("Reshape", (x, sizes.vector(step.target)), type, allowzero=1)
    operand = step.operand
    if step.inferred is not None:
        operand = tuple(-1 if axis == step.inferred else size for axis, size in enumerate(step.target))
    elif is_at_hand and step.is_literal(step.target):
        operand = step.target
    return writer.node("Reshape", (x, sizes.vector(operand)), type)
