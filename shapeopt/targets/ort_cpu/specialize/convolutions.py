"""Convolutions that do less work, or stay in the CPU's blocked layout.

Padding the channels of a bottleneck gains too little.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Pool
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import is_depthwise
from shapeopt.targets.ort_cpu.nchwc import UNBLOCKED_UNLESS_MULTIPLE_OF
from shapeopt.targets.ort_cpu.target import OrtCpu

ACTIVATIONS = (Op.RELU, Op.LEAKY_RELU, Op.HARD_SWISH, Op.CLIP, Op.GELU)


@specialize.rule(Op.POOL, types=[FLOAT32], since=19, exact=False, target=OrtCpu)
def average_by_convolving(u: UOp) -> Alternative | None:
    """From opset 19 the CPU's AveragePool is a slow loop outside the blocked layout. A depthwise Conv is not."""
    pool, channels = u.arg_as(Pool), u.shape[1]
    if pool.kind != "Mean" or pool.window.auto_pad:
        return None
    if u.rank != 4 or not isinstance(channels, int) or not channels % CPU.block:
        return None
    fits = pool.whole or all(dim.at_most(1, size) for size in pool.window.positions(u.src[0].shape[2:]))
    if not fits or (pool.window.is_padded and not pool.counts_pads):
        return None
    taps = math.prod(pool.window.kernel)
    filters = u.constant(np.full((channels, 1, *pool.window.kernel), 1 / taps))
    conv = u.arena.make(Op.CONV, (u.src[0], filters, u.arena.absent), Conv(pool.window, channels), u.type)
    return Alternative({u: conv}, pays=taps <= CPU.most_averaged_taps)


def _padded(constant: UOp, axis: int, extra: int, *, shared: bool = False) -> UOp:
    """With one more copy of each of the first `extra` channels. If `shared`, each twin weighs half.

    Many copies of one channel would each add the same error once the weights are quantized.
    """

    def compute(values: Array) -> Array:
        padded = np.pad(values, [(0, extra * (index == axis)) for index in range(values.ndim)], "wrap")
        np.moveaxis(padded, axis, 0)[np.arange(-extra, extra)] /= 2 if shared else 1
        return padded

    shape = tuple(size + extra * (index == axis) for index, size in enumerate(constant.shape))
    return constant.arena.derive(compute, (constant,), shape, ("padded", axis, extra, shared))


def _dense(u: UOp | None) -> Linear | None:
    return Linear.of(u) if u and u.op is Op.CONV and u.arg_as(Conv).group == 1 else None


@specialize.regional_rule(Op.CONV, types=[FLOAT32], exact=False, target=OrtCpu)
def pad_depthwise_channels(u: UOp, users: Users) -> Iterator[Proposal]:
    """A depthwise Conv between dense ones gets copies of some channels, up to a count that the blocked layout takes."""
    conv, depthwise = u.arg_as(Conv), Linear.of(u)
    is_unblocked = conv.group > CPU.block and conv.group % UNBLOCKED_UNLESS_MULTIPLE_OF
    if not (depthwise and is_depthwise(u) and u.rank == 4 and is_unblocked):
        return
    entering, after = u.src[0], users.only(u)
    leaving = after if after and after.op in ACTIVATIONS else u
    before = entering.src[0] if entering.op in ACTIVATIONS else entering
    first, last = _dense(before), _dense(users.only(leaving))
    if not (first and last and last.x is leaving and users.only(entering) and users.only(before)):
        return
    extra = -conv.group % CPU.block

    def widened(linear: Linear) -> tuple[UOp, UOp]:
        # Copies of real channels: a weight of zero would make NaN of an infinity.
        bias = _padded(linear.bias, 0, extra) if linear.bias else u.arena.absent
        return _padded(linear.weight, 0, extra), bias

    def activated(x: UOp, like: UOp) -> UOp:
        return like.redo(x, *like.src[1:]).from_nodes_of(like) if like.op in ACTIVATIONS else x

    x = activated(before.redo(first.x, *widened(first)).from_nodes_of(before), entering)
    x = u.arena.make(Op.CONV, (x, *widened(depthwise)), replace(conv, group=conv.group + extra)).from_nodes_of(u)
    sharing = _padded(last.weight, 1, extra, shared=True)
    yield {last.result: replace(last, x=activated(x, leaving), weight=sharing).build()}
