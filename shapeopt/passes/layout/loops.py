"""Only what depends on the turn before has to be in a loop."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.graph import Graph, Users, toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.hoisting import Hoisting
from shapeopt.passes.patterns.recurrence import Recurrence
from shapeopt.rewrite.cost import LAUNCH, cost
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import layout

MOST_WORK_LEFT = 0.9  # in each turn


@layout.regional_rule(Op.NODE, since=11)
def move_work_out_of_loop(u: UOp, users: Users) -> Iterator[Proposal]:
    """A Loop or a Scan keeps only its recurrence, and goes if it has none. Collected sequences become scan outputs."""
    if not (loop := Recurrence.of(u, users)):
        return
    hoisting = Hoisting(loop)
    proposal = hoisting.without({}, {})
    has_sequence = any(output.type.dtype is None for output in loop.body.outputs[1:])
    if proposal and (has_sequence or _work(hoisting.body) <= MOST_WORK_LEFT * _work(loop.body)):
        yield proposal


def _work(body: Graph | None) -> int:
    """A value that is handed out twice takes an Identity."""
    return sum(map(cost, toposort(body.outputs))) + LAUNCH * (len(body.outputs) - len({*body.outputs})) if body else 0
