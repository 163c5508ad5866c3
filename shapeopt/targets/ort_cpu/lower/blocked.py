"""Spellings that keep an image in NCHWc.

Multiplying a squeeze-excite gate into the next weights gains too little.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from shapeopt.ir import dim, generate
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Shape
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Resize, Spelling, Transpose
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.affine import affine_of
from shapeopt.passes.patterns.match import along, either_order, folded, moves_rows, traced
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import pass_time
from shapeopt.targets.ort_cpu.nchwc import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    can_block,
    follows_conv,
)
from shapeopt.targets.ort_cpu.target import OrtCpu


@lower.regional_rule(Op.ADD, Op.SUB, types=[FLOAT32], exact=False, target=OrtCpu)
def line_as_batch_norm(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, a scale and shift of image channels is one BatchNormalization, which keeps a Conv's layout."""
    if u.rank != 4 or not (affine := affine_of(u)):
        return
    inner = affine_of(affine.x) if users.only(affine.x) else None
    if inner and inner.scale and not inner.shift:
        affine = inner.then(affine)
    elif not (follows_conv(affine.x) and any(user.op is Op.CONV for user in users[u])):
        return
    scale, shift = (along(part or u.constant(1), u, 1) for part in affine[1:])
    if scale and shift:
        mean, variance = (folded(u.constant(value).expand(scale.shape)) for value in (0, 1))
        yield {u: affine.x.apply(Op.BATCH_NORM, scale, shift, mean, variance, epsilon=0.0)}


@lower.rule(Op.MUL, since=11, target=OrtCpu)
def gate_in_blocks(u: UOp) -> Alternative | None:
    """On the CPU, a gate on the channels of a small image is upsampled, so that the Mul stays in the blocked layout.

    It loses before onnxruntime 1.24 and without that layout, so only `--deploy` and `--tune` take it.
    """
    for x, gate in either_order(u, Op.MUL) if can_block(u) else ():
        sizes = dim.static(x.shape[2:])
        is_gated = gate.shape == (*x.shape[:2], 1, 1) != x.shape and follows_conv(x) and _is_blocked_gate(gate)
        if sizes and 0 not in sizes and is_gated:
            gated = x * gate.step(Resize(gate.shape, (1, 1, *sizes)))
            is_small = math.prod(sizes) <= CPU.most_gated_pixels
            return Alternative({u: gated}, keeps_promise=False, pays=is_small, gain=Gain(pass_time(u)))
    return None


def _is_blocked_gate(gate: UOp) -> bool:
    """A Conv also writes blocks if it has less than one to read."""
    if gate.op not in (Op.SIGMOID, Op.HARD_SIGMOID) or gate.src[0].op is not Op.CONV:
        return False
    squeezed = gate.src[0].src[0]
    return can_block(squeezed) or dim.at_most(squeezed.shape[1], CPU.block)


@lower.rule(Op.VIEW, target=OrtCpu)
def transpose_while_unblocking(u: UOp) -> UOp | None:
    """onnxruntime leaves the blocked layout with the channels last for free, if a Transpose says just that."""
    x, view = u.src[0], u.arg_as(Move).view
    if not can_block(x) or not follows_conv(x) or u.is_constant:
        return None
    first = Transpose(x.shape, CHANNELS_LAST)
    rest = _moving_pixels(first.view.inverse(x.shape).then(view), first.shape, x)
    return None if rest is None else x.moved(view, (first, *rest))


@lower.rule(Op.CONV, target=OrtCpu)
def transpose_while_blocking(u: UOp) -> UOp | None:
    """onnxruntime enters the blocked layout from channels last for free, if a Transpose says just that."""
    image = u.src[0]
    if image.op is not Op.VIEW or not can_block(image) or image.is_constant:
        return None
    (x, view), last = traced(image), Transpose(tuple(image.shape[axis] for axis in CHANNELS_LAST), CHANNELS_FIRST)
    rest = _moving_pixels(view.then(last.view.inverse(last.source)), x.shape, image)
    return None if rest is None else u.redo(x.moved(view, (*rest, last)).labelled_like(image), *u.src[1:])


def _moving_pixels(view: View | None, source: Shape, image: UOp) -> Spelling | None:
    """The steps of a permutation that keeps the channels of each pixel of `image` together."""
    if not view or not view.is_permutation or not moves_rows(view, image.shape[1]) or image.shape[2:] == (1, 1):
        return None
    return generate.cheapest(view, source, image.arena.dialect)
