"""An Einsum as the views and the products that it stands for, which other rules and the runtime know better."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.args import Node
from shapeopt.ir.equations import einsum_labels
from shapeopt.ir.graph import Users
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.contraction import Factor, spellings
from shapeopt.passes.patterns.match import WIDE_FLOATS
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import recognize

MOST_OFFERED = 4


@recognize.regional_rule("Einsum", types=WIDE_FLOATS, exact=False)
def einsum_as_matmul(u: UOp, _: Users) -> Iterator[Proposal]:
    """An Einsum is MatMuls, Muls and sums between views, in the order that costs least."""
    if not all(x.is_typed and 0 not in x.shape for x in (u, *u.src)):
        return
    *terms, result = einsum_labels(u.arg_as(Node).given["equation"], [x.rank for x in u.src])
    if [len(term) for term in (*terms, result)] == [x.rank for x in (*u.src, u)]:
        for spelling in spellings(list(map(Factor.of, u.src, terms)), result)[:MOST_OFFERED]:
            yield {u: spelling}
