"""Whether a value may hold what onnxruntime's kernels for a maximum disagree on.

Over nothing but -inf, a MaxPool gives -inf or the lowest finite number, by its window. A NaN is kept or dropped by
its place in a pool or a reduction, and always kept by an elementwise Max.
"""

from __future__ import annotations

from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite.facts import facts, local_facts, may_be_infinite, may_make_nan


def require_poolable_values(x: UOp) -> None:
    """For a rule that makes, removes or reshapes a max pool of `x`."""
    if x.arena.finite_inputs and local_facts(x).low < 0 and may_be_infinite(x) and facts(x).low < 0:
        raise Declined("the graph may fill a window with -inf, which MaxPool turns into a finite number")
    require_no_nan(x)


def require_no_nan(x: UOp) -> None:
    """For a rule that changes the order in which a maximum meets the elements of `x`."""
    if may_hold_nan(x):
        cause = "the graph may make a NaN" if x.arena.finite_inputs else "with --exact a value may be NaN or -inf"
        raise Declined(f"{cause}, which kernels for a maximum treat differently")


def may_hold_nan(x: UOp) -> bool:
    return may_make_nan(x) or (not x.arena.finite_inputs and may_be_infinite(x))
