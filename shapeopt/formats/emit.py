"""From a lowered graph back to ONNX: this only names and serializes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from shapeopt.formats.model import Model
from shapeopt.formats.names import Names, SizeNames
from shapeopt.formats.walk import all_graphs, given_names
from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Tensor
from shapeopt.ir.uop import UOp

COPIED_BYTES = 64  # each body gets its own copy of a constant this small, where shape inference can see it


def emit(graph: Graph, original: Model, keep: Sequence[str] = ()) -> Model:
    """`graph`, in a model that is otherwise `original`. Its outputs past the declared ones are named by `keep`."""
    header = {field.name: value for field, value in original.proto.ListFields() if field.name != "graph"}
    model = replace(original, proto=ModelProto(**header), weights={})
    Emitter(graph, original, model).main_graph(keep)
    return model


class Emitter:
    def __init__(self, graph: Graph, original: Model, model: Model) -> None:
        self.graph, self.original, self.model = graph, original, model
        graphs = list(all_graphs(original.proto.graph))
        nodes = [node for each in graphs for node in each.node]
        self.tensors = Names({name for node in nodes for name in node.output}.union(*map(given_names, graphs)))
        self.nodes = Names({node.name for node in nodes})
        self.annotated = {t.name: t for each in graphs for t in each.initializer if t.doc_string or t.metadata_props}
        self.sizes = SizeNames(original.proto.graph, graph)
        readers = Counter(u for each in graph.nested() for u in each.order if u.op is Op.CONST)
        self.shared = {u for u, count in readers.items() if count > 1 and u.arg_as(Tensor).nbytes > COPIED_BYTES}
        self.top: dict[UOp, str] = {}

    def main_graph(self, keep: Sequence[str]) -> None:
        proto = self.model.proto.graph
        self._open(proto, self.graph)
        outputs = [*(value.name for value in proto.output), *keep]
        self.tensors.taken.update(given_names(proto), outputs)
        self.top |= {param: param.name for param in self.graph.params}
        self._fill(proto, self.graph, self.top, outputs)
        for value, u in zip(proto.output, self.graph.outputs):
            self.sizes.correct(value, u.type)

    def _open(self, proto: GraphProto, graph: Graph) -> None:
        proto.MergeFromString(graph.interface)
        for default in proto.initializer:
            default.CopyFrom(self._initializer(default.name, self.original.tensor(default)))

    def _initializer(self, name: str, tensor: Tensor) -> TensorProto:
        proto = self.model.store(name, tensor)
        if name in self.annotated:
            proto.doc_string = self.annotated[name].doc_string
            proto.metadata_props.extend(self.annotated[name].metadata_props)
        return proto

    def _body(self, proto: GraphProto, graph: Graph, captured: Sequence[str], *, standard: bool) -> None:
        """Standard operators go by position, so their bodies' names can change where they would clash."""
        self._open(proto, graph)
        fixed = {tensor.name for tensor in proto.initializer} | {t.values.name for t in proto.sparse_initializer}
        for value in (*proto.input, *proto.output):
            if standard and value.name not in fixed:
                value.name = self.tensors.claim(value.name, "value")
            self.tensors.taken.add(value.name)
        names = {param: param.name for param in graph.params} | dict(zip(graph.params, (v.name for v in proto.input)))
        self._fill(proto, graph, names | dict(zip(graph.captures, captured)), [value.name for value in proto.output])

    def _fill(self, proto: GraphProto, graph: Graph, names: dict[UOp, str], outputs: Sequence[str]) -> None:
        wanted: dict[UOp, str] = {}
        for u, name in zip(graph.outputs, outputs):
            if u.op is not Op.CONST or names is self.top:
                wanted.setdefault(u, name)
        picks: dict[UOp, dict[object, UOp]] = {}
        for u in graph.order:
            if u.op is Op.PICK:
                picks.setdefault(u.src[0], {})[u.arg] = u
        described = {value.name for value in (*proto.value_info, *proto.output)}
        for u in graph.order:
            if u.op is Op.ABSENT:
                names[u] = ""
            elif u.op is Op.CONST:
                names[u] = self._constant(u, proto, names, wanted.get(u))
            elif isinstance(u.arg, Node):
                node = self._node(proto, u, u.arg, [names[source] for source in u.src])
                for index, type in enumerate(u.arg.outputs):
                    value = u if len(u.arg.outputs) == 1 else picks.get(u, {}).get(index, u)
                    is_read = value is not u or len(u.arg.outputs) == 1
                    name = (
                        wanted.get(value) or self.tensors.claim(value.name * is_read, node.op_type.lower())
                        if type
                        else ""
                    )
                    node.output.append(name)
                    names[value] = name
                    if type and name not in described and type.dtype is not None and type.shape is not None:
                        self.sizes.describe(proto.value_info.add(name=name), type)
        for name, u in dict(zip(outputs, graph.outputs)).items():
            if names[u] != name:
                proto.node.add(op_type="Identity", input=[names[u]], output=[name])

    def _constant(self, u: UOp, proto: GraphProto, names: dict[UOp, str], name: str | None) -> str:
        if u in self.shared:
            proto, names = self.model.proto.graph, self.top
        if u not in names:
            names[u] = name or self.tensors.claim(u.name, "const")
            proto.initializer.append(self._initializer(names[u], u.arg_as(Tensor)))
        return names[u]

    def _node(self, graph: GraphProto, u: UOp, node: Node, sources: list[str]) -> NodeProto:
        position = len(sources) - node.captures
        proto = graph.node.add(op_type=node.op_type, input=sources[:position], domain=node.domain or None)
        if node.overload:
            proto.overload = node.overload
        origin = next((o for o in u.origins if o.op_type == node.op_type and o.name not in self.nodes.taken), None)
        if origin is None or origin.name:
            proto.name = self.nodes.claim(origin.name if origin else "", node.op_type)
        if origin:
            proto.MergeFromString(origin.annotations)
        proto.attribute.extend(map(AttributeProto.FromString, node.encoded))
        proto.attribute.extend(_attribute(name, value) for name, value in node.attrs)
        lists: dict[str, AttributeProto] = {}
        for name, body, is_listed in node.bodies:
            if name not in lists:
                lists[name] = proto.attribute.add(name=name, type="GRAPHS" if is_listed else "GRAPH")
            captured = sources[position : (position := position + len(body.captures))]
            self._body(
                lists[name].graphs.add() if is_listed else lists[name].g, body, captured, standard=not node.domain
            )
        return proto


def _attribute(name: str, value: object) -> AttributeProto:
    if isinstance(value, np.dtype):
        value = helper.np_dtype_to_tensor_dtype(value)
    elif isinstance(value, UOp):
        value = numpy_helper.from_array(value.values)
    return helper.make_attribute(name, value)


def standalone(graph: Graph, original: Model) -> ModelProto:
    """A model of a graph without parameters, for a runtime to evaluate."""
    outputs = [helper.make_empty_tensor_value_info(f"result_{index}") for index in range(len(graph.outputs))]
    shell = GraphProto(name="constants", output=outputs)
    proto = ModelProto(ir_version=original.proto.ir_version, opset_import=original.proto.opset_import, graph=shell)
    return emit(replace(graph, interface=shell.SerializeToString()), Model(proto)).to_proto()
