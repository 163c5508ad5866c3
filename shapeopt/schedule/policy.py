"""Where the buffers go."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements, nbytes
from shapeopt.schedule.indexers import ACCUMULATING, is_indexed
from shapeopt.schedule.storage import Storage, is_alias

MOVEMENT = frozenset({Op.VIEW, Op.EXPAND, Op.IDENTITY})
MOST_REPEATED = 32  # operators that several readers may each compute again; it keeps the kernels linear in the graph


@dataclass(frozen=True)
class PerOperator:
    """As onnxruntime runs a graph: each operator is a kernel, and so is each step of a View that copies."""

    def storage(self, graph: Graph) -> Storage:
        return Storage(graph)


@dataclass(frozen=True)
class Fused:
    """As a compiler runs it: a value is computed inside its readers, unless a buffer is clearly cheaper."""

    level: int = 1
    """0 fuses only data movement; 1 also computation; 2 also repeats a reduction whose result dwarfs its inputs."""
    most_buffers: int = 3
    """A value that more buffers than this feed keeps its own."""
    ratio: float = 10
    """At level 2, how many times its inputs' bytes a reduction must write to be repeated in place of stored."""

    def storage(self, graph: Graph) -> Storage:
        demand = Demand(graph)
        dropped: dict[UOp, Inlined] = {}
        for u in graph.order:
            if u not in demand.stored and not self._keeps(u, inlined := Inlined.of(u, dropped), demand):
                dropped[u] = inlined
        return Storage(graph, dropped, stepwise=False)

    def _keeps(self, u: UOp, inlined: Inlined, demand: Demand) -> bool:
        readers = demand.readers[u]
        if readers > 1 and inlined.operators > MOST_REPEATED:
            return True
        if u.op in MOVEMENT:
            return False
        if self.level < 1 or len(inlined.feeds) > self.most_buffers:
            return True
        if inlined.accumulates:
            expands = self.level >= 2 and nbytes(u) >= self.ratio * sum(map(nbytes, inlined.feeds))
            return (readers > 1 or u in demand.revisited) and not expands
        read = sum(min(nbytes(feed), elements(u) * feed.dtype.itemsize) for feed in inlined.feeds)
        return readers * read > read + (1 + readers) * nbytes(u)


Policy = PerOperator | Fused
POLICIES: dict[str, Policy] = {"operator": PerOperator(), "fused": Fused()}


class Inlined(NamedTuple):
    """What a reader takes on if it computes a value itself."""

    feeds: frozenset[UOp]  # the buffers that it reads; a single constant is an immediate
    operators: int
    accumulates: bool

    @staticmethod
    def of(u: UOp, dropped: dict[UOp, Inlined]) -> Inlined:
        parts = [dropped[source] for source in u.src if source in dropped]
        stored = frozenset(s for s in u.src if s not in dropped and not (s.is_constant and s.count == 1))
        return Inlined(
            stored.union(*(part.feeds for part in parts)),
            1 + sum(dropped[source].operators for source in set(u.src) if source in dropped),
            u.op in ACCUMULATING or any(part.accumulates for part in parts),
        )


class Demand:
    """What the readers of each value ask of it. Data movement is looked through, because it is always fused."""

    def __init__(self, graph: Graph) -> None:
        self.stored = set(graph.roots)  # handed out, or read or written by an opaque kernel
        self.readers: Counter[UOp] = Counter()
        self.revisited: set[UOp] = set()  # read in an inner loop, or broadcast
        for u in reversed(graph.order):
            if not is_indexed(u):
                self.stored.update((u, *u.src))
            elif u in self.stored and is_alias(u):
                self.stored.add(u.src[0])
            else:
                self._read_by(u, passed_on=u.op in MOVEMENT and u not in self.stored)

    def _read_by(self, u: UOp, passed_on: bool) -> None:
        for source in set(u.src):
            self.readers[source] += self.readers[u] if passed_on else 1
            spreads = u.op not in (Op.CONCAT, Op.PAD) and elements(u) > elements(source)
            if spreads or u.op in ACCUMULATING or (passed_on and u in self.revisited):
                self.revisited.add(source)
