"""Where a result spends time and memory, by the nodes of the original: what two results can be compared by."""

from __future__ import annotations

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import NodeProto

from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.ir.uop import Origin
from shapeopt.pipeline import Rewritten
from shapeopt.pipeline.memory import held_constants
from shapeopt.report.labels import node_names
from shapeopt.rewrite.cost import nbytes
from shapeopt.runtime.stopwatch import TimedKernel, undisturbed

Place = str  # a node of the original, by the name that `Neighbourhood` gives it
NOWHERE: Place = ""

_TAG = re.compile(r"<\d+>")
_BLOCKED = "_nchwc"  # in the name of such a kernel
_MOST_FUSED = 6  # nodes that are looked at, for the one that a kernel stands for
_DOWNSTREAM, _UPSTREAM = 2, 3  # distances: an activation between two sites belongs to the one before it
_LEAST_STEADY = 0.05  # the share of the time that must be in unchanged kernels for them to show the machine's drift


@dataclass
class Usage:
    nbytes: float = 0.0  # of constants, once they are loaded
    kernels: dict[str, list[float]] = field(default_factory=dict)  # the seconds of each, by operator and shapes

    @property
    def seconds(self) -> float:
        return sum(map(sum, self.kernels.values()))


Usages = Mapping[Place, Usage]


class Effect(NamedTuple):
    """Of a change, on the part of the model that it touched."""

    before: float  # seconds
    after: float
    extra_bytes: float

    @property
    def gain(self) -> float:
        return self.before - self.after


class Neighbourhood:
    """The original, with a name of its own for every node, and which nodes are neighbours."""

    def __init__(self, original: Model) -> None:
        self.model = inline_functions(original).copy()
        nodes = list(all_nodes(self.model.proto.graph))
        self.labels: dict[Place, str] = {}
        for index, node in enumerate(nodes):
            (self.labels[f"node {index}"],) = node_names([Origin(node.name, node.op_type)])
            node.name = f"node {index}"
        makers = {
            name: node.name for node in nodes if node.op_type not in ("Constant", "Shape") for name in node.output
        }
        self._steps: dict[Place, list[tuple[int, Place]]] = defaultdict(list)
        for node in nodes:
            for maker in (makers[name] for name in node.input if name and name in makers):
                self._steps[maker].append((_DOWNSTREAM, node.name))
                self._steps[node.name].append((_UPSTREAM, maker))

    def around(self, places: Iterable[Place]) -> set[Place]:
        return {near for place in places for _, near in (*self._steps[place], (0, place))}

    def effects(self, before: Usages, after: Usages, sites: Mapping[str, Iterable[Place]]) -> dict[str, Effect]:
        """What changing all the `sites` at once did at each. A kernel that changed is put down to the nearest."""
        owners, inside = self._nearest(sites), {place for places in sites.values() for place in places}
        changed, steady = list[tuple[Place, float, float, float]](), list[tuple[float, float]]()
        for place in {**before, **after}:
            old, new = before.get(place, Usage()), after.get(place, Usage())
            changed.append((place, 0, 0, new.nbytes - old.nbytes))
            for kind in old.kernels | new.kernels:
                was, now = old.kernels.get(kind, []), new.kernels.get(kind, [])
                if place in inside or len(was) != len(now):
                    changed.append((place, sum(was), sum(now), 0))
                else:
                    steady.append((sum(was), sum(now)))
        drift, sums = _drift(steady, total_seconds(before)), {key: [0.0, 0.0, 0.0] for key in sites}
        for place, without, seconds, extra_bytes in changed:
            for key in (keys := owners.get(place) or list(sites)):
                for index, amount in enumerate((without, seconds / drift, extra_bytes)):
                    sums[key][index] += amount / len(keys)
        return {key: Effect(*amounts) for key, amounts in sums.items()}

    def _nearest(self, sites: Mapping[str, Iterable[Place]]) -> dict[Place, list[str]]:
        owners: dict[Place, list[str]] = defaultdict(list)
        for key, places in sites.items():
            for place in places:
                owners[place].append(key)
        reached, frontier = set(), sorted((0, place, place) for place in owners)
        while frontier:
            distance, place, start = heapq.heappop(frontier)
            if place not in reached:
                reached.add(place)
                owners[place] = owners[start]
                for step, near in self._steps[place]:
                    heapq.heappush(frontier, (distance + step, near, start))
        return owners


def total_seconds(usages: Usages) -> float:
    return sum(usage.seconds for usage in usages.values())


def _drift(steady: Sequence[tuple[float, float]], total: float) -> float:
    """How much slower the machine has become: the median, weighted by time, over the kernels that did not change."""
    ratios = sorted((new / old, old) for old, new in steady if old and new)
    if (left := sum(weight for _, weight in ratios) / 2) >= _LEAST_STEADY * total / 2:
        for ratio, weight in ratios:
            if (left := left - weight) <= 0:
                return ratio
    return 1.0


def places_of(origins: Iterable[Origin], rewritten: Rewritten) -> list[Place]:
    earlier = (each for origin in origins for each in rewritten.interim_origins.get(origin.name, (origin,)))
    return list(dict.fromkeys(origin.name for origin in earlier))


def loaded_constants(rewritten: Rewritten) -> dict[Place, Usage]:
    usages: dict[Place, Usage] = defaultdict(Usage)
    for constant, reader in held_constants(rewritten.after).items():
        for place in (places := places_of(reader.origins, rewritten) or [NOWHERE]):
            usages[place].nbytes += nbytes(constant) / len(places)
    return usages


class Tagged:
    """A result whose kernels can be traced to their places, under the names that onnxruntime's fusions give them."""

    def __init__(self, rewritten: Rewritten) -> None:
        self.model = rewritten.model.copy()
        self._places: dict[str, list[Place]] = {}
        self._makers: dict[str, NodeProto] = {}
        for index, node in enumerate(all_nodes(self.model.proto.graph)):
            origins = rewritten.node_origins.get(node.name, (Origin(node.name, node.op_type),))
            node.name = f"<{index}>"
            self._places[node.name] = places_of(origins, rewritten)
            self._makers |= dict.fromkeys(filter(None, node.output), node)

    def book(self, kernels: Sequence[TimedKernel], usages: dict[Place, Usage]) -> None:
        """A kernel of unknown descent goes with the one before it, and a ReorderInput with the one after."""
        found = [self._descent(kernel) for kernel in kernels]
        for index in reversed(range(len(kernels) - 1)):
            if kernels[index].operator == "ReorderInput":
                found[index] = found[index + 1]
        places = [NOWHERE]
        for kernel, own in zip(kernels, found):
            kind = f"{kernel.operator}{' in NCHWc' * (_BLOCKED in kernel.name)} {kernel.shapes}"
            for place in (places := own or places):
                usages[place].kernels.setdefault(kind, []).append(undisturbed(kernel.seconds) / len(places))

    def _descent(self, kernel: TimedKernel) -> list[Place]:
        """A fused node is named after one of its nodes, and a blocked one after its result."""
        if _BLOCKED in (stem := kernel.name):
            while stem and stem not in self._makers:
                stem = stem.rpartition("_")[0]
            # That may be the result of an activation that it has taken on.
            if nodes := list(itertools.islice(self._upstream(stem), _MOST_FUSED)):
                return self._places[next((node for node in nodes if node.op_type == kernel.operator), nodes[0]).name]
        tag = _TAG.search(kernel.name)
        return self._places.get(tag[0], []) if tag else []

    def _upstream(self, tensor: str) -> Iterator[NodeProto]:
        """The nodes that lead to `tensor`, the nearest first."""
        tensors = [tensor]
        for name in tensors:
            if node := self._makers.get(name):
                yield node
                tensors += node.input
