"""Activations in the spellings whose loops are vectorized in WebAssembly."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.graph import Users
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import FLOAT32, LEAVES, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.formula import match
from shapeopt.passes.simplify.clamps import clamp_of
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import fuse, lower
from shapeopt.targets.cpu import CPU, computes, repays_passes
from shapeopt.targets.web.target import Web


# It comes last, since a Conv that is rewritten leaves its activation on its own.
@fuse.regional_rule(
    Op.RELU, Op.LEAKY_RELU, Op.CLIP, types=[FLOAT32], since=8, pays=computes(CPU.least_for_change), target=Web
)
def activate_out_of_place(u: UOp, users: Users) -> Iterator[Proposal]:
    """In WebAssembly an activation that overwrites its operand is a scalar loop. Max, Min and PRelu never do that."""
    x = u.src[0]
    is_in_place = x.op not in LEAVES and users.only(x) and not users.escapes(u)
    if not is_in_place or _takes_on_activation(x, users) or any(op_type(y) == "QuantizeLinear" for y in users[u]):
        return
    if u.op is Op.LEAKY_RELU:
        yield {u: x.apply(Op.MAP, u.attrs.get("alpha", 0.01), op_type="PRelu")}
    elif clamp := clamp_of(u):
        above = x.apply(Op.MAX, clamp.low)
        yield {u: above if u.op is Op.RELU else above.apply(Op.MIN, clamp.high)}


def _takes_on_activation(u: UOp, users: Users) -> bool:
    """Whether onnxruntime fuses one into `u`: a Conv, or the Add of an image to a Conv's."""
    is_residual = u.op is Op.ADD and u.rank == 4 and u.src[0].shape == u.src[1].shape
    return any(op_type(x) == "Conv" and users.only(x) for x in (u.src if is_residual else [u]))


@lower.rule(Op.MUL, types=[FLOAT32], since=8, pays=repays_passes, exact=False, keeps_zeros=False, target=Web)
def swish_from_tanh(u: UOp) -> UOp | None:
    """In WebAssembly Tanh is faster than Sigmoid. `x * Sigmoid(x)` is `h * (Tanh(h) + 1)`, with `h = x / 2`."""
    if not (found := match(u, lambda x: x * x.apply(Op.SIGMOID))):
        return None
    half = found[0] * 0.5
    # It cancels far below 0, as the Sigmoid kernel does: that too adds a half to an odd function.
    return half * (half.apply(Op.TANH) + 1)
