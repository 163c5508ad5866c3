"""NCHWc, the blocked layout in which the CPU's convolutions keep images. Each way into or out of it is a pass."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Window
from shapeopt.ir.ops import ELEMENTWISE, FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import folded
from shapeopt.rewrite.cost import elements, products
from shapeopt.targets.ort_cpu.target import OrtCpu

UNBLOCKED_UNLESS_MULTIPLE_OF = 4
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
SAME_3X3 = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
BLOCKED_ACTIVATIONS = (Op.RELU, Op.SIGMOID, Op.TANH, Op.GELU, Op.HARD_SIGMOID, Op.HARD_SWISH)
FUSED_ONLY = (Op.LEAKY_RELU, Op.CLIP)  # they stay blocked only as part of the Conv before them
FUSED_ACTIVATIONS = (Op.RELU, Op.SIGMOID, Op.TANH, Op.HARD_SIGMOID, *FUSED_ONLY)
FILTERS_AT_ONCE = 4 * OrtCpu.block  # a thread's unit of work is one row for this many


def can_block(u: UOp) -> bool:
    """Whether `u` is an image that the blocked layout can hold."""
    if not u.is_typed or u.rank != 4 or u.dtype != FLOAT32:
        return False
    return isinstance(u.shape[1], int) and u.shape[1] >= OrtCpu.block and not u.shape[1] % UNBLOCKED_UNLESS_MULTIPLE_OF


def has_whole_blocks(u: UOp) -> bool:
    """The zeros that would fill a block make NaN of an infinity."""
    return isinstance(u.shape[1], int) and u.shape[1] > 0 and not u.shape[1] % OrtCpu.block


def follows_conv(u: UOp, depth: int = 3) -> bool:
    """Whether `u` is likely to be in the CPU's blocked layout."""
    return u.op is Op.CONV or (depth > 0 and u.op in ELEMENTWISE and any(follows_conv(x, depth - 1) for x in u.src))


def channelwise(x: UOp, factor: float = 1) -> UOp:
    """`x * factor` as a depthwise Conv, which brings `x` into the blocked layout and can take on an Add."""
    channels = dim.number(x.shape[1])
    filters = folded(x.constant(factor).expand((channels, 1, 1, 1)))
    return x.arena.make(Op.CONV, (x, filters, x.arena.absent), Conv(Window.plain((1, 1)), channels))


def is_depthwise(u: UOp) -> bool:
    return u.op is Op.CONV and u.arg_as(Conv).group > 1 and u.src[1].shape[:2] == (u.arg_as(Conv).group, 1)


# The times below are nanoseconds on each of two AVX-512 threads. Only their ratios matter.


def pass_time(u: UOp) -> float:
    """Of a reorder, or another copy of `u`."""
    return 1500 + 0.12 * elements(u)


def _filters_and_taps(conv: UOp) -> tuple[int, int]:
    """The filters of a group, and how many input elements each is multiplied with, in all groups."""
    filters = dim.number(conv.shape[1]) // conv.arg_as(Conv).group
    return filters, products(conv) // filters


def unblocked_time(conv: UOp) -> float:
    """Its windows are copied out for a matrix product, unless they are single elements."""
    filters, taps = _filters_and_taps(conv)
    window = conv.arg_as(Conv).window
    return taps * (0.1 * (set(window.kernel + window.strides) != {1}) + filters / 136)


def blocked_time(conv: UOp, *, is_one_row: bool = False) -> float:
    filters, taps = _filters_and_taps(conv)
    if is_depthwise(conv):
        return 0.025 * taps
    sets = [min(FILTERS_AT_ONCE, filters - start) for start in range(0, filters, FILTERS_AT_ONCE)]
    times = [0.22 + 0.12 * -(-size // OrtCpu.block) for size in sets]
    is_uneven = is_one_row and conv.arg_as(Conv).group == 1
    return taps * (sum(times[: (len(times) + 1) // 2]) if is_uneven else sum(times) / 2)
