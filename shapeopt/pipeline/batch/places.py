"""Find where each value holds the samples.

A batch of 1 leaves no trace, so a Reshape may have put it in any of several axes. Each operator allows some places of
its sources and its result together, and those constraints are propagated until one place is left for each value.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shapeopt.ir import dim, steps
from shapeopt.ir.args import Move, Node
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import Graph, Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.batch.independent_axes import Links, operator_links, output_axis, step_links

MIXES = "mixes the samples of a batch"


class Place(NamedTuple):
    """An axis of size `outer * batch * inner`."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1

    def size(self, batch: Dim) -> Dim:
        return self.outer * batch * self.inner

    def shape(self, shape: Shape, batch: Dim) -> Shape:
        return (*shape[: self.axis], self.size(batch), *shape[self.axis + 1 :])


class SamplesLost(Exception):
    """The samples cannot be followed through a value."""

    def __init__(self, u: UOp, reason: str) -> None:
        origin = next(iter(u.origins), None)
        if origin and origin.name:
            super().__init__(f"the {origin.op_type} node {origin.name!r} {reason}")
        else:
            made = f"that makes {u.name!r}" if u.name else f"that reads {u.src[0].name!r}" if u.src else ""
            super().__init__(f"the {origin.op_type if origin else 'node'} {made} {reason}")


Option = dict[UOp, Place]  # for a value and its sources


def find_places(
    graph: Graph, inputs: Mapping[UOp, Sequence[Place]], outputs: Sequence[UOp], batch: int
) -> dict[UOp, Place]:
    """A place for each value that depends on `inputs`, which have some to choose from. Views have one step."""
    places = {u: list(choices) for u, choices in inputs.items()}
    options: dict[UOp, list[Option]] = {}
    for u in graph.order:
        if any(source in places for source in u.src):
            options[u] = list(_options(u, places, batch))
            if u in outputs:
                options[u] = [option for option in options[u] if _is_joinable(option[u], batch)]
            if not options[u]:
                raise SamplesLost(u, MIXES)
            places[u] = list(dict.fromkeys(option[u] for option in options[u]))
    users = Users(graph)
    _propagate(options, places, options, users)
    for u in places:
        if len(places[u]) > 1:
            places[u] = [min(places[u], key=lambda place: (place.outer != 1, place.inner != 1, place.axis))]
            _propagate([u, *users[u]], places, options, users)
    return {u: place for u, (place,) in places.items()}


def _propagate(
    start: Iterable[UOp], places: dict[UOp, list[Place]], options: dict[UOp, list[Option]], users: Users
) -> None:
    """Drop each option that needs a place which is gone, and each place that an operator has no option for."""
    waiting = dict.fromkeys(start)
    while waiting:
        if (u := waiting.popitem()[0]) not in options:
            continue
        options[u] = [option for option in options[u] if all(place in places[x] for x, place in option.items())]
        if not options[u]:
            raise SamplesLost(u, MIXES)
        for x in options[u][0]:
            if len(left := [p for p in places[x] if any(option[x] == p for option in options[u])]) < len(places[x]):
                places[x] = left
                waiting |= dict.fromkeys([x, *users[x]])


def _is_joinable(place: Place, batch: int) -> bool:
    """Whether an output is its samples, one after the other along an axis."""
    return place.outer == 1 and (batch == 1 or isinstance(place.inner, int))


def _options(u: UOp, places: Mapping[UOp, list[Place]], batch: int) -> Iterator[Option]:
    first = u.src[0]
    if u.op is Op.PICK and isinstance(u.arg, int):
        for place in places[first]:
            own = place._replace(axis=output_axis(first.arg_as(Node), u.arg, place.axis))
            if _fits(u, own, batch):
                yield {first: place, u: own}
    elif isinstance(u.arg, Move) and isinstance(step := u.arg.steps[0], steps.Reshape):
        yield from ({first: old, u: new} for old in places[first] for new in _reshaped(old, step, batch))
    elif isinstance(u.arg, Move):
        yield from _linked(u, [step_links(u.arg.steps[0])], places, batch)
    elif (links := operator_links(u)) is not None:
        yield from _linked(u, links, places, batch)
    else:
        raise SamplesLost(u, "is not known to keep the samples of a batch apart")


def _reshaped(old: Place, step: steps.Reshape, batch: int) -> Iterator[Place]:
    """The samples stay as far apart in memory."""
    stride = old.inner * dim.product(step.source[old.axis + 1 :])
    for axis, size in enumerate(step.target):
        inner = dim.divide(stride, dim.product(step.target[axis + 1 :]))
        if inner and (outer := dim.divide(size, batch * inner)):
            yield Place(axis, outer, inner)


def _linked(u: UOp, links: Sequence[Links], places: Mapping[UOp, list[Place]], batch: int) -> Iterator[Option]:
    """All sources must carry their samples to one place of the result."""
    reaching = [
        (x, {place._replace(axis=link[place.axis]): place for place in places[x] if place.axis in link})
        for x, link in zip(u.src, links)
        if x in places
    ]
    has_picks = isinstance(u.arg, Node) and len(u.arg.outputs) > 1
    for place in reaching[0][1]:
        option = {x: reached[place] for x, reached in reaching if place in reached}
        is_agreed = all(place in reached and reached[place] == option[x] for x, reached in reaching)
        if is_agreed and (has_picks or _fits(u, place, batch)):
            yield option | {u: place}


def _fits(u: UOp, place: Place, batch: int) -> bool:
    return (u.type.shape or ())[place.axis :][:1] == (place.size(batch),)
