"""Add the details that were asked for to a report."""

from collections.abc import Mapping, Sequence

from shapeopt.ir.graph import Graph
from shapeopt.ir.printing import format_graph
from shapeopt.ir.trace import Firing, Refusal
from shapeopt.ir.uop import UOp
from shapeopt.report import why
from shapeopt.report.data import Report
from shapeopt.report.effects import effects
from shapeopt.report.request import Request
from shapeopt.report.selection import Selection


def explain(
    report: Report,
    request: Request,
    firings: Sequence[Firing],
    refusals: Mapping[tuple[str, UOp], Refusal],
    result: Graph,
) -> None:
    selection = Selection(request)
    if "rewrites" in request.show:
        report.rewrites = effects(f for f in firings if selection.has_rule(f.rule) and selection.has_any(f.origins))
    if "why" in request.show:
        standing = why.standing(refusals, firings, result)
        report.near_misses = why.near_misses(standing, selection)
        report.movement = why.movement(result, standing, selection)
    if "uops" in request.show:
        report.uops = format_graph(result)
