"""The one spelling of a linear Resize that NCHWc takes."""

from __future__ import annotations

from dataclasses import replace

from shapeopt.ir import dim
from shapeopt.ir.args import Attrs, Node
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.resizes import image_resize_mode, resize_scales, resized_sizes
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.nchwc import can_block
from shapeopt.targets.ort_cpu.target import OrtCpu

BLOCKED_MAPPINGS = ("half_pixel", "asymmetric", "align_corners")
MAPPING = "coordinate_transformation_mode"


@lower.rule(Op.NODE, target=OrtCpu)
def resize_linearly_in_blocks(u: UOp) -> UOp | None:
    """On the CPU, a linear Resize by whole numbers stays blocked if it has constant scales and says `half_pixel`."""
    if image_resize_mode(u) != "linear" or not can_block(u) or u.is_constant:
        return None
    x, node, scales = u.src[0], u.arg_as(Node), resize_scales(u)
    factors = dim.static(dim.divide(new, old) or 0 for new, old in zip(u.shape[2:], x.shape[2:]))
    if not factors or min(factors) < 1 or (scales and scales[2:] != factors):
        return None
    given = node.given.get(MAPPING, "half_pixel")
    # Those two differ only for a result of one row, which here comes from one row.
    mapping = "half_pixel" if given == "pytorch_half_pixel" else given
    is_constant = scales or dim.static(resized_sizes(u) or u.shape) is not None
    if mapping not in BLOCKED_MAPPINGS or (mapping == given and is_constant):
        return None
    attrs = Attrs({MAPPING: mapping, "mode": "linear"})
    region = u.arena.absent if u.arena.dialect.opset >= 13 else u.constant([])
    respelled = replace(node, attrs=tuple(attrs.items()), encoded=(), given=attrs)
    return u.arena.node(respelled, (x, region, u.constant([1, 1, *factors])))[0]
