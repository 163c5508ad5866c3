"""The figures of a graph that runs one kernel per operator. Nothing is indexed, so they cost one walk."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from shapeopt.ir.graph import Graph
from shapeopt.rewrite.cost import nbytes
from shapeopt.schedule.storage import Storage, bodies


class Figures(NamedTuple):
    """At typical sizes. Every body counts once, however often it runs."""

    kernels: int
    bytes_moved: int
    peak_bytes: int  # inputs, outputs and the values between them, but no weights


def figures(graph: Graph) -> Figures:
    inside = _without_inputs(graph)
    return inside._replace(peak_bytes=inside.peak_bytes + sum(map(nbytes, graph.params)))


def _without_inputs(graph: Graph) -> Figures:
    storage = Storage(graph)
    kernels, moved = len(storage.launches), sum(map(storage.traffic, storage.launches))
    held = list(_held_bytes(graph, storage))
    for time, launch in enumerate(storage.launches):
        if inner := [_without_inputs(body) for body in bodies(launch)]:
            kernels += sum(body.kernels for body in inner)
            moved += sum(body.bytes_moved for body in inner)
            held[time] += max(body.peak_bytes for body in inner)
    return Figures(kernels, moved, max(held))


def _held_bytes(graph: Graph, storage: Storage) -> Iterable[int]:
    """The memory in use during each kernel: a result is held from its writer to its last reader."""
    owner, launches = storage.owner, storage.launches
    last_read = {owner[source]: time for time, launch in enumerate(launches) for source in launch.src}
    last_read |= {owner[output]: len(launches) - 1 for output in graph.outputs}
    changes = [0] * (len(launches) + 1)
    for time, launch in enumerate(launches):
        for result in storage.results(launch):
            size = nbytes(result)
            changes[time] += size
            changes[last_read.get(result, time) + 1] -= size
    return accumulate(changes)
