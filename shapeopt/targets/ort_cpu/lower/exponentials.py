"""Activations whose kernels take one element at a time, as passes of the vectorized Exp and plain arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import either_order, map_type
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.elementwise import is_worth_passes
from shapeopt.targets.ort_cpu.target import OrtCpu

SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


@lower.rule(Op.MAP, Op.MUL, exact=False, target=OrtCpu)
def mish_from_one_exp(u: UOp) -> UOp | None:
    """The CPU's Softplus is scalar. Mish is `x * n / (2 - n)`, with `n = p * (2 - p)` and `p = Sigmoid(x)`."""
    if not (x := _mish_operand(u)) or not is_worth_passes(u):
        return None
    # The Sigmoid kernel loses small results, so an Exp makes those. All stays within 0 and 2, as a quantizer needs.
    p = x.apply(Op.CLIP, u.arena.absent, 0).exp() * abs(x).apply(Op.SIGMOID)
    n = p * (2 - p)
    return x * (n / (2 - n))


def _mish_operand(u: UOp) -> UOp | None:
    for x, gate in either_order(u, Op.MUL):
        if gate.op is Op.TANH and map_type(gate.src[0]) == "Softplus" and gate.src[0].src[0] is x:
            return x
    return u.src[0] if map_type(u) == "Mish" else None


# Regional, so that it comes after Mish has been taken.
@lower.regional_rule(Op.MAP, exact=False, must_pay=False, target=OrtCpu, uncovers=True)
def softplus_from_exp_and_log(u: UOp, users: Users) -> Iterator[Proposal]:
    """The CPU's Softplus is scalar. It is `Relu(x) + log(1 + e^-|x|)`, plus what the sum with 1 rounds away."""
    if map_type(u) == "Softplus" and is_worth_passes(u):
        x = u.src[0]
        small = x.apply(Op.ABS).apply(Op.NEG).apply(Op.EXP)
        total = small.apply(Op.ADD, 1)
        lost = small.apply(Op.SUB, total.apply(Op.SUB, 1))
        yield {u: total.apply(Op.LOG).apply(Op.ADD, lost).apply(Op.ADD, x.apply(Op.RELU))}


@lower.rule(Op.MAP, exact=False, target=OrtCpu, uncovers=True)
def elu_from_exp(u: UOp) -> UOp | None:
    """The CPU's Elu, Selu and Celu are scalar. Elu is `Max(x, Exp(Min(x, 0)) - 1)`, and the others scale that."""
    kind, x = map_type(u), u.src[0]
    if kind not in ("Elu", "Selu", "Celu") or not is_worth_passes(u):
        return None
    alpha = u.attrs.get("alpha", SELU_ALPHA if kind == "Selu" else 1.0)
    if kind == "Celu" and alpha != 1:
        return None  # two more passes would use up the gain
    # It cancels near 0, as those kernels do: they too take 1 from an Exp.
    elu = x.apply(Op.MAX, x.apply(Op.CLIP, u.arena.absent, 0).apply(Op.EXP).apply(Op.SUB, 1))
    elu = elu if alpha == 1 else elu.apply(Op.LEAKY_RELU, alpha=alpha)
    return elu.apply(Op.MUL, u.attrs.get("gamma", SELU_GAMMA)) if kind == "Selu" else elu
