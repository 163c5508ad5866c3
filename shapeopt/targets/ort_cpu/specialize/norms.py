"""Norms in the form that the target runs fastest.

A group norm gains too little as a LayerNormalization, or spelled out.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import View
from shapeopt.passes.algebra.consumers import absorbed
from shapeopt.passes.patterns.affine import Affine
from shapeopt.passes.patterns.linear import Linear, pointwise
from shapeopt.passes.patterns.match import FURTHEST, has_row_constants, traced
from shapeopt.rewrite.facts import Exactness, local_facts
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.rounding.constants import is_trained
from shapeopt.rewrite.rounding.magnifiers import MOST_CANCELLED
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.nchwc import CHANNELS_LAST, can_block, follows_conv
from shapeopt.targets.ort_cpu.target import OrtCpu

LEAST_POSITIONS_PER_CHANNEL = 16
LEAST_EPSILON = 1e-7  # where a pixel's channels are equal, only this hides the rounding of their mean


def _has_few_channels(u: UOp) -> bool:
    if u.rank != 4 or (channels := dim.typical(u.shape[1])) > CPU.most_normalized_channels:
        return False
    return dim.typical(dim.product(u.shape[2:])) >= LEAST_POSITIONS_PER_CHANNEL * channels


@specialize.regional_rule(Op.VIEW, pays=_has_few_channels, exact=False, target=OrtCpu)
def normalize_channels_in_blocks(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, a LayerNormalization over the few channels of a Conv's image is done by pointwise Convs."""
    norm = u.src[0]
    if norm.op is not Op.LAYER_NORM or norm.attrs["axis"] != norm.rank - 1 or not can_block(u):
        return
    (x, there), channels = traced(norm.src[0]), dim.number(u.shape[1])
    if x.shape != u.shape or there != View.transpose(x.shape, CHANNELS_LAST).reshape(norm.shape):
        return
    if norm.shape[-1] != channels or there.then(u.arg_as(Move).view) != View.identity(u.shape) or not follows_conv(x):
        return
    scale, shift = norm.src[1:]
    if not has_row_constants(norm):
        return
    if norm.attrs["epsilon"] < LEAST_EPSILON or not all(dim.at_most(1, size) for size in x.shape[2:]):
        return
    if not _has_unlike_channels(x):
        raise Declined("the channels of a pixel may be nearly equal, where the rounding of their mean would show")

    average = u.constant(np.full((1, channels), 1 / channels))
    centred = pointwise(pointwise(x, average), u.constant(np.full((channels, 1), -1))) + x
    variance = pointwise(centred * centred, average, u.constant([norm.attrs["epsilon"]]))
    # OpenCV would take a Reciprocal of the zeros that fill the one channel's block, too.
    factors = pointwise(1 / variance.sqrt(), scale.reshape((channels, 1)))
    result = centred * factors
    affine = Affine(result, shift=None if shift.op is Op.ABSENT else shift.reshape((channels, 1, 1)))
    with suppress(Declined):  # the shift can now go into the Convs that follow
        if affine.shift and (proposal := absorbed(u, affine, users, FURTHEST)):
            yield proposal
    yield {u: affine.build()}


def _has_unlike_channels(x: UOp, depth: int = 3) -> bool:
    """Whether a term of `x` is a trained Conv whose filters and biases differ about as much as they agree."""
    if x.op is Op.ADD and depth:
        may_be_flat = any(term.is_constant or local_facts(term).exactness is Exactness.ALL for term in x.src)
        return not may_be_flat and any(_has_unlike_channels(term, depth - 1) for term in x.src)
    if not (linear := Linear.of(x)) or not is_trained(linear.weight):
        return False
    rows = linear.rows(linear.weight.values)
    spread = np.linalg.norm(rows.std(axis=0))
    bias = linear.bias.values if linear.bias else np.zeros(1)
    return bool(
        np.hypot(np.linalg.norm(rows.mean(axis=0)), bias.mean()) <= MOST_CANCELLED * np.hypot(spread, bias.std())
    )
