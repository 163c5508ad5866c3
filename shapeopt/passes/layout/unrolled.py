"""The same work on every slice, as an exporter unrolls a Python loop, is done once for all of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import groupby

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp, concat
from shapeopt.passes.patterns.batching import (
    BATCHERS,
    batched,
    evenly_spaced,
    joined_along,
    moved_axis,
    room,
    stacked,
    turn_of,
)
from shapeopt.passes.patterns.linear import Linear
from shapeopt.rewrite.cost import LAUNCH, cost, elements, traffic
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import layout

FEWEST_TURNS = 4
MOST_WORK_LEFT = 0.75  # otherwise arithmetic takes the time, and one slice at a time is kinder to the cache
CACHED_LAUNCH = 3 * LAUNCH
LARGEST_STACKED = 4095  # weights; a runtime packs and quantizes a larger matrix only while it is on its own

Turns = tuple[UOp, ...]  # what one value of the unrolled loop is in each turn


@layout.regional_rule(Op.VIEW)
def batch_work_on_slices(u: UOp, users: Users) -> Iterator[Proposal]:
    """Slices that all go through the same operators do so together, and are cut apart afterwards."""
    if len(users[u.src[0]]) < FEWEST_TURNS or u.is_constant or (key := (Turns, u.src[0], u.type)) in users.tried:
        return
    users.tried.add(key)
    for slices in _slicings(u, users):
        if stacks := _stacks_after(slices, users):
            inner = {x for turns in stacks for x in turns}
            read = [turns for turns in stacks if users.exits(turns, inner)]
            proposal = {x: turn_of(stacks[turns], index) for turns in read for index, x in enumerate(turns)}
            freed = {x for each in inner for x in each.src if x.op is Op.VIEW and not users.exits([x], inner)}
            if _pays(proposal.values(), inner | freed, users):
                yield proposal


@layout.regional_rule(Op.CONCAT)
def batch_joined_work(u: UOp, users: Users) -> Iterator[Proposal]:
    """The parts of a Concat that are computed alike, each from its own value or weights, are computed together."""
    if len(u.src) < FEWEST_TURNS or u.is_constant:
        return
    axis, parts, replaced = u.attrs["axis"], [], {u}
    for _, group in groupby(u.src, _signature):
        run = tuple(group)
        region = _region_before(run, users) if len(run) >= FEWEST_TURNS else []
        if any(turns[0].op is not Op.VIEW for turns in region) and (stack := _stack_of(region, replaced)):
            parts.append(joined_along(stack, axis))
        else:
            parts += run
    if len(replaced) > 1 and _pays([whole := concat(parts, axis)], replaced, users):
        yield {u: whole}


def _signature(u: UOp) -> Hashable:
    return u.op, u.arg, u.type, len(u.src)


def _sources(turns: Turns) -> list[Turns]:
    return list(zip(*(u.src for u in turns)))


def _is_shared(turns: Turns) -> bool:
    return len(set(turns)) == 1


def _pays(results: Collection[UOp], replaced: Collection[UOp], users: Users) -> bool:
    made = toposort(results, sources=lambda u: () if u in users else u.src)
    return sum(_time(u) for u in made if u not in users) <= MOST_WORK_LEFT * sum(map(_time, replaced))


def _time(u: UOp) -> int:
    """One turn's values stay in the cache, where a kernel moves more in the time that it takes to start."""
    return cost(u) + CACHED_LAUNCH * bool(cost(u) and traffic(u))


def _slicings(u: UOp, users: Users) -> list[Turns]:
    """The views of the source of `u` that differ only in where they start, and those of them that are read alike."""
    groups: dict[Hashable, list[UOp]] = defaultdict(list)
    views = (x for x in users[u.src[0]] if x.op is Op.VIEW and x.type == u.type)
    for x in sorted(views, key=lambda x: dim.generic(x.arg_as(Move).view.offset)):
        subs = x.arg_as(Move).view.subs
        groups[subs].append(x)
        groups[subs, frozenset(_role(reader, x) for reader in users[x])].append(x)
    return [*dict.fromkeys(tuple(group) for group in groups.values() if len(group) >= FEWEST_TURNS)]


def _role(reader: UOp, x: UOp) -> Hashable:
    """What `reader` does with `x`, and with which constants."""
    return _signature(reader), *(source if source.is_constant else source is x for source in reader.src)


def _stacks_after(slices: Turns, users: Users) -> dict[Turns, UOp]:
    """The stacks of all that is computed from `slices`, from slices like them, and from shared values."""
    if not (first := evenly_spaced(slices)):
        return {}
    stacks, pending, fits = {slices: first}, [slices], room(slices[:1], len(slices))
    for turns in pending:
        for readers in _readers(turns, users):
            if readers in stacks or not fits(readers[0]):
                continue
            sources = _sources(readers)
            given = [stacks.get(each) or (None if _is_shared(each) else evenly_spaced(each)) for each in sources]
            is_known = all(stack or _is_shared(each) for stack, each in zip(given, sources))
            if is_known and (stack := batched(readers[0], given, len(slices))):
                stacks[readers] = stack
                pending.append(readers)
    del stacks[slices]
    return stacks if any(turns[0].op is not Op.VIEW for turns in stacks) else {}


def _readers(turns: Turns, users: Users) -> Iterator[Turns]:
    """For each reader of the first turn, those of the others that do the same with the same constants."""
    by_role = [{_role(reader, x): reader for reader in users[x] if reader.op in BATCHERS} for x in turns]
    shared = (key for key in by_role[0] if all(key in each for each in by_role))
    return (readers for key in shared if len(set(readers := tuple(each[key] for each in by_role))) == len(turns))


def _region_before(last: Turns, users: Users) -> list[Turns]:
    """The work that is alike in each turn and that only `last` needs, from there upwards."""
    region: list[Turns] = []
    readers = Counter([last])

    def join(turns: Turns) -> None:
        is_private = all(len(users[x]) == readers[turns] and not users.escapes(x) for x in turns)
        is_alike = is_private and len(set(map(_signature, turns))) == 1 and len(set(turns)) == len(turns)
        if is_alike and turns[0].op in BATCHERS and not turns[0].is_constant:
            region.append(turns)

    join(last)
    for turns in region:
        for source in dict.fromkeys(_sources(turns)):
            readers[source] += 1
            join(source)
    return region


def _stack_of(region: Sequence[Turns], replaced: set[UOp]) -> UOp | None:
    """The stack of the region's result. The values that it is computed without are added to `replaced`."""
    count, inside = len(region[0]), set(region)
    edge = [x[0] for turns in region for x in _sources(turns) if x not in inside and not _is_shared(x)]
    stacks: dict[Turns, UOp] = {}
    fits = room([region[0][0], *edge], count)
    for turns in reversed(region):
        if fits(turns[0]) and (stack := _side_by_side(turns) or _batched(turns, stacks)):
            stacks[turns] = stack
    reached = [region[0]] if region[0] in stacks else []
    for turns in reached:
        replaced.update(turns)
        reached += (source for source in _sources(turns) if source in stacks and source not in reached)
    return stacks.get(region[0])


def _batched(turns: Turns, stacks: dict[Turns, UOp]) -> UOp | None:
    given: list[UOp | None] = []
    for source in _sources(turns):
        first, is_shared = source[0], _is_shared(source)
        is_weight = first.is_constant and elements(first) > LARGEST_STACKED
        if not is_shared and (is_weight or any(x.type != first.type for x in source) or first.op is Op.ABSENT):
            return None
        given.append(None if is_shared else stacks.get(source) or stacked(source))
    return batched(turns[0], given, len(turns))


def _side_by_side(turns: Turns) -> UOp | None:
    """Layers that read one value with weights of their own are one wider layer."""
    linears = [linear for u in turns if (linear := Linear.of(u))]
    is_dense = len(linears) == len(turns) and linears[0].groups == 1 and turns[0].op is not Op.CONV_TRANSPOSE
    if not is_dense or len({linear.x for linear in linears}) > 1:
        return None
    shape, axis = turns[0].shape, linears[0].axis
    wide = Linear.side_by_side(linears).build()
    return moved_axis(wide.reshape((*shape[:axis], len(turns), *shape[axis:])), axis, 0)
