"""Reductions in two stages, where one would be slow."""

from __future__ import annotations

import math
from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Reduce
from shapeopt.ir.dim import Shape
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT16, INT32, INT64, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.match import is_wide_float
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.facts import local_facts
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort.runs import runs_of, staged
from shapeopt.targets.ort.target import Ort


@lower.regional_rule(Op.REDUCE, pays=lambda u: elements(u.src[0]) >= CPU.least_for_stages, exact=False, target=Ort)
def split_reduction(u: UOp, users: Users, target: Ort) -> Iterator[Alternative]:
    """A large reduction that would run on one thread, or element by element, becomes stages that do not."""
    x, reduction = u.src[0], u.arg_as(Reduce)
    kind, runs = reduction.kind, runs_of(x.shape, reduction.axes)
    lengths = dim.static(run.length for run in runs if run.is_reduced)
    if reduction.pooled or not lengths:
        return
    is_choice = kind in ("Max", "Min") and u.dtype in (FLOAT16, INT32, INT64)
    if not (is_wide_float(u) or is_choice):  # onnxruntime sums integers as doubles, and clamps each result
        raise Declined(f"partial results in {u.dtype} could overflow or round")
    if kind == "Prod" and local_facts(x).peak > 1:
        raise Declined("the product of a part could overflow, where a zero before it keeps the whole finite")
    # The stages end in a Reshape, which joins one that drops the reduced axes.
    reader = users.only(u)
    last = reader if reader and reader.is_reshape else u
    if result := staged(target, u, runs):
        yield Alternative({last: _reshaped(result, last.shape)})
    # Partial means round where partial sums of whole numbers do not.
    if kind == "Mean" and (total := staged(target, x.reduce("Sum", reduction.axes), runs)):
        yield Alternative({u: total / math.prod(lengths)}, "as a sum")
    seen = {result}
    for name, other in target.other_splittings(elements(x)):
        if (result := staged(other, u, runs)) and result not in seen:
            seen.add(result)
            yield Alternative({last: _reshaped(result, last.shape)}, name, pays=False)


def _reshaped(result: UOp, shape: Shape) -> UOp:
    return result.redo(result.src[0].reshape(shape)) if result.op is Op.SQRT else result.reshape(shape)
