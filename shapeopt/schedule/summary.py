"""The figures of a graph that runs one kernel per operator. Nothing is indexed, so they cost one walk."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph, bodies
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import nbytes, traffic
from shapeopt.schedule.storage import Storage, is_alias


class Totals(NamedTuple):
    """At typical sizes. Every body counts once, however often it runs."""

    kernels: int
    bytes_moved: int
    peak_bytes: int  # inputs, outputs and the values between them, but no weights


def figures(graph: Graph, repeated: Iterable[UOp] = ()) -> Totals:
    """Each of `repeated` is computed once more than `graph` says."""
    kernels, moved, peak = _without_inputs(graph)
    again = [u for u in repeated if not (is_alias(u) or all(x.op in (Op.CONST, Op.SIZES, Op.ABSENT) for x in u.src))]
    return Totals(kernels + len(again), moved + sum(map(traffic, again)), peak + sum(map(nbytes, graph.params)))


def _without_inputs(graph: Graph) -> Totals:
    storage = Storage(graph)
    kernels, moved = len(storage.launches), sum(map(storage.traffic, storage.launches))
    held = list(_held_bytes(graph, storage))
    for time, launch in enumerate(storage.launches):
        if inner := [_without_inputs(body.graph) for body in bodies(launch)]:
            kernels += sum(body.kernels for body in inner)
            moved += sum(body.bytes_moved for body in inner)
            # The results of an If are those of its branch, and take no memory beside them.
            own = sum(map(nbytes, storage.results(launch))) if launch.arg_as(Node).op_type == "If" else 0
            held[time] += max(0, *(body.peak_bytes - own for body in inner))
    return Totals(kernels, moved, max(held))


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
