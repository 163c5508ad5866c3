"""Linear and nearest Resizes in the ranks and spellings that have a fast kernel."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Ints, Move, Node, Type
from shapeopt.ir.dim import Shape
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Reshape, Resize, Step
from shapeopt.ir.uop import Declined, UOp, opaque
from shapeopt.passes.patterns.resizes import resize_scales, resized_sizes, spatial_resize_mode, upsampling_factors
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.nchwc import can_block
from shapeopt.targets.ort_cpu.target import AnyCpu, OrtCpu

BLOCKED_MAPPINGS = ("half_pixel", "asymmetric", "align_corners")
MAPPING = "coordinate_transformation_mode"


@lower.rule("Resize", target=OrtCpu)
def resize_linearly_in_blocks(u: UOp) -> UOp | None:
    """On the CPU, a linear Resize by whole numbers stays blocked if it has constant scales and says `half_pixel`."""
    if spatial_resize_mode(u) != "linear" or not can_block(u) or u.is_constant:
        return None
    x, node, scales = u.src[0], u.arg_as(Node), resize_scales(u)
    if not (factors := _whole_factors(x, u.shape[2:])) or (scales and scales[2:] != factors):
        return None
    given = node.given.get(MAPPING, "half_pixel")
    # Those two differ only for a result of one row, which here comes from one row.
    mapping = "half_pixel" if given == "pytorch_half_pixel" else given
    is_constant = scales or dim.static(resized_sizes(u) or u.shape) is not None
    if mapping not in BLOCKED_MAPPINGS or (mapping == given and is_constant):
        return None
    return _linear(x, u.shape[2:], mapping)


@lower.rule("Resize", types=[FLOAT32], since=8, pays=repays_passes, exact=False, target=AnyCpu)
def interpolate_as_images(u: UOp) -> UOp | None:
    """The CPU's linear Resize is twice as fast on images, so a signal is one row and a volume takes two steps."""
    if spatial_resize_mode(u) != "linear" or u.rank not in (3, 5):
        return None
    x, scales, mapping = u.src[0], resize_scales(u), u.arg_as(Node).given.get(MAPPING, "half_pixel")
    if mapping.startswith("tf_") or (any(scale % 1 for scale in scales) if scales else resized_sizes(u) != u.shape):
        return None
    if not is_finite(x):
        raise Declined("a neighbour of weight 0 would spread an infinity or a NaN in another way")

    def resized(image: UOp, source: Shape, sizes: Shape) -> UOp:
        image = image.reshape(source)
        result = _linear(image, sizes, mapping) if sizes != source[2:] else image
        return resize_linearly_in_blocks(result) or result

    batch, channels, depth, *plane = x.shape
    if not plane:
        return resized(x, (batch, channels, 1, depth), (1, u.shape[2])).reshape(u.shape)
    x = resized(x, (batch, channels, depth, dim.product(plane)), (u.shape[2], dim.product(plane)))
    return resized(x, (batch, channels * u.shape[2], *plane), u.shape[3:]).reshape(u.shape)


@lower.rule(Op.VIEW, types=[FLOAT32], since=8, pays=repays_passes, target=AnyCpu)
def repeat_voxels_as_images(u: UOp) -> UOp | None:
    """The CPU's nearest Resize is fast up to rank 4, so a volume's planes are repeated and then its pixels."""
    if u.rank != 5 or not (factors := upsampling_factors(u)) or 1 in factors[3:]:
        return None
    x, move = u.src[0], u.arg_as(Move)
    if 1 in x.shape[2:] or not any(isinstance(step, Resize) and len(step.source) == 5 for step in move.steps):
        return None
    batch, channels, depth, *plane = x.shape
    planes = Resize((batch, channels, depth, dim.product(plane)), (1, 1, factors[2], 1))
    pixels = Resize((batch, channels * u.shape[2], *plane), (1, 1, *factors[3:]))
    spelling: list[Step] = []
    for step in (planes, pixels):
        if max(step.factors) > 1:
            spelling += Reshape(spelling[-1].shape if spelling else x.shape, step.source), step
    return x.moved(move.view, (*spelling, Reshape(spelling[-1].shape, u.shape)))


def _linear(x: UOp, sizes: Shape, mapping: str) -> UOp:
    """A linear Resize of an image, by scales where those are whole numbers."""
    shape, factors = (*x.shape[:2], *sizes), _whole_factors(x, sizes)
    unused = x.arena.absent if x.arena.dialect.opset >= 13 else x.constant([])
    operands = (x.constant([1, 1, *factors]),) if factors else (unused, x.arena.sizes(shape))
    return opaque("Resize", (x, unused, *operands), Type(x.dtype, shape), **{MAPPING: mapping}, mode="linear")


def _whole_factors(x: UOp, sizes: Shape) -> Ints | None:
    factors = dim.static(dim.divide(new, old) or 0 for new, old in zip(sizes, x.shape[2:]))
    return factors if factors and min(factors) > 0 else None
