"""Linear layers that stand side by side or in a row, as a network has them for training, as one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Window
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.affine import Affine, affine_of
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import WIDE_FLOATS, along, either_order
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import algebra


@algebra.regional_rule(Op.ADD, Op.SUB, types=WIDE_FLOATS, exact=False, must_pay=True)
def add_weights(u: UOp, users: Users) -> Iterator[Proposal]:
    """The sum of two products of one value is one product: two heads, a 3x3 and a 1x1 Conv, a Conv and a scale."""
    for whole, part in either_order(u, u.op) if u.src[0].shape == u.src[1].shape else ():
        if not (linear := Linear.ending_in(whole, users)) or linear.product.op is Op.CONV_TRANSPOSE:
            continue
        signs = (1, 1) if u.op is Op.ADD else (1, -1) if whole is u.src[0] else (-1, 1)
        other = _as_conv(part, linear) or Linear.ending_in(part, users)
        if other and other.x is linear.x and (corner := _corner(other, linear)) is not None:
            yield {u: _sum(linear, other, corner, signs).build()}


@algebra.regional_rule(Op.MATMUL, Op.GEMM, Op.CONV, types=WIDE_FLOATS, exact=False, must_pay=True)
def multiply_weights(u: UOp, users: Users) -> Iterator[Proposal]:
    """A pointwise product of a product, with nothing between them, is one product if that is less work."""
    outer = Linear.of(u, users)
    inner = outer and outer.is_pointwise and users.only(outer.x) and Linear.ending_in(outer.x, users)
    if not outer or not inner or inner.product.op is Op.CONV_TRANSPOSE or inner.axis != outer.axis:
        return
    if inner.groups != 1 or outer.groups != 1:
        return
    axes = inner.output_axis, outer.output_axis

    def compute(first: Array, second: Array) -> Array:
        matrix = np.moveaxis(second, axes[1], 0).reshape(second.shape[axes[1]], -1).astype(np.float64)
        return np.moveaxis(np.tensordot(matrix, first, (1, axes[0])), 0, axes[0])

    shape = tuple(u.shape[outer.axis] if axis == axes[0] else size for axis, size in enumerate(inner.weight.shape))
    if dim.number(dim.product(shape)) <= elements(inner.weight) + elements(outer.weight):
        weight = u.arena.derive(compute, (inner.weight, outer.weight), shape, ("product", axes))
        bias = (outer.after_shift(inner.bias) if inner.bias else outer).bias
        yield {outer.result: replace(inner, weight=weight, bias=bias).build()}


def _affine_from(x: UOp, u: UOp, depth: int = 2) -> Affine | None:
    if u is x:
        return Affine(x)
    outer = affine_of(u) if depth else None
    inner = outer and _affine_from(x, outer.x, depth - 1)
    return inner.then(outer) if inner and outer else None


def _as_conv(u: UOp, like: Linear) -> Linear | None:
    """A scale and shift of each channel that `like` reads, as a pointwise Conv with its groups."""
    x, (outputs, inputs) = like.x, map(dim.number, like.weight.shape[:2])
    # A plain skip joins only a depthwise Conv: a GPU may run a dense one at a lower precision.
    if not like.conv or (u is x and inputs > 1) or not (affine := _affine_from(x, u)):
        return None
    scale, shift = (along(part or x.constant(default), x, 1) for part, default in zip(affine[1:], (1, 0)))
    if not scale or not shift:
        return None
    diagonal = np.tile(np.eye(inputs), (outputs // inputs, 1)) * scale.values[:, None]
    weight = x.constant(diagonal.reshape(outputs, inputs, *[1] * (x.rank - 2)))
    product = x.arena.make(Op.CONV, (x, weight, shift), Conv(Window.plain((1,) * (x.rank - 2)), like.conv.group))
    return Linear.of(product)


def _corner(inner: Linear, outer: Linear) -> tuple[int, ...] | None:
    """Where the weights of `inner` start among those of `outer`, if they all lie there."""
    if inner.product.op is not outer.product.op or inner.weight.shape[:2] != outer.weight.shape[:2]:
        return None
    if not inner.conv or not outer.conv:
        return (0, 0) if inner.output_axis == outer.output_axis else None
    small, large = inner.conv.window, outer.conv.window
    if small.strides != large.strides or any(w.auto_pad or set(w.dilations) != {1} for w in (small, large)):
        return None
    corner = [wide - narrow for narrow, wide in zip(small.before, large.before)]
    fits = all(0 <= start <= wide - narrow for start, narrow, wide in zip(corner, small.kernel, large.kernel))
    return (0, 0, *corner) if fits else None


def _sum(outer: Linear, inner: Linear, corner: tuple[int, ...], signs: tuple[int, int]) -> Linear:
    def compute(large: Array, small: Array) -> Array:
        total = large * signs[0]
        total[tuple(slice(start, start + size) for start, size in zip(corner, small.shape))] += small * signs[1]
        return total

    weight = outer.x.arena.derive(compute, (outer.weight, inner.weight), outer.weight.shape, ("sum", corner, signs))
    biases = [sign * each.bias.values for sign, each in zip(signs, (outer, inner)) if each.bias]
    return replace(outer, weight=weight, bias=weight.constant(sum(biases)) if biases else None)
