"""Convert a model to another opset with onnx's converter, and refuse what that gets wrong."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, checker, helper, numpy_helper, version_converter

from shapeopt.errors import BadInput
from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.formats.model import Model, is_external
from shapeopt.formats.walk import all_graphs, all_nodes, declarations


def convert_opset(model: Model, opset: int) -> Model:
    result = model.copy()
    imports = [entry for entry in result.proto.opset_import if entry.domain in DEFAULT_DOMAIN]
    if not imports or imports[0].version == opset:
        return model
    try:
        converted = version_converter.convert_version(model.proto, opset).graph
    except Exception as error:  # the converter's errors share no base class
        raise _refusal(opset, str(error).rpartition("failed: ")[2]) from None
    for node, change in _changes(model.proto.graph, converted, imports[0].version, opset):
        raise _refusal(opset, f"the {node.op_type} that makes {node.output[0]!r} {change}")
    graph = result.proto.graph
    for name in ("node", "initializer"):  # the converter drops metadata and sparse tensors, so take only these
        graph.ClearField(name)
        getattr(graph, name).extend(getattr(converted, name))
    _restore_notes(model.proto.graph, graph)
    for entry in imports:
        entry.version = opset
    if (complaint := _complaint(result.proto)) and not _complaint(model.proto):
        raise _refusal(opset, complaint)
    return result


def _refusal(opset: int, reason: str) -> BadInput:
    return BadInput(f"--opset: cannot convert to opset {opset}: {' '.join(reason.split())}")


def _complaint(model: ModelProto) -> str:
    try:
        checker.check_model(model)
    except checker.ValidationError as error:
        return str(error)
    return ""


def _changes(graph: GraphProto, converted: GraphProto, old: int, new: int) -> Iterator[tuple[NodeProto, str]]:
    """The nodes that the converter leaves valid but different, and how."""
    ranks = {name: len(value.type.tensor_type.shape.dim) for name, value in declarations(converted).items()}
    for node in all_nodes(graph):
        match node.op_type if node.domain in DEFAULT_DOMAIN else "":
            case "Softmax" | "LogSoftmax" | "Hardmax" if new < 13 <= old:
                if _attribute(node, "axis", -1) not in (-1, ranks.get(node.output[0], 0) - 1):
                    yield node, "would cover all the axes after its own"
            case "Resize" if old == 10 < new and _attribute(node, "mode", b"nearest") == b"nearest":
                if not _only_enlarges(node.input[1], graph):
                    yield node, "may shrink its input, and would then pick other elements"
            case "GroupNormalization" if (old < 21) != (new < 21):
                yield node, "has parameters for each group before opset 21, and for each channel from there on"


def _attribute(node: NodeProto, name: str, default: object) -> object:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _only_enlarges(scales: str, graph: GraphProto) -> bool:
    found = [tensor for each in all_graphs(graph) for tensor in each.initializer if tensor.name == scales]
    found += [n.attribute[0].t for n in all_nodes(graph) if n.op_type == "Constant" and scales in n.output]
    return bool(found) and all(t.dims and not is_external(t) and numpy_helper.to_array(t).min() >= 1 for t in found)


def _restore_notes(old: GraphProto, new: GraphProto) -> None:
    noted = {(node.op_type, *node.output): node for node in all_nodes(old) if node.metadata_props}
    for node in all_nodes(new):
        if (source := noted.get((node.op_type, *node.output))) and not node.metadata_props:
            node.metadata_props.extend(source.metadata_props)
