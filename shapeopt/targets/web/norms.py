"""LayerNormalization, whose kernel divides once for each element, in a chain that WebAssembly cannot vectorize."""

from __future__ import annotations

import math

from shapeopt.ir import dim
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.web.target import Web


@lower.rule(Op.LAYER_NORM, types=[FLOAT32], since=8, pays=repays_passes, exact=False, keeps_zeros=False, target=Web)
def normalize_rows_as_instances(u: UOp) -> UOp | None:
    """In WebAssembly a LayerNormalization is slower than an InstanceNormalization of its rows, a Mul and an Add."""
    (x, scale, shift), axis = u.src, u.attrs["axis"]
    sizes = dim.static(x.shape[axis:])
    if not sizes or (width := math.prod(sizes)) < 2:
        return None
    if any(each.op is not Op.ABSENT and each.shape != sizes for each in (scale, shift)):
        return None
    if axis == 2 and not u.arena.dialect.allowzero and not any(isinstance(size, int) for size in x.shape[:2]):
        leading = x.shape[:2]  # a Reshape could not split them again if one is 0
    else:  # OpenCV needs rank 4 after a Conv
        leading = dim.product(x.shape[:axis]), 1, *[1] * (x.rank > 3)
    one, zero = (x.constant([value]).expand(leading[1:2]) for value in (1, 0))
    rows = x.reshape((*leading, width)).apply(Op.INSTANCE_NORM, one, zero, epsilon=u.attrs["epsilon"]).from_nodes_of(u)
    # The Mul comes before the Reshape, or OpenCV would take them for a group norm.
    rows *= scale.reshape((width,))
    return (rows if shift.op is Op.ABSENT else rows + shift.reshape((width,))).reshape(u.shape)
