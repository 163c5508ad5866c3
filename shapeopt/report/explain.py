"""Add the details that were asked for to a report."""

from collections.abc import Mapping, Sequence
from typing import Any

from shapeopt.errors import BadInput
from shapeopt.ir.graph import Graph
from shapeopt.ir.printing import format_graph
from shapeopt.ir.uop import UOp
from shapeopt.report import why
from shapeopt.report.data import Report
from shapeopt.report.effects import effects
from shapeopt.report.request import Request
from shapeopt.report.selection import Selection
from shapeopt.rewrite.trace import Firing, Refusal
from shapeopt.schedule.listing import kernel_listing
from shapeopt.schedule.policy import POLICIES, Fused, Policy

_DETAILS = ("rewrites", "why", "kernels", "uops")


def explain(
    report: Report,
    request: Request,
    firings: Sequence[Firing],
    refusals: Mapping[tuple[str, UOp], Refusal],
    result: Graph,
) -> None:
    if unknown := set(request.show).difference(_DETAILS):
        raise BadInput(f"cannot show {min(unknown)!r}; choose from {', '.join(_DETAILS)}")
    selection = Selection(request)
    if "rewrites" in request.show:
        report.rewrites = effects(f for f in firings if selection.has_rule(f.rule) and selection.has_any(f.origins))
    if "why" in request.show:
        standing = why.standing(refusals, firings, result)
        report.near_misses = why.near_misses(standing, selection)
        report.movement = why.movement(result, standing, selection)
        report.lost_sizes = why.lost_sizes(result, selection)
    if "kernels" in request.show:
        report.kernels = [each for each in kernel_listing(result, _policy(request)) if selection.has_name(each.nodes)]
    if "uops" in request.show:
        report.uops = format_graph(result)


def _policy(request: Request) -> Policy:
    if request.kernel_policy not in POLICIES:
        raise BadInput(f"unknown policy {request.kernel_policy!r}; choose from {', '.join(POLICIES)}")
    given = {"level": request.fuse_level, "most_buffers": request.fuse_buffers, "ratio": request.fuse_ratio}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return Fused(**settings) if settings else POLICIES[request.kernel_policy]
