"""Convolutions of one value as one."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.args import Conv
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.siblings import merged, siblings_of
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.target import OrtCpu


@lower.regional_rule(Op.CONV, exact=False, target=OrtCpu)
def merge_sibling_convolutions(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, each Conv of a sequence first copies out its windows. Those with equal windows share one copy."""
    x, conv = u.src[0], u.arg_as(Conv)
    if u.rank != 3 or conv.group != 1 or conv.window.kernel == (1,) or x.is_constant:
        return
    if len(linears := siblings_of(u, users)) > 1:
        yield merged(linears)
