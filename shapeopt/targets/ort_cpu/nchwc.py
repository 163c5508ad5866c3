"""NCHWc, the blocked layout in which the CPU's convolutions keep images. Each way into or out of it is a pass."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Window
from shapeopt.ir.ops import ELEMENTWISE, FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import folded
from shapeopt.targets.cpu import CPU

UNBLOCKED_UNLESS_MULTIPLE_OF = 4
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
SAME_3X3 = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
BLOCKED_ACTIVATIONS = (Op.RELU, Op.SIGMOID, Op.TANH, Op.GELU, Op.HARD_SIGMOID, Op.HARD_SWISH)
FUSED_ONLY = (Op.LEAKY_RELU, Op.CLIP)  # they stay blocked only as part of the Conv before them
FUSED_ACTIVATIONS = (Op.RELU, Op.SIGMOID, Op.TANH, Op.HARD_SIGMOID, *FUSED_ONLY)


def can_block(u: UOp) -> bool:
    """Whether `u` is an image that the blocked layout can hold."""
    if not u.is_typed or u.rank != 4 or u.dtype != FLOAT32:
        return False
    return isinstance(u.shape[1], int) and u.shape[1] >= CPU.block and not u.shape[1] % UNBLOCKED_UNLESS_MULTIPLE_OF


def has_whole_blocks(u: UOp) -> bool:
    """The zeros that would fill a block make NaN of an infinity."""
    return isinstance(u.shape[1], int) and u.shape[1] > 0 and not u.shape[1] % CPU.block


def follows_conv(u: UOp, depth: int = 3) -> bool:
    """Whether `u` is likely to be in the CPU's blocked layout."""
    return u.op is Op.CONV or (depth > 0 and u.op in ELEMENTWISE and any(follows_conv(x, depth - 1) for x in u.src))


def channelwise(x: UOp) -> UOp:
    """`x` times 1 as a depthwise Conv, which brings `x` into the blocked layout and can take on an Add."""
    channels = dim.number(x.shape[1])
    filters = folded(x.constant(1).expand((channels, 1, 1, 1)))
    return x.arena.make(Op.CONV, (x, filters, x.arena.absent), Conv(Window.plain((1, 1)), channels))
