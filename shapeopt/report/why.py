"""What is still in the result that one might expect to be gone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from shapeopt.ir.args import Move, Node
from shapeopt.ir.graph import Graph, Users
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp, origins_of
from shapeopt.report.data import LostSizes, Movement, NearMiss
from shapeopt.report.labels import node_names, type_name
from shapeopt.report.selection import Selection
from shapeopt.report.wording import some
from shapeopt.rewrite.cost import traffic
from shapeopt.rewrite.trace import Firing, Refusal

_COPIES = {
    *("Transpose", "Expand", "Tile", "Slice", "Split", "Concat", "Pad", "Resize", "DepthToSpace", "SpaceToDepth"),
    *("Gather", "GatherElements", "GatherND", "ScatterND"),
}

Standing = list[tuple[UOp, Refusal]]


def standing(refusals: Mapping[tuple[str, UOp], Refusal], firings: Sequence[Firing], result: Graph) -> Standing:
    """The refusals whose nodes are still there, each with the UOp that they are now."""
    alive = [u for graph in result.nested() for u in graph.order]
    heirs = {(u.op, origin): u for u in alive for origin in u.origins if origin.name}
    survivors, fired = set(alive), {(firing.rule, origin) for firing in firings for origin in firing.origins}
    found = []
    for (rule, root), refusal in refusals.items():
        if root in survivors:
            found.append((root, refusal))
        elif refusal.origins and all((root.op, o) in heirs and (rule, o) not in fired for o in refusal.origins):
            found.append((heirs[root.op, refusal.origins[0]], refusal))
    return found


def near_misses(refusals: Standing, selection: Selection) -> list[NearMiss]:
    """One for each rule and reason, the costliest first."""
    groups: dict[tuple[str, str], dict[UOp, None]] = defaultdict(dict)
    for u, refusal in refusals:
        if selection.has_rule(refusal.rule) and selection.has_any(u.origins):
            groups[refusal.rule, refusal.reason][u] = None
    ranked = sorted(groups, key=lambda key: -sum(map(traffic, groups[key])))
    return [NearMiss(rule, reason, _names(groups[rule, reason])) for rule, reason in ranked]


def movement(result: Graph, refusals: Standing, selection: Selection) -> list[Movement]:
    """The operators that only copy, grouped by what stands around them, the costliest first."""
    reasons = {u: f"{refusal.rule}: {refusal.reason}" for u, refusal in refusals}
    groups: dict[tuple[str, str], list[UOp]] = defaultdict(list)
    for graph in result.nested():
        users = Users(graph)
        for u in graph.order:
            if _COPIES.intersection(operators(u)) and traffic(u) and selection.has_any(u.origins):
                groups[", ".join(operators(u)), reasons.get(u) or _surroundings(u, users)].append(u)
    found = []
    for (spelling, reason), copies in groups.items():
        copies.sort(key=traffic, reverse=True)
        source, target = type_name(copies[0].src[0].type), type_name(copies[0].type)
        moved = sum(map(traffic, copies))
        found.append(Movement(spelling, source, target, reason, len(copies), moved, _names(copies)))
    return sorted(found, key=lambda copy: -copy.bytes_moved)


def lost_sizes(result: Graph, selection: Selection) -> list[LostSizes]:
    """The operators whose results have a size, or a rank, that does not follow from their sources'."""
    groups: dict[str, dict[UOp, UOp]] = defaultdict(dict)
    for graph in result.nested():
        arising = {reading.value for reading in graph.unknowns.values()}
        for u in graph.order:
            maker = u.src[0] if u.op is Op.PICK else u
            is_rank_lost = u.type.dtype is not None and u.type.shape is None and not any(map(_lacks_rank, maker.src))
            if (u in arising or is_rank_lost) and isinstance(maker.arg, Node) and selection.has_any(maker.origins):
                groups[maker.arg.op_type].setdefault(maker, u)
    return [LostSizes(name, _names(made), type_name(next(iter(made.values())).type)) for name, made in groups.items()]


def _lacks_rank(u: UOp) -> bool:
    return u.type.shape is None


def _surroundings(u: UOp, users: Users) -> str:
    readers = sorted({_kind(user) for user in users[u]}) + ["an output"] * users.escapes(u)
    return f"between {_kind(u.src[0])} and {some(readers)}"


def _kind(u: UOp) -> str:
    if u.op is Op.PICK:
        return _kind(u.src[0])
    if isinstance(u.arg, Move):
        return "another view"
    return f"{operators(u)[0]}" if operators(u) else "an input" if u.op is Op.PARAM else "a constant"


def _names(values: Iterable[UOp]) -> list[str]:
    return node_names(origins_of(values))
