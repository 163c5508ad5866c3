"""From a lowered graph back to ONNX: this only names and serializes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from shapeopt.formats.exporting.descriptions import Descriptions, NodeOutput
from shapeopt.formats.exporting.names import Names, SizeNames
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_graphs, given_names
from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Tensor
from shapeopt.ir.uop import Origin, UOp

NodeOrigins = dict[str, tuple[Origin, ...]]  # what each node came from, by its name

COPIED_BYTES = 64  # each body gets its own copy of a constant this small, where shape inference can see it


SMALL_ELEMENTS = 1 << 15


def emit(graph: Graph, original: Model, keep: Sequence[str] = (), origins: NodeOrigins | None = None) -> Model:
    """`graph`, in a model that is otherwise `original`. Its outputs past the declared ones are named by `keep`.

    `origins` is filled in.
    """
    header = {field.name: value for field, value in original.proto.ListFields() if field.name != "graph"}
    model = replace(original, proto=ModelProto(**header), weights={})
    emitter = Emitter(graph, original, model)
    emitter.main_graph(keep)
    # Large weights lie together, so that onnxruntime leaves fewer holes in its heap as it packs and frees them.
    model.proto.graph.initializer.sort(key=lambda tensor: math.prod(tensor.dims) > SMALL_ELEMENTS)
    if origins is not None:
        origins |= emitter.origins
    return model


def standalone(graph: Graph, original: Model) -> ModelProto:
    """A model of a graph without parameters, for a runtime to evaluate."""
    outputs = [helper.make_empty_tensor_value_info(f"result_{index}") for index in range(len(graph.outputs))]
    shell = GraphProto(name="constants", output=outputs)
    proto = ModelProto(ir_version=original.proto.ir_version, opset_import=original.proto.opset_import, graph=shell)
    return emit(replace(graph, interface=shell.SerializeToString()), Model(proto)).to_proto()


@dataclass
class WrittenGraph:
    """One graph as it is written."""

    proto: GraphProto
    names: dict[UOp, str] = field(default_factory=dict)
    wanted: dict[UOp, str] = field(default_factory=dict)  # the names that its outputs must have
    picks: dict[tuple[UOp, object], UOp] = field(default_factory=dict)  # the outputs of nodes that have several


class Emitter:
    def __init__(self, graph: Graph, original: Model, model: Model) -> None:
        self.graph, self.original, self.model = graph, original, model
        graphs = list(all_graphs(original.proto.graph))
        nodes = [node for each in graphs for node in each.node]
        self.tensors = Names({name for node in nodes for name in node.output[:]}.union(*map(given_names, graphs)))
        self.nodes = Names({node.name for node in nodes} - {""})
        self.annotated = {t.name: t for each in graphs for t in each.initializer if t.doc_string or t.metadata_props}
        self.sizes = SizeNames(original.proto.graph, graph)
        self.descriptions = Descriptions(original, self.sizes)
        shared = (u for u, readers in graph.constant_readers.items() if readers > 1)
        self.shared = {u for u in shared if u.arg_as(Tensor).nbytes > COPIED_BYTES}
        self.origins: NodeOrigins = {}
        self.main = self._open(model.proto.graph, graph)

    def main_graph(self, keep: Sequence[str]) -> None:
        outputs = [*(value.name for value in self.main.proto.output), *keep]
        self.tensors.taken.update(outputs)
        self._fill(self.main, self.graph, outputs)
        self._correct_outputs(self.main.proto, self.graph)
        self.descriptions.write(self.model)

    def _open(self, proto: GraphProto, graph: Graph) -> WrittenGraph:
        proto.MergeFromString(graph.interface)
        for default in proto.initializer:
            default.CopyFrom(self._initializer(default.name, self.original.tensor(default)))
        if graph is self.graph:
            self.tensors.taken.update(given_names(proto))
        return WrittenGraph(proto, {param: param.name for param in graph.params})

    def _body(self, proto: GraphProto, graph: Graph, captured: Sequence[str], owner: Node) -> None:
        written = self._open(proto, graph)
        if not graph.interface:
            _declare(proto, graph)
        fixed = {tensor.name for tensor in proto.initializer} | {t.values.name for t in proto.sparse_initializer}
        values = (*proto.input, *proto.output)
        if not owner.domain:  # standard operators go by position, so names can change where they would clash
            loose = dict.fromkeys(value.name for value in values if value.name not in fixed)
            renamed = {name: self.tensors.claim(name, "value") for name in loose}
            for value in values:
                value.name = renamed.get(value.name, value.name)
        self.tensors.taken.update(fixed, (value.name for value in values))
        written.names.update(zip(graph.params, (value.name for value in proto.input)))
        written.names.update(zip(graph.captures, captured))
        described = len(self.descriptions.results)
        self._fill(written, graph, [value.name for value in proto.output])
        if any(map(_is_misdeclared, proto.input, graph.params)):  # onnx's checker would hold the true sizes against it
            del self.descriptions.results[described:]
        if owner.op_type == "If":  # what a loop's body declares decides the shape of an empty result, so that stays
            self._correct_outputs(proto, graph)

    def _correct_outputs(self, proto: GraphProto, graph: Graph) -> None:
        read = {source for u in graph.order for source in u.src}
        for value, u in zip(proto.output, graph.outputs):
            self.sizes.correct(value, u.type, is_read=u in read)

    def _fill(self, written: WrittenGraph, graph: Graph, outputs: Sequence[str]) -> None:
        for u, name in zip(graph.outputs, outputs):
            if u.op is not Op.CONST or written is self.main:  # a body's output must come from a node
                written.wanted.setdefault(u, name)
        written.picks = {(u.src[0], u.arg): u for u in graph.order if u.op is Op.PICK}
        declared = {value.name for value in written.proto.output}
        for u in graph.order:
            if isinstance(u.arg, Node):
                node = self._node(written.proto, u, u.arg, [written.names[source] for source in u.src])
                node.output.extend([self._result(written, u, index, declared) for index in range(len(u.arg.outputs))])
            elif u.op is Op.CONST:
                written.names[u] = self._constant(self.main if u in self.shared else written, u)
            elif u.op is Op.ABSENT:
                written.names[u] = ""
        for name, u in dict(zip(outputs, graph.outputs)).items():
            if written.names[u] != name:
                written.proto.node.add(op_type="Identity", input=[written.names[u]], output=[name])

    def _result(self, written: WrittenGraph, producer: UOp, index: int, declared: set[str]) -> str:
        """Name one output of a node."""
        node = producer.arg_as(Node)
        if not (type := node.outputs[index]):
            return ""
        value = producer if len(node.outputs) == 1 else written.picks.get((producer, index))
        old_name = value.name if value else ""
        name = (value and written.wanted.get(value)) or self.tensors.claim(old_name, node.op_type.lower())
        if value:
            written.names[value] = name
        if name not in declared:
            self.descriptions.results.append(NodeOutput(written.proto, name, old_name, type, producer))
        return name

    def _constant(self, written: WrittenGraph, u: UOp) -> str:
        if u not in written.names:
            written.names[u] = written.wanted.get(u) or self.tensors.claim(u.name, "const")
            written.proto.initializer.append(self._initializer(written.names[u], u.arg_as(Tensor)))
        return written.names[u]

    def _initializer(self, name: str, tensor: Tensor) -> TensorProto:
        proto = self.model.store(name, tensor)
        if name in self.annotated:
            proto.doc_string = self.annotated[name].doc_string
            proto.metadata_props.extend(self.annotated[name].metadata_props)
        return proto

    def _node(self, graph: GraphProto, u: UOp, node: Node, sources: list[str]) -> NodeProto:
        inputs = len(sources) - node.captures if node.bodies else len(sources)
        proto = graph.node.add(op_type=node.op_type, input=sources[:inputs], domain=node.domain or None)
        if node.overload:
            proto.overload = node.overload
        self._label(proto, u)
        self.origins[proto.name] = u.origins
        for encoded in node.encoded:
            proto.attribute.add().MergeFromString(encoded)
        proto.attribute.extend([_attribute(name, value) for name, value in node.attrs])
        if node.bodies:
            self._bodies(proto, node, sources[inputs:])
        return proto

    def _label(self, proto: NodeProto, u: UOp) -> None:
        """A node that survives keeps its name and notes. A new one is named if the model names its nodes."""
        op_type = proto.op_type
        for origin in u.origins:
            if origin.op_type == op_type and origin.name not in self.nodes.taken:
                proto.MergeFromString(origin.annotations)
                if origin.name:
                    proto.name = self.nodes.claim(origin.name, op_type)
                return
        if self.nodes.reserved:
            proto.name = self.nodes.claim("", op_type)

    def _bodies(self, proto: NodeProto, node: Node, captured: list[str]) -> None:
        attributes: dict[str, AttributeProto] = {}
        for name, body, is_listed in node.bodies:
            if name not in attributes:
                attributes[name] = proto.attribute.add(name=name, type="GRAPHS" if is_listed else "GRAPH")
            own, captured = captured[: len(body.captures)], captured[len(body.captures) :]
            self._body(attributes[name].graphs.add() if is_listed else attributes[name].g, body, own, node)


def _is_misdeclared(value: ValueInfoProto, param: UOp) -> bool:
    sizes = zip(value.type.tensor_type.shape.dim, param.type.shape or ())
    return any(isinstance(size, int) and declared.dim_value not in (0, size) for declared, size in sizes)


def _declare(proto: GraphProto, body: Graph) -> None:
    """The interface of a body that a rule made."""
    proto.name = "body"
    for values, side, stem in ((proto.input, body.params, "body_input"), (proto.output, body.outputs, "body_output")):
        for index, u in enumerate(side):
            element, sizes = (
                helper.np_dtype_to_tensor_dtype(u.dtype),
                [n if isinstance(n, int) else None for n in u.shape],
            )
            values.append(helper.make_tensor_value_info(f"{stem}_{index}", element, sizes))


def _attribute(name: str, value: object) -> AttributeProto:
    if isinstance(value, int | tuple):
        return _integer_attribute(name, value)
    if isinstance(value, np.dtype):
        value = helper.np_dtype_to_tensor_dtype(value)
    elif isinstance(value, UOp):
        value = numpy_helper.from_array(value.values)
    return helper.make_attribute(name, value)


_integer_attribute = lru_cache(maxsize=1024)(helper.make_attribute)  # most repeat, and onnx makes them slowly
