"""Find where each value holds the samples.

A batch of 1 leaves no trace, so a Reshape may have put it in any of several axes. Each operator allows some places of
its sources and its result together. Of the places that all operators allow, the plainest are taken.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from shapeopt.ir import dim, steps
from shapeopt.ir.args import Node, Reduce
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.batch import bodies
from shapeopt.pipeline.batch.independent_axes import Links, operator_links, output_axis, reshape_of
from shapeopt.pipeline.batch.solver import Contradiction, Solver

MIXES = "mixes the samples of a batch"
NOT_KNOWN = "is not known to keep the samples of a batch apart"
RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")


class Place(NamedTuple):
    """An axis of size `outer * batch * inner`."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1

    @property
    def is_whole_axis(self) -> bool:
        return self.outer == self.inner == 1

    def size(self, batch: Dim) -> Dim:
        return self.outer * batch * self.inner

    def shape(self, shape: Shape, batch: Dim) -> Shape:
        return (*shape[: self.axis], self.size(batch), *shape[self.axis + 1 :])

    def stride(self, shape: Shape) -> Dim:
        """How far apart the samples are in memory."""
        return self.inner * dim.product(shape[self.axis + 1 :])


class SamplesLost(Exception):
    """The samples cannot be followed through a value."""

    def __init__(self, u: UOp, reason: str) -> None:
        origin = next(iter(u.origins or (u.src[0].origins if u.op is Op.PICK else ())), None)
        if origin and origin.name:
            super().__init__(f"the {origin.op_type} node {origin.name!r} {reason}")
        else:
            made = f"that makes {u.name!r}" if u.name else f"that reads {u.src[0].name!r}" if u.src else ""
            super().__init__(f"the {origin.op_type if origin else 'node'} {made} {reason}")


Option = dict[UOp, Place]  # for a value and its sources
Constraint = tuple[UOp, list[Option]]  # what a node allows


def find_places(
    graph: Graph, inputs: Mapping[UOp, Sequence[Place]], outputs: Sequence[UOp], batch: int
) -> dict[UOp, Place]:
    """A place for each value that depends on `inputs`, which have some to choose from. Views have one step.

    Each of `outputs` must be its samples, one after the other along an axis.
    """
    places = {u: list(choices) for u, choices in inputs.items()}
    constraints = _constraints(graph, places, outputs, batch)
    try:
        solver = Solver(places, [options for _, options in constraints])
        reshapes = [(index, u) for index, (u, _) in enumerate(constraints) if reshape_of(u)]
        for index, u in reshapes:
            solver.wish_option(index, partial(_copies_nothing, u))
        for u in (*(u for u in outputs if u in places), *places):
            solver.wish_value(u, lambda place: place.is_whole_axis)
        for index, u in reshapes:
            solver.wish_option(index, partial(_stays_on_its_axis, u))
        # A state is handed back as it came.
        by_shape = {u.shape: solver.settle(u) for u in inputs}
        for u in outputs:
            if u in places and u.shape in by_shape:
                solver.wish_value(u, by_shape[u.shape].__eq__)
        for u in places:
            solver.wish_value(u, lambda place: place.outer == 1)
        return {u: solver.settle(u) for u in places}
    except Contradiction as error:
        raise SamplesLost(constraints[error.constraint][0], MIXES) from None


def _constraints(graph: Graph, places: dict[UOp, list[Place]], outputs: Sequence[UOp], batch: int) -> list[Constraint]:
    """Also gives `places` those that each value may have, as far as its sources tell."""
    sampled, values = bodies.dependents(graph, places), list(bodies.all_values(graph))
    wires = [(u, wire) for u in values for wire in bodies.wires(u) if wire.source in sampled]
    constraints: list[Constraint] = []
    for u in values:
        if not sampled.isdisjoint(bodies.deciders(u)):
            raise SamplesLost(u, "may take another course for each sample")
        if u not in sampled:
            if isinstance(u.arg, Node) and u.arg.op_type in RANDOM:
                raise SamplesLost(u, "would give all samples the same random numbers")
        elif u.op is Op.PARAM or bodies.control_flow(u):
            given = (p for _, w in wires if w.target is u and w.source in places for _, p in _carried(w, places))
            places.setdefault(u, list(dict.fromkeys([*_along_each_axis(u.type.shape or (), batch), *given])))
        else:
            constraints.append((u, options := _options(u, places, batch)))
            places[u] = sorted({option[u]: None for option in options}, key=lambda place: place.axis)
        if u in sampled and u in outputs:
            places[u] = [place for place in places[u] if _is_joinable(place, batch)]
        if u in sampled and not places[u]:
            node = next((node for node, wire in wires if wire.target is u), None)
            raise SamplesLost(node or u, NOT_KNOWN if node else MIXES)
    for u, wire in wires:
        options = [{wire.source: a, wire.target: b} for a, b in _carried(wire, places) if _fits(wire.target, b, batch)]
        if not options:
            raise SamplesLost(u, NOT_KNOWN)
        constraints.append((u, options))
    return constraints


def _carried(wire: bodies.Wire, places: Mapping[UOp, list[Place]]) -> list[tuple[Place, Place]]:
    return [(p, p._replace(axis=wire.links[p.axis])) for p in places[wire.source] if p.axis in wire.links]


def _along_each_axis(shape: Shape, batch: int) -> list[Place]:
    return [Place(axis, 1, inner) for axis, size in enumerate(shape) if (inner := dim.divide(size, batch))]


def _is_joinable(place: Place, batch: int) -> bool:
    return place.outer == 1 and (batch == 1 or isinstance(place.inner, int))


def _copies_nothing(reshape: UOp, option: Option) -> bool:
    return option[reshape].stride(reshape.shape) == option[reshape.src[0]].stride(reshape.src[0].shape)


def _stays_on_its_axis(reshape: UOp, option: Option) -> bool:
    """A Squeeze, an Unsqueeze and a reduction say which axes of size 1 come or go, and a Reshape that changes none."""
    x, read = reshape.src[0], reshape.as_read
    old, new = list(range(x.rank)), list(range(reshape.rank))
    longer = max(old, new, key=len)
    if read and read.op_type in ("Squeeze", "Unsqueeze"):
        axes = read.attrs.get("axes") or [a for _, c in (read.operands or ())[1:] if c for a in c.dims or ()]
    else:
        axes = x.arg.axes if isinstance(x.arg, Reduce) and not read else ()
    for axis in {axis % len(longer) for axis in axes}:
        longer.remove(axis)
    if [x.shape[axis] for axis in old] != [reshape.shape[axis] for axis in new] or not option[x].is_whole_axis:
        return True
    return (option[x].axis, option[reshape].axis) in zip(old, new)


def _options(u: UOp, places: Mapping[UOp, list[Place]], batch: int) -> list[Option]:
    first = u.src[0]
    if step := reshape_of(u):
        return [{first: old, u: new} for old in places[first] for new in _reshaped(old, step, batch)]
    if u.op is Op.PICK and isinstance(index := u.arg, int):
        node = first.arg_as(Node)
        options = [{first: p, u: p._replace(axis=output_axis(node, index, p.axis))} for p in places[first]]
    elif (links := operator_links(u)) is not None:
        options = list(_linked(u, links, places))
    else:
        raise SamplesLost(u, NOT_KNOWN)
    if isinstance(u.arg, Node) and len(u.arg.outputs) > 1:
        return options
    if options and not any(_fits(u, option[u], batch) for option in options) and u.op in (Op.NODE, Op.PICK):
        raise SamplesLost(u, NOT_KNOWN)
    return [option for option in options if _fits(u, option[u], batch)]


def _reshaped(old: Place, step: steps.Reshape, batch: int) -> list[Place]:
    """The samples stay as far apart in memory. For one sample, a Reshape may also stand for a Transpose."""
    found = _along_each_axis(step.target, 1) if batch == 1 else []
    for axis, size in enumerate(step.target):
        inner = dim.divide(old.stride(step.source), dim.product(step.target[axis + 1 :]))
        if inner and (outer := dim.divide(size, batch * inner)):
            found.append(Place(axis, outer, inner))
    return list(dict.fromkeys(found))


def _linked(u: UOp, links: Sequence[Links], places: Mapping[UOp, list[Place]]) -> Iterator[Option]:
    """All sources must carry their samples to one place of the result."""
    reaching = [
        (x, {place._replace(axis=link[place.axis]): place for place in places[x] if place.axis in link})
        for x, link in zip(u.src, links)
        if x in places
    ]
    for place in reaching[0][1]:
        option = {x: reached[place] for x, reached in reaching if place in reached}
        if all(place in reached and reached[place] == option[x] for x, reached in reaching):
            yield option | {u: place}


def _fits(u: UOp, place: Place, batch: int) -> bool:
    return (u.type.shape or ())[place.axis :][:1] == (place.size(batch),)
