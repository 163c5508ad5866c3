"""Pow, whose kernel calls `pow` for each element unless the exponent is 2 or 3."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.match import reduced
from shapeopt.rewrite.facts import local_facts, may_be_infinite
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import AnyCpu, OrtCpu

LARGEST_EXPONENT = 8  # each factor adds a rounding
FAST_EXPONENTS = (2, 3)  # which onnxruntime's fusions of norms and Gelu also look for


# Any other power could be Exp(p * Log(x)), but that multiplies the Log's rounding by the Log's size.
@lower.rule(Op.POW, types=[FLOAT32], since=8, pays=repays_passes, exact=False, target=AnyCpu)
def power_from_roots_and_products(u: UOp) -> UOp | None:
    """The CPU's Pow is scalar. A power by a multiple of 1/4 is a product of squares and square roots."""
    x, exponent = u.src[0], u.src[1].uniform
    if not exponent or exponent in FAST_EXPONENTS or x.shape != u.shape:
        return None
    if not abs(exponent) <= LARGEST_EXPONENT or exponent * 4 % 1:
        return None
    if exponent % 1 and local_facts(x).low < 0 and may_be_infinite(x):
        raise Declined("its base may be -inf, whose power is a number and whose root is not")
    if exponent % 1 and exponent < 0 and local_facts(x).negative_zero:
        raise Declined("its base may be -0, whose root has the other sign")
    # Inverting first keeps each factor between 1 and the result, so none leaves the range before the result does.
    if exponent < 0 and not exponent % 1:
        return _product(1 / x, -exponent)
    return _product(x, exponent) if exponent > 0 else 1 / _product(x, -exponent)


@lower.regional_rule(Op.POW, types=[FLOAT32], since=8, pays=repays_passes, target=OrtCpu)
def square_by_multiplying(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, Mul squares twice as fast as Pow. A Pow before a mean stays, since it may be part of a fused norm."""
    x, is_square = u.src[0], u.src[1].uniform == 2
    if is_square and x.shape == u.shape and not any(reduced(v, "Mean") for v in users[u]):
        yield {u: x * x}


def _product(x: UOp, exponent: float) -> UOp:
    if exponent == 1:
        return x
    if exponent < 1:
        return _product(x.sqrt(), 2 * exponent)
    if exponent % 2:
        odd = exponent % 1 or 1
        return _product(x, exponent - odd) * _product(x, odd)
    return _product(x * x, exponent / 2)
