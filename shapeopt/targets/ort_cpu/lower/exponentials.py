"""Activations whose kernels take one element at a time, as passes of the vectorized Exp and plain arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.graph import Users
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.formula import match
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import AnyCpu

SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


@lower.regional_rule("Mish", Op.MUL, types=[FLOAT32], since=8, pays=repays_passes, exact=False, target=AnyCpu)
def mish_from_one_exp(u: UOp, users: Users, target: AnyCpu) -> Iterator[Proposal]:
    """The CPU's Softplus is scalar. Mish is `x * n / (2 - n)`, with `n = p * (2 - p)` and `p = Sigmoid(x)`."""
    found = u.src if u.op is Op.MAP else match(u, lambda x: x * x.map("Softplus").apply(Op.TANH))
    if not found:
        return
    (x,) = found
    # The Sigmoid kernel loses small results, so an Exp makes those. All stays within 0 and 2, as a quantizer needs.
    if target.has_fast_sigmoid:
        p = x.apply(Op.CLIP, u.arena.absent, 0).exp() * abs(x).apply(Op.SIGMOID)
    else:
        small = (-abs(x)).exp()
        p = small.apply(Op.MAX, x.apply(Op.HARD_SIGMOID, alpha=1.0, beta=1.0)) / (small + 1)  # 1 + x is below e^x
    n = p * (2 - p)
    yield {u: x * (n / (2 - n))}


@lower.rule("Elu", "Selu", "Celu", types=[FLOAT32], since=8, pays=repays_passes, exact=False, target=AnyCpu)
def elu_from_exp(u: UOp) -> UOp | None:
    """The CPU's Elu, Selu and Celu are scalar. Elu is `Max(x, Exp(Min(x, 0)) - 1)`, and the others scale that."""
    kind, x = opaque_type(u), u.src[0]
    alpha = u.attrs.get("alpha", SELU_ALPHA if kind == "Selu" else 1.0)
    if kind == "Celu" and alpha != 1:
        return None  # two more passes would use up the gain
    # It cancels near 0, as those kernels do: they too take 1 from an Exp.
    elu = x.apply(Op.MAX, x.apply(Op.CLIP, u.arena.absent, 0).exp() - 1)
    elu = elu if alpha == 1 else elu.apply(Op.LEAKY_RELU, alpha=alpha)
    return elu * u.attrs.get("gamma", SELU_GAMMA) if kind == "Selu" else elu
