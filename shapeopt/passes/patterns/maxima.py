"""Whether a value may hold what onnxruntime's kernels for a maximum disagree on.

Over nothing but -inf, a MaxPool gives -inf or the lowest finite number, by its window. A NaN is kept or dropped by
its place in a pool or a reduction, and always kept by an elementwise Max.
"""

from __future__ import annotations

from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite.facts import facts, local_facts, may_be_infinite


def require_poolable_values(x: UOp) -> None:
    """For a rule that makes, removes or reshapes a max pool of `x`."""
    require_no_nan(x)
    if local_facts(x).low < 0 and may_be_infinite(x) and facts(x).low < 0:
        raise Declined("the graph may fill a window with -inf, which MaxPool turns into a finite number")


def require_no_nan(x: UOp) -> None:
    """For a rule that changes the order in which a maximum meets the elements of `x`."""
    if may_hold_nan(x):
        raise Declined("with --exact a value may be NaN or -inf, which kernels for a maximum treat differently")


def may_hold_nan(x: UOp) -> bool:
    """Only `--exact` reckons with one."""
    return not x.arena.finite_inputs and bool(facts(x).nan or may_be_infinite(x))
