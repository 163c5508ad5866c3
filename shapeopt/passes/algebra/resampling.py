"""Pools and Resizes that interpolate. A pointwise Conv commutes with them, so it is done on the smaller image."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Pool, Type
from shapeopt.ir.graph import Users
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import WIDE_FLOATS
from shapeopt.passes.patterns.resizes import resized_sizes
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import algebra


@algebra.rule(Op.POOL, types=WIDE_FLOATS, exact=False, must_pay=True)
def pool_before_product(u: UOp) -> UOp | None:
    """An AveragePool after a pointwise Conv, as between the blocks of a DenseNet, comes before it."""
    pool, linear = u.arg_as(Pool), Linear.of(u.src[0])
    if pool.kind != "Mean" or not linear or not linear.conv or not linear.is_pointwise:
        return None
    fits = all(dim.at_most(0, pool.window.slack(axis, size)) for axis, size in enumerate(linear.x.shape[2:]))
    if not fits or (linear.bias and pool.window.is_padded and pool.counts_pads):
        return None  # padding that counts would get no bias
    return replace(linear, x=u.redo(linear.x).from_nodes_of(u)).build()


@algebra.regional_rule(Op.CONV, types=WIDE_FLOATS, exact=False, must_pay=True)
def convolve_before_resizing(u: UOp, users: Users) -> Iterator[Proposal]:
    """A pointwise Conv of resized images, alone or joined as in a segmentation head, comes before each Resize."""
    linear = Linear.of(u)
    if not linear or not linear.is_pointwise or linear.groups != 1:
        return
    parts = linear.x.parts(1)
    resized = [index for index, part in enumerate(parts) if _enlarges(part, u)]
    if not resized or dim.static(part.shape[1] for part in parts) is None:
        return
    others = [index for index in range(len(parts)) if index not in resized]
    terms = [linear.of_parts(parts, others).build()] if others else []
    for index in resized:
        share = replace(linear.of_parts(parts, [index]), x=parts[index].src[0], bias=None if terms else linear.bias)
        terms.append(_resized(share.build(), parts[index]))
    if all(term.shape == u.shape for term in terms):
        yield {u: reduce(lambda a, b: a + b, terms)}


def _enlarges(u: UOp, conv: UOp) -> bool:
    """Whether `u` makes each pixel a weighted mean of others, and would not get more channels after `conv`."""
    if opaque_type(u) != "Resize" or not u.src[0].is_typed or u.src[0].shape[:2] != u.shape[:2]:
        return False
    given = u.arg_as(Node).given
    if given.get("coordinate_transformation_mode") == "tf_crop_and_resize" or "axes" in given:
        return False
    if resized_sizes(u) is None:  # a scale a little above 1 would keep the number of channels, and yet mix them
        scales = u.src[2 if u.arena.dialect.opset >= 11 else 1]
        is_spatial = scales.op is Op.CONST and scales.values[:2].tolist() == [1, 1]
    else:
        is_spatial = given.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_filled = all(dim.at_most(1, size) for size in u.src[0].shape[2:])
    return is_spatial and is_filled and dim.at_most(conv.shape[1], u.shape[1])


def _resized(x: UOp, like: UOp) -> UOp:
    operands = list(like.src[1:])
    if sizes := resized_sizes(like):
        operands[2] = x.arena.sizes((sizes[0], x.shape[1], *sizes[2:]))
    node = replace(like.arg_as(Node), outputs=(Type(x.dtype, (*x.shape[:2], *like.shape[2:])),))
    return x.arena.node(node, (x, *operands))[0].from_nodes_of(like)
