"""Spellings that keep an image in NCHWc.

Multiplying a squeeze-excite gate into the next weights gains too little.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from shapeopt.ir import dim, generate
from shapeopt.ir.args import Move, Reduce
from shapeopt.ir.dim import Shape
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Resize, Spelling, Transpose
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.affine import affine_of
from shapeopt.passes.patterns.match import along, either_order, folded, moves_rows, traced
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.nchwc import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    can_block,
    channelwise,
    follows_conv,
)
from shapeopt.targets.ort_cpu.target import OrtCpu


@lower.rule(Op.SUB, target=OrtCpu)
def subtract_in_blocks(u: UOp) -> UOp | None:
    """On the CPU, a Sub would leave the blocked layout. A depthwise Conv by -1 that takes on an Add does not."""
    a, b = u.src
    if not can_block(u) or a.shape != b.shape or a.op not in (Op.POOL, Op.CONV):
        return None
    if a.op is Op.POOL and a.src[0] is not b and not all(dim.at_most(1, size) for size in b.shape[2:]):
        return None  # a pool's result may be empty, and a Conv's input may not
    return channelwise(b, -1) + a if a.src[0] is b or follows_conv(b) else None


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


@lower.rule(Op.REDUCE, exact=False, target=OrtCpu)
def square_in_blocks(u: UOp) -> UOp | None:
    """On the CPU, the L2 norm of each image channel comes from a global pool of its squares."""
    x, reduction = u.src[0], u.arg_as(Reduce)
    if (reduction.kind, reduction.axes) != ("L2", (2, 3)) or not can_block(x) or not follows_conv(x):
        return None
    if not isinstance(positions := dim.product(x.shape[2:]), int) or positions < 2:
        return None
    mean = u.arena.make(Op.REDUCE, (x * x,), Reduce("Mean", (2, 3), pooled=True))
    return (mean * positions).sqrt()


@lower.rule(Op.MUL, since=11, target=OrtCpu)
def gate_in_blocks(u: UOp) -> Alternative | None:
    """On the CPU, a gate on the channels of a small image is upsampled, so that the Mul stays in the blocked layout."""
    for x, gate in either_order(u, Op.MUL) if can_block(u) else ():
        sizes = dim.static(x.shape[2:])
        is_gated = gate.shape == (*x.shape[:2], 1, 1) != x.shape and follows_conv(x) and _is_blocked_gate(gate)
        if sizes and 0 not in sizes and is_gated:
            gated = x * gate.step(Resize(gate.shape, (1, 1, *sizes)))
            return Alternative({u: gated}, pays=math.prod(sizes) <= CPU.most_gated_pixels)
    return None


def _is_blocked_gate(gate: UOp) -> bool:
    """A Conv also writes blocks if it has less than one to read."""
    if gate.op not in (Op.SIGMOID, Op.HARD_SIGMOID) or gate.src[0].op is not Op.CONV:
        return False
    squeezed = gate.src[0].src[0]
    return can_block(squeezed) or dim.at_most(squeezed.shape[1], CPU.block)


@lower.regional_rule(Op.MUL, target=OrtCpu)
def block_gated_residual_once(u: UOp, users: Users) -> Iterator[Proposal]:
    """A gate on channels leaves the blocked layout. A depthwise Conv by 1 brings it back for the residual Add too."""
    is_gated = any(x.shape == u.shape != gate.shape == (*u.shape[:2], 1, 1) for x, gate in either_order(u, Op.MUL))
    if not is_gated or not can_block(u) or any(x.is_constant for x in u.src) or users.escapes(u):
        return
    convs, adds = ([reader for reader in users[u] if reader.op is op] for op in (Op.CONV, Op.ADD))
    if len(convs) != 1 or len(adds) != 1 or len(users[u]) != 2 or convs[0].src[0] is not u:
        return
    (add,), (conv,) = adds, convs
    is_fused = any(x.op is Op.CONV and x.shape == u.shape and can_block(x.src[0]) for x in add.src)
    if is_fused and any(reader.op is Op.CONV for reader in users[add]):
        blocked = channelwise(u)
        yield {old: old.with_sources(tuple(blocked if x is u else x for x in old.src)) for old in (conv, add)}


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
