"""Write the steps of a View as NODEs."""

from __future__ import annotations

import numpy as np

from shapeopt.emit.sizes import SizeBuilder
from shapeopt.ir.args import Type
from shapeopt.ir.operators import is_fill, opaque_type
from shapeopt.ir.steps import (
    DepthToSpace,
    Expand,
    Gather,
    Reshape,
    Resize,
    Slice,
    SpaceToDepth,
    Step,
    Tile,
    Transpose,
)
from shapeopt.ir.uop import AsRead, UOp


def write_step(sizes: SizeBuilder, x: UOp, step: Step, read: AsRead | None = None) -> UOp:
    """`read` is the node that the step was, if only its size operands have to be built anew."""
    writer, arena, type = sizes.writer, x.arena, Type(x.dtype, step.shape)
    match step:
        case Reshape():
            return _reshape(sizes, x, step, read)
        case Transpose():
            return writer.node("Transpose", (x,), type, perm=step.perm)
        case Expand() if is_fill(x, step):
            return writer.node("ConstantOfShape", (sizes.vector(step.shape),), type, value=x.reshape([1]))
        case Expand():
            operand = step.shape if _is_at_hand(sizes, step) else step.operand
            return writer.node("Expand", (x, sizes.vector(operand)), type)
        case Tile():
            return writer.node("Tile", (x, sizes.vector(step.repeats)), type)
        case Gather():
            return writer.gather(x, arena.const(step.indices), step.axis, type)
        case Slice():
            axes, starts, ends, strides = zip(*step.cuts)
            if writer.opset < 10:
                return writer.node("Slice", (x,), type, axes=axes, starts=starts, ends=ends)
            operands = (starts, ends, axes, *[strides] * (set(strides) != {1}))
            return writer.node("Slice", (x, *map(sizes.vector, operands)), type)
        case Resize():
            roi = arena.absent if writer.opset >= 13 else arena.const(np.zeros(0, np.float32))
            sampling = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return writer.node("Resize", (x, roi, arena.const(np.array(step.factors, np.float32))), type, **sampling)
        case DepthToSpace() if writer.opset >= 11:
            return writer.node("DepthToSpace", (x,), type, blocksize=step.block, mode=step.mode)
        case DepthToSpace() | SpaceToDepth():
            return writer.node(step.operator, (x,), type, blocksize=step.block)
    raise AssertionError(step)


def _is_at_hand(sizes: SizeBuilder, step: Reshape | Expand) -> bool:
    """Whether to take the whole shape from a tensor that has it. That tensor stays in memory until then."""
    return step.computes_sizes and step.shape in sizes.shapes and step.operand not in sizes.built


def _ends_group_norm(x: UOp) -> bool:
    return x.arena.dialect.whole_group_norm_shapes and opaque_type(x) == "InstanceNormalization"


def _reshape(sizes: SizeBuilder, x: UOp, step: Reshape, read: AsRead | None) -> UOp:
    writer, type = sizes.writer, Type(x.dtype, step.target)
    if step.operator == "Flatten":
        return writer.node("Flatten", (x,), type, axis=step.flatten_axis)
    if step.operator != "Reshape":
        return writer.unit_axes(x, step)
    is_at_hand = step.inferred is None and _is_at_hand(sizes, step)
    if x.arena.dialect.allowzero and (step.needs_allowzero or (is_at_hand and not step.is_literal(step.target))):
        return writer.node("Reshape", (x, sizes.vector(step.target)), type, allowzero=1)
    operand = step.operand
    if step.inferred is not None:
        operand = tuple(-1 if axis == step.inferred else size for axis, size in enumerate(step.target))
    elif (is_at_hand or _ends_group_norm(x)) and step.is_literal(step.target):
        operand = step.target
    attrs = {"allowzero": 0} if read and "allowzero" in read.attrs else {}
    return writer.node("Reshape", (x, sizes.vector(operand)), type, **attrs)
