"""Firings, grouped by rule and by what they look like, and ordered by the traffic that they save."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from shapeopt.ir.args import Move, Type
from shapeopt.ir.graph import toposort
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.report.data import Box, Rewrite, RuleEffect
from shapeopt.report.labels import node_names, type_name
from shapeopt.rewrite.cost import traffic
from shapeopt.rewrite.trace import Firing

_LEAVES = {Op.CONST: "constant", Op.SIZES: "sizes"}


def effects(firings: Iterable[Firing]) -> list[RuleEffect]:
    alike: dict[str, dict[Hashable, list[Firing]]] = defaultdict(lambda: defaultdict(list))
    for firing in firings:
        alike[firing.rule][_spelling(firing.removed), _spelling(firing.added)].append(firing)
    found = []
    for rule, groups in alike.items():
        rewrites = sorted(map(_rewrite, groups.values()), key=lambda r: (r.before == r.after, _importance(r)))
        found.append(RuleEffect(rule, sum(r.count for r in rewrites), sum(r.bytes_saved for r in rewrites), rewrites))
    return sorted(found, key=_importance)


def _spelling(values: Iterable[UOp]) -> tuple[str, ...]:
    return tuple(name for u in values for name in operators(u))


def _importance(change: Rewrite | RuleEffect) -> tuple[int, int]:
    return -change.bytes_saved, -change.count


def _rewrite(firings: list[Firing]) -> Rewrite:
    savings = [sum(map(traffic, firing.removed)) - sum(map(traffic, firing.added)) for firing in firings]
    ranked = [firing for _, firing in sorted(zip(savings, firings), key=lambda pair: -pair[0])]
    best = ranked[0]
    before, after = _boxes(best.removed), _boxes(best.added)
    if before and not after:  # the result was there already
        after = [Box("constant" if best.removed[-1].is_constant else "input", type_name(best.result), [])]
    return Rewrite(len(firings), sum(savings), [node_names(firing.origins) for firing in ranked], before, after)


def _boxes(piece: Sequence[UOp]) -> list[Box]:
    """The operators of `piece`, each after what it reads."""
    inside = set(piece)

    def sources(u: UOp) -> list[UOp]:
        return [source for source in u.src if source.op is not Op.ABSENT] if u in inside else []

    boxes: list[Box] = []
    position: dict[UOp, int] = {}
    for u in toposort(piece, sources=sources):
        reads = [position[source] for source in sources(u)]
        for operator, type in _stages(u) if u in inside else [(_LEAVES.get(u.op, "input"), u.type)]:
            boxes.append(Box(operator, type_name(type), reads))
            reads = [len(boxes) - 1]
        position[u] = len(boxes) - 1
    return boxes


def _stages(u: UOp) -> list[tuple[str, Type]]:
    if isinstance(u.arg, Move) and u.arg.steps:
        return [(step.operator, Type(u.dtype, step.shape)) for step in u.arg.steps]
    return [(f"{name}", u.type) for name in operators(u) or [_LEAVES.get(u.op, u.op.value)]]
