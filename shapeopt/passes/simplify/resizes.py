"""A Resize that changes nothing."""

from __future__ import annotations

from shapeopt.ir.args import Node
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.resizes import resized_sizes
from shapeopt.rewrite.stages import simplify


@simplify.rule("Resize")
def drop_same_size_resize(u: UOp) -> UOp | None:
    """A Resize to the sizes that a value has already is that value."""
    if not u.src[0].is_typed or resized_sizes(u) != u.src[0].shape or u.type != u.src[0].type:
        return None
    given = u.arg_as(Node).given
    is_shifted = given.get("coordinate_transformation_mode", "").startswith("tf_")
    return None if is_shifted or "axes" in given else u.src[0]
