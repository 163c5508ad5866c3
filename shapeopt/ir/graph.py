"""A graph: its parameters, its results, and what must stay alive beside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from shapeopt.ir.args import Node
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp


class Reading(NamedTuple):
    """Where a size can be read while the model runs."""

    value: UOp
    axis: int


@dataclass(frozen=True, eq=False)
class Graph:
    params: tuple[UOp, ...]
    outputs: tuple[UOp, ...]
    captures: tuple[UOp, ...] = ()  # parameters that stand for values of the enclosing graph
    effects: tuple[UOp, ...] = ()  # nodes that run, in this order, whether or not they are used
    unknowns: dict[Dim, Reading] = field(default_factory=dict)  # the sizes that arise in this graph
    interface: bytes = b""  # all of the ONNX graph that passes through unchanged

    @property
    def roots(self) -> tuple[UOp, ...]:
        return (*self.effects, *self.outputs, *(reading.value for reading in self.unknowns.values()))

    @cached_property
    def order(self) -> list[UOp]:
        return toposort(self.roots)

    @cached_property
    def readers(self) -> dict[UOp, list[UOp]]:
        readers: dict[UOp, list[UOp]] = {u: [] for u in self.order}
        for u in self.order:
            for source in dict.fromkeys(u.src):
                readers[source].append(u)
        return readers

    @cached_property
    def uses(self) -> Mapping[UOp, int]:
        """How often each value is a source or a root."""
        return Counter([source for u in self.order for source in u.src] + [*self.roots])

    @cached_property
    def has_bodies(self) -> bool:
        return any(map(bodies, self.order))

    def mapped(self, new: Callable[[UOp], UOp]) -> Graph:
        roots = self.roots
        if all(new(root) is root for root in roots):
            return self
        unknowns = {size: Reading(new(value), axis) for size, (value, axis) in self.unknowns.items()}
        return replace(self, outputs=(*map(new, self.outputs),), effects=(*map(new, self.effects),), unknowns=unknowns)

    @cached_property
    def constant_readers(self) -> Counter[UOp]:
        """For each constant, how many of this graph and its bodies read it."""
        return Counter(u for graph in self.nested() for u in graph.order if u.op is Op.CONST)

    def nested(self) -> Iterator[Graph]:
        """This graph and all the bodies in it."""
        yield self
        for u in self.order if self.has_bodies else ():
            for body in bodies(u):
                yield from body.graph.nested()


class Body(NamedTuple):
    attribute: str
    graph: Graph
    is_listed: bool = False  # the attribute holds a list of graphs


def bodies(u: UOp) -> tuple[Body, ...]:
    return u.arg.bodies if isinstance(u.arg, Node) else ()


def inputs_of(u: UOp) -> tuple[UOp, ...]:
    """Its sources, without those that its bodies capture."""
    return u.src[: len(u.src) - u.arg.captures] if isinstance(u.arg, Node) else u.src


def closures(u: UOp) -> list[tuple[Body, tuple[UOp, ...]]]:
    """Each body of `u`, with the values that it captures."""
    captured = iter(u.src[len(inputs_of(u)) :])
    return [(body, tuple(islice(captured, len(body.graph.captures)))) for body in bodies(u)]


def toposort(
    roots: Iterable[UOp], known: Container[UOp] = (), sources: Callable[[UOp], Iterable[UOp]] = lambda u: u.src
) -> list[UOp]:
    """Every UOp under `roots` after its sources, stopping at those that are `known`."""
    order: list[UOp] = []
    seen: set[UOp] = set()
    path: list[UOp] = []
    stack = [iter(roots)]
    while stack:
        for u in stack[-1]:
            if u not in seen and u not in known:
                seen.add(u)
                path.append(u)
                stack.append(iter(sources(u)))
                break
        else:
            stack.pop()
            if path:
                order.append(path.pop())
    return order


def with_bodies(u: UOp, change: Callable[[Graph, tuple[UOp, ...]], tuple[Graph, tuple[UOp, ...]]]) -> UOp:
    """`u` after `change` has seen each body with the values that it captures."""
    src, changed = inputs_of(u), []
    for body, captured in closures(u):
        graph, captured = change(body.graph, captured)
        changed.append(body._replace(graph=graph))
        src += captured
    return u.arena.make(u.op, src, replace(u.arg_as(Node), bodies=tuple(changed)), u.type).labelled_like(u)


class Users:
    """Who reads each value of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._roots = set(graph.roots)
        self._users = graph.readers
        self.tried: set[object] = set()  # so that a rule proposes a region once, not from each of its members
        self.replaced: dict[UOp, UOp] = {}  # by the rewrites so far in this sweep

    def __getitem__(self, u: UOp) -> list[UOp]:
        return self._users.get(u, [])

    def __contains__(self, u: UOp) -> bool:
        return u in self._users

    def __iter__(self) -> Iterator[UOp]:
        return iter(self._users)

    def escapes(self, u: UOp) -> bool:
        """Whether the graph hands `u` out as it is."""
        return u in self._roots

    def exits(self, values: Iterable[UOp], region: Container[UOp]) -> list[UOp]:
        """Those of `values` that the graph hands out, or that something outside `region` reads."""
        return [u for u in values if u in self._roots or any(user not in region for user in self[u])]

    def only(self, u: UOp) -> UOp | None:
        users = self._users[u]
        return users[0] if len(users) == 1 and u not in self._roots else None
