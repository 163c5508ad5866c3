"""Cut out nodes that onnxruntime cannot load: what they read is compared, and what they wrote is fed to both."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from shapeopt.formats.domains import DEFAULT_DOMAIN, operator_name
from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.walk import all_graphs, all_nodes
from shapeopt.runtime.dataflow import counterparts
from shapeopt.runtime.refusals import unknown_operator
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.cutting import bodies
from shapeopt.verification.cutting.hoist import hoisted


class Changed(Exception):
    """The candidate lacks a node that had to stay as it was."""


@dataclass(frozen=True)
class CutNode:
    """A node of the original that is cut out."""

    node: NodeProto
    index: int
    """In the original's `Dataflow.nodes`."""
    nest: bodies.Nest

    def stand_in(self, output: str) -> str:
        """The input that takes the place of `output`. Two bodies may use one name."""
        return f"{output}#{self.index}" if self.nest else output


def foreign(runnable: Runnable, operators: Collection[str]) -> list[CutNode]:
    found = (CutNode(runnable.flow.nodes[index], index, nest) for index, nest in bodies.nests(runnable.flow).items())
    return [each for each in found if operator_name(each.node) in operators]


def missing_operators(nodes: Sequence[CutNode]) -> list[str]:
    """Those in ONNX's own domains, for which nobody expects to need a plugin."""
    return sorted({each.node.op_type for each in nodes if each.node.domain in (*DEFAULT_DOMAIN, "ai.onnx.ml")})


def opened(runnable: Runnable, operators: Collection[str]) -> Runnable:
    """`runnable` with its functions inlined, if they hold one of `operators`, and with the bodies of these hoisted."""
    inside = {operator_name(node) for function in runnable.model.proto.functions for node in all_nodes(function)}
    return hoisted(runnable if inside.isdisjoint(operators) else _inlined(runnable), operators)


def unknown_in_functions(runnable: Runnable, engine: Engine, settings: VerifySettings) -> str | None:
    """onnxruntime only says that it cannot type such a function. Once that is inlined, it names the operator."""
    try:
        if runnable.model.proto.functions:
            with _inlined(runnable).session(engine, settings):
                pass
    except Refused as refusal:
        return unknown_operator(refusal)
    return None


def _inlined(runnable: Runnable) -> Runnable:
    return Runnable(inline_functions(runnable.model), None, runnable.watched)


def _twins(originals: Sequence[CutNode], runnable: Runnable) -> list[CutNode | None]:
    """Its own copy of each of `originals`. One in a body may be gone, if no feed shows that the body runs."""
    own = {id(each.node): each for each in foreign(runnable, {operator_name(each.node) for each in originals})}
    found = counterparts([each.node for each in originals], [each.node for each in own.values()])
    for original, twin in zip(originals, found):
        if not (_same_operation(original.node, twin) if twin else original.nest):
            fate = "changed" if twin else "is gone"
            raise Changed(f"{describe(original.node)} cannot be run, so it must be kept, but it {fate}")
    return [own.get(id(twin)) for twin in found]


def _same_operation(a: NodeProto, b: NodeProto) -> bool:
    def key(node: NodeProto) -> object:
        attributes = sorted(node.attribute, key=lambda attribute: attribute.name)
        return node.domain, node.op_type, attributes, [bool(name) for name in node.input], len(node.output)

    return key(a) == key(b)


def describe(node: NodeProto) -> str:
    return f"{node.op_type} '{node.name or node.output[0]}'"


def cut(runnable: Runnable, originals: Sequence[CutNode], fed: Mapping[str, ValueInfoProto]) -> Runnable:
    """Remove the nodes that answer to `originals`. Raises Changed."""
    if not originals:
        return runnable
    runnable = opened(runnable, {operator_name(each.node) for each in originals}).copy()
    main, watched = runnable.flow.graph, dict[str, str]()
    for graph in all_graphs(main):
        del graph.value_info[:]
    main.input.extend(fed.values())
    for original, twin in zip(originals, _twins(originals, runnable)):
        watched |= _watch_operands(runnable, original, twin)
        if twin:
            _replace(home(runnable, twin), twin.node, original, fed)
    return Runnable(runnable.model, None, runnable.watched).watching(watched)


def home(runnable: Runnable, each: CutNode) -> GraphProto:
    return each.nest[-1][1] if each.nest else runnable.flow.graph


def _watch_operands(runnable: Runnable, original: CutNode, twin: CutNode | None) -> dict[str, str]:
    watched = {}
    for position in (position for position, name in enumerate(original.node.input) if name):
        label = f"operand {position} of {original.node.op_type} '{original.stand_in(original.node.output[0])}'"
        if twin and not original.nest and not twin.nest:
            watched[label] = twin.node.input[position]
            continue
        values, sizes = f"operand#{original.index}#{position}", f"sizes#{original.index}#{position}"
        watched |= {f"the shape of {label}": sizes, label: values}
        if twin is None:
            runnable.flow.graph.node.extend(map(bodies.nothing, (values, sizes)))
            continue
        home(runnable, twin).node.append(helper.make_node("Shape", [twin.node.input[position]], [f"{sizes}#own"]))
        bodies.bring_out(runnable.flow.graph, twin.nest, twin.node.input[position], values)
        bodies.bring_out(runnable.flow.graph, twin.nest, f"{sizes}#own", sizes)
    return watched


def _replace(graph: GraphProto, node: NodeProto, original: CutNode, fed: Collection[str]) -> None:
    """An output that is not `fed` repeats the node's first operand."""
    types = {value.name: value.type.tensor_type.elem_type for value in graph.output}
    others = []
    for name, source in zip(node.output, map(original.stand_in, original.node.output)):
        if source in fed:
            others += [helper.make_node("Identity", [source], [name])] * (name != source)
        elif types.get(name):
            others.append(helper.make_node("Cast", node.input[:1], [name], to=types[name]))
        elif name:
            others.append(helper.make_node("Identity", node.input[:1], [name]))
    place = next(place for place, each in enumerate(graph.node) if each is node)
    del graph.node[place]
    for other in others:
        graph.node.insert(place, other)
