"""From a graph to its schedule: place the buffers, make a kernel for each store, and order them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Sizes
from shapeopt.ir.dim import Symbol
from shapeopt.ir.graph import Graph, Reading, closures
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.schedule.indexers import is_indexed
from shapeopt.schedule.kernel import Buffer, BufferKind, Call, Kernel, Schedule
from shapeopt.schedule.loops import LoopNest
from shapeopt.schedule.order import in_dependency_order
from shapeopt.schedule.policy import PerOperator, Policy

LEAF_KINDS: dict[Op, BufferKind] = {Op.PARAM: "input", Op.CONST: "constant", Op.SIZES: "sizes"}


def schedule(graph: Graph, policy: Policy) -> Schedule:
    return Scheduler(graph, policy, {}, {}, itertools.count()).run()


class Scheduler:
    def __init__(
        self,
        graph: Graph,
        policy: Policy,
        captured: dict[UOp, Buffer],
        outer_sizes: dict[Symbol, Reading],
        numbers: Iterator[int],
    ) -> None:
        self.graph, self.policy, self.numbers = graph, policy, numbers
        self.storage = policy.storage(graph)
        self.sizes = _readings(graph) | outer_sizes
        self.buffers = dict(captured)

    def run(self) -> Schedule:
        self._allocate()
        kernels = [self._indexed(u) if is_indexed(u) else self._opaque(u) for u in self.storage.launches]
        return Schedule(in_dependency_order(kernels), self.buffers)

    def _allocate(self) -> None:
        owner = self.storage.owner
        outputs = {owner[u] for u in self.graph.outputs}
        written = {result for launch in self.storage.launches for result in self.storage.results(launch)}
        names = {source: u.name for u, source in reversed(owner.items()) if u.name}
        for u in (*self.graph.params, *owner):
            if u not in self.buffers and (u in written or u.op in LEAF_KINDS):
                kind = LEAF_KINDS.get(u.op, "output" if u in outputs else "temporary")
                number = next(self.numbers)
                self.buffers[u] = Buffer(number, names.get(u, f"buffer{number}"), u, kind)
        self.buffers |= {u: self.buffers[source] for u, source in owner.items() if source in self.buffers}

    def _indexed(self, u: UOp) -> Kernel:
        nest = LoopNest(u, self.buffers)
        result, *reads = nest.params
        origins = (origin for value in nest.values for origin in self.storage.view_of.get(value, value).origins)
        return Kernel(
            values=tuple(nest.values),
            origins=tuple(dict.fromkeys(origins)),
            writes=(result,),
            reads=tuple(reads),
            sizes=self._bind(nest.symbols, reads),
            statements=tuple(nest.statements),
            bytes_moved=self.storage.traffic(u) if isinstance(self.policy, PerOperator) else nest.traffic,
            ranges=nest.ranges,
        )

    def _opaque(self, u: UOp) -> Kernel:
        writes = tuple(self.buffers[result] for result in self.storage.results(u))
        operands = [self.buffers.get(source) for source in u.src]
        reads = tuple(dict.fromkeys(buffer for buffer in operands if buffer))
        params = {buffer: number for number, buffer in enumerate(writes + reads)}
        call = Call(tuple(params[buffer] if buffer else None for buffer in operands))
        inner = tuple(self._body(body.graph, captured) for body, captured in closures(u))
        needed = {symbol for body in inner for kernel in body.kernels for symbol in kernel.sizes} & self.sizes.keys()
        return Kernel(
            values=(u,),
            origins=u.origins,
            writes=writes,
            reads=reads,
            sizes=self._bind(needed, reads),
            statements=(call,),
            bytes_moved=self.storage.traffic(u),
            bodies=inner,
        )

    def _body(self, body: Graph, captured: Iterable[UOp]) -> Schedule:
        buffers = {param: self.buffers[value] for param, value in zip(body.captures, captured)}
        return Scheduler(body, self.policy, buffers, self.sizes, self.numbers).run()

    def _bind(self, symbols: set[Symbol], reads: Iterable[Buffer]) -> dict[Symbol, Reading]:
        """A buffer of sizes is filled in by whoever starts the kernel, who needs their symbols too."""
        listed = (size for buffer in reads if isinstance(buffer.value.arg, Sizes) for size in buffer.value.arg.values)
        return {symbol: self.sizes[symbol] for symbol in sorted(symbols.union(*map(dim.symbols, listed)))}


def _readings(graph: Graph) -> dict[Symbol, Reading]:
    """Where each symbol that arises in `graph` can first be read."""
    axes = [(size, Reading(u, axis)) for u in graph.params for axis, size in enumerate(u.type.shape or ())]
    readings: dict[Symbol, Reading] = {}
    for size, reading in (*axes, *graph.unknowns.items()):
        if (atom := dim.atom_of(size)) and atom.symbol:
            readings.setdefault(atom.symbol, reading)
    return readings
