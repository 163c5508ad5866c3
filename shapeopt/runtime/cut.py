"""Cut out nodes that onnxruntime cannot load: what they read is compared, and what they wrote is fed to both."""

import re
from collections.abc import Mapping, Sequence

from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from shapeopt.formats.domains import operator_name
from shapeopt.runtime.dataflow import counterparts
from shapeopt.runtime.rig import Rig
from shapeopt.runtime.session import Refused

_UNKNOWN = re.compile(r"([\w.]*):(\S+)\(-?\d+\) is not a registered function/op|No Op registered for (\S+) with")


class Changed(Exception):
    """The candidate lacks a node that had to stay as it was."""


def unknown_operator(refusal: Refused) -> str | None:
    """The operator that onnxruntime says it does not have."""
    found = _UNKNOWN.search(str(refusal))
    return found and ".".join(filter(None, found.groups()))


def twins(nodes: Sequence[NodeProto], candidate: Rig) -> list[NodeProto]:
    """The candidate's own copy of each of `nodes`."""
    kinds = set(map(operator_name, nodes))
    found = counterparts(list(nodes), [node for node in candidate.flow.graph.node if operator_name(node) in kinds])
    for node, twin in zip(nodes, found):
        if twin is None or not _same_operation(node, twin):
            raise Changed(
                f"{describe(node)} cannot be run, so it must be kept, but it {'changed' if twin else 'is gone'}"
            )
    return list(filter(None, found))


def _same_operation(a: NodeProto, b: NodeProto) -> bool:
    def key(node: NodeProto) -> object:
        attributes = sorted(node.attribute, key=lambda attribute: attribute.name)
        return node.domain, node.op_type, attributes, [bool(name) for name in node.input], len(node.output)

    return key(a) == key(b)


def describe(node: NodeProto) -> str:
    return f"{node.op_type} '{node.name or node.output[0]}'"


def stand_ins(
    rig: Rig, nodes: Sequence[NodeProto], shapes: Mapping[str, Sequence[int]], *, free: bool
) -> dict[str, ValueInfoProto]:
    """The outputs of `nodes` to be generated: those of known shape, or with `free` all that are read."""
    graph = rig.flow.graph
    known = {value.name: value for value in (*graph.value_info, *graph.output) if value.type.tensor_type.elem_type}
    found = {}
    for name in (name for node in nodes for name in node.output if name):
        value = known.get(name) or helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        if value.type.tensor_type.HasField("shape") or name in shapes or (free and rig.flow.readers[name]):
            found[name] = value
    return found


def cut(rig: Rig, nodes: Sequence[NodeProto], originals: Sequence[NodeProto], fed: Mapping[str, ValueInfoProto]) -> Rig:
    """Remove `nodes`, which answer to `originals`. An output that is not `fed` repeats the node's first operand."""
    if not nodes:
        return rig
    result = rig.copy()
    graph = result.model.proto.graph
    del graph.value_info[:], graph.node[:]
    graph.input.extend(fed.values())
    types = {value.name: value.type.tensor_type.elem_type for value in graph.output}
    removed = {tuple(node.output): original for node, original in zip(nodes, originals)}
    watched: dict[str, str] = {}
    for node in rig.flow.graph.node:
        if (original := removed.get(tuple(node.output))) is None:
            graph.node.append(node)
            continue
        watched |= {f"operand {i} of {node.op_type} '{original.output[0]}'": x for i, x in enumerate(node.input) if x}
        for name, source in zip(node.output, original.output):
            if source in fed:
                graph.node.extend([helper.make_node("Identity", [source], [name])] * (name != source))
            elif types.get(name):
                graph.node.append(helper.make_node("Cast", node.input[:1], [name], to=types[name]))
            elif name:
                graph.node.append(helper.make_node("Identity", node.input[:1], [name]))
    return result.watching(watched)
