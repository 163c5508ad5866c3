"""The constant sizes of a Resize, as they follow the picture."""

from __future__ import annotations

from shapeopt.formats.lift.call import Call, axes_of
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import toposort
from shapeopt.ir.ops import PRODUCTS
from shapeopt.pipeline.resize.sizes import Baked, Sizes

FACTORS = (1, 2, 3, 4, 8)  # any other is more likely to lead to a size that is meant to be fixed


def followed(call: Call, sizes: Sizes, producer: str) -> Shape | None:
    """The sizes to put in the place of the node's own, if any."""
    given = call.dims(3)
    if not given:
        return None
    x, axes = call.x, axes_of(call.attrs.get("axes", range(call.x.rank)), call.x.rank)
    target = tuple(_size(call, sizes, axis, size) if isinstance(size, int) else size for axis, size in zip(axes, given))
    if target == given:
        return None
    # Before the first layer a Resize may be preprocessing, unless it enlarges and the exporter writes factors so.
    is_first = sizes.varying_axes(x) and not any(u.op in PRODUCTS for u in toposort([x]))
    may_be_factor = producer != "pytorch" and any(new != x.shape[axis] for axis, new in zip(axes, target))
    if is_first and not may_be_factor:
        raise Baked(call, f"may be there to bring any input to the sizes {list(given)}")
    if call.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Baked(call, "fits its input into fixed sizes")
    return target


def _size(call: Call, sizes: Sizes, axis: int, old: int) -> Dim:
    """The number may be an earlier tensor's size, or a whole factor of the node's own. All readings must agree."""
    own = call.x.shape[axis]
    if own == old:
        return old
    # What was pooled is spread over the axis that it came from.
    earlier = [u.shape[axis] for u in reversed(toposort([call.x])) if u.is_typed and u.rank == call.x.rank]
    origin = own if sizes.varies(own) else next(filter(sizes.varies, earlier), 1)
    readings = [size for size in sizes.seen if sizes.old(size) == old and sizes.roots(size) == sizes.roots(origin)]
    if sizes.varies(own):
        factor = dim.divide(old, sizes.old(own))
        if factor and (readings or factor in FACTORS):
            readings.append(own * factor)
        if not readings:
            raise Baked(call, f"resizes {sizes.old(own)} to {old}, which is no usual factor and no other tensor's size")
    elif own == 1 and not readings and origin != 1 and old in map(sizes.old, sizes.seen):
        raise Baked(call, f"resizes to {old}, which looks like a size")
    for other in readings[1:]:
        sizes.assume(call, readings[0], other, f"has a size of {old}, which may stand for two that would differ")
    return readings[0] if readings else old
