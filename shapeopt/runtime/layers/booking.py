"""Put each kernel that onnxruntime ran down to the nodes of the model that it stands for."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx import NodeProto

from shapeopt.runtime.layers import work
from shapeopt.runtime.layers.tags import Tag, TaggedModel
from shapeopt.runtime.stopwatch import Signature, TimedKernel

_LOOKED_AHEAD = 16  # kernels, for the one that reads a result


@dataclass(frozen=True)
class BookedKernel:
    kernel: TimedKernel
    node: NodeProto  # the one that does most of its work, or a neighbour if onnxruntime has added the kernel
    name: str  # of that node, for people
    shapes: Signature  # with the weights, which a kernel that has packed them no longer shows
    seconds: float
    multiplications: int
    weight_bytes: int  # that it multiplies by, as they are stored

    @property
    def kind(self) -> tuple[object, ...]:
        """The same for repeated layers, whether or not they have a bias."""
        return self.kernel.operator, self.shapes.inputs[:2], self.shapes.outputs


class Booking(NamedTuple):
    tagged: TaggedModel
    kernels: list[BookedKernel]


def book(
    tagged: TaggedModel, kernels: Sequence[TimedKernel], unfused: Sequence[TimedKernel], latency: float
) -> Booking:
    """`unfused` are the kernels of a run without optimizations, which tell the shapes at every node."""
    if not (kernels and tagged.nodes):
        return Booking(tagged, [])
    stored = _constant_bytes(tagged)
    ran = {each.name: each.shapes for each in unfused if each.name in tagged.nodes}
    ran = {tag: shapes for tag, shapes in ran.items() if stored.keys().isdisjoint(tagged.nodes[tag].output)}
    own = _own_nodes(tagged, kernels, ran)
    taken = {node.name for node in own if node}
    booked = []
    for kernel, seconds, node, near in zip(kernels, _seconds(kernels, latency), own, _neighbours(tagged, kernels, own)):
        members = _fused_into(node, tagged, ran, taken) if node else []
        counts = {each.name: work.multiplications(each, ran[each.name]) for each in members}
        if multiplying := [each for each in members if counts[each.name]]:
            near = max(multiplying, key=lambda each: counts[each.name])
        weights = (
            min(sum(stored.get(name, 0) for name in each.input), work.total_bytes(ran[each.name].inputs))
            for each in multiplying
        )
        name = tagged.names[near.name] or next(filter(None, near.output), near.op_type)
        shapes = ran[near.name] if multiplying else kernel.shapes
        figures = kernel.calls * sum(counts.values()), kernel.calls * sum(weights)
        booked.append(BookedKernel(kernel, near, name, shapes, seconds, *figures))
    return Booking(tagged, booked)


def _constant_bytes(tagged: TaggedModel) -> dict[str, int]:
    """For each tensor that depends on no input, the stored bytes that it is computed from."""
    flow = tagged.flow
    stored = {name: flow.model.tensor(tensor).nbytes for name, tensor in flow.initializers.items()} | {"": 0}
    for node in flow.nodes:
        if node.op_type == "Constant":
            stored[node.output[0]] = sum(flow.model.tensor(a.t).nbytes for a in node.attribute if a.HasField("t"))
        elif node.input and all(name in stored for name in node.input) and node.op_type not in ("If", "Loop", "Scan"):
            stored |= dict.fromkeys(node.output, sum(stored[name] for name in node.input))
    del stored[""]
    return stored


def _own_nodes(
    tagged: TaggedModel, kernels: Sequence[TimedKernel], ran: Mapping[Tag, Signature]
) -> list[NodeProto | None]:
    """A fusion that is named after no node ends in one that has no kernel, and whose result a later kernel reads."""
    own = [tagged.node_of(kernel) for kernel in kernels]
    free = ran.keys() - {node.name for node in own if node}
    for index in reversed(range(len(kernels))):
        if own[index] or kernels[index].operator.startswith("Reorder"):
            continue
        read = [name for node in own[index : index + _LOOKED_AHEAD] if node for name in node.input]
        makers = map(tagged.flow.maker.get, (*read, *(value.name for value in tagged.flow.graph.output)))
        result = kernels[index].shapes.outputs[:1]
        if node := next((n for n in makers if n and n.name in free and ran[n.name].outputs[:1] == result), None):
            own[index] = node
            free.remove(node.name)
    return own


def _fused_into(last: NodeProto, tagged: TaggedModel, ran: Mapping[Tag, Signature], taken: set[Tag]) -> list[NodeProto]:
    """`last`, and the nodes without a kernel that lead to it, which are then `taken`."""
    members = [last]
    for member in members:
        for node in map(tagged.flow.maker.get, member.input):
            if node and node.name in ran and node.name not in taken:
                taken.add(node.name)
                members.append(node)
    return [member for member in members if member.name in ran]


def _neighbours(
    tagged: TaggedModel, kernels: Sequence[TimedKernel], own: Sequence[NodeProto | None]
) -> list[NodeProto]:
    """A kernel without a node goes with the one before it, and a ReorderInput with the one after."""
    near = list(own)
    for index in reversed(range(len(kernels) - 1)):
        if kernels[index].operator == "ReorderInput":
            near[index] = near[index + 1]
    last = next(filter(None, near), tagged.flow.nodes[0])
    return [last := node or last for node in near]


def _seconds(kernels: Sequence[TimedKernel], latency: float) -> list[float]:
    """Without what the profiler adds to each call, and scaled to add up to `latency`, which was timed without it."""
    times = [statistics.median(kernel.seconds) for kernel in kernels]
    cheapest_call = min(seconds / kernel.calls for seconds, kernel in zip(times, kernels))
    overhead = min(cheapest_call, max(sum(times) - latency, 0) / sum(kernel.calls for kernel in kernels))
    times = [max(seconds - overhead * kernel.calls, 0) for seconds, kernel in zip(times, kernels)]
    scale = latency / (sum(times) or 1)
    return [seconds * scale for seconds in times]
