"""Convert a model to another opset and refuse what would change its meaning."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    __version__,
    checker,
    defs,
    helper,
    numpy_helper,
    shape_inference,
    version_converter,
)

from shapeopt.errors import BadInput
from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.formats.model import Model, clear_location, is_external, make_external
from shapeopt.formats.walk import all_graphs, all_nodes, all_tensors, declarations

_PLACE = b"a weight that shapeopt keeps at "
_ALONG_AXIS = ("Softmax", "LogSoftmax", "Hardmax")
_NEWER_MODES = {  # and the opset that brought them
    "Pad": (19, {b"wrap"}),
    "Resize": (19, {b"half_pixel_symmetric"}),
    "ScatterElements": (18, {b"max", b"min"}),
    "ScatterND": (18, {b"max", b"min"}),
}


def opset_of(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAIN), 0)


def require_known(model: ModelProto, opset: int) -> None:
    """The installed onnx must know both ends of a conversion, or it would take a newer operator for an older one."""
    newest, known = max(opset_of(model), opset), defs.onnx_opset_version()
    if newest > known and opset_of(model) not in (0, opset):
        raise _refusal(opset, f"onnx {__version__} knows opsets up to {known}, not {newest}")


def convert_opset(model: Model, opset: int) -> Model:
    """With onnx's converter, which knows the way up and little of the way down."""
    result = model.copy()
    imports = [entry for entry in result.proto.opset_import if entry.domain in DEFAULT_DOMAIN]
    if not imports or imports[0].version == opset:
        return model
    _forget_shapes((bare := model.copy()).proto)  # the converter would stop at a stale one
    try:
        converted = _converted(bare, opset)
    except Exception as error:  # the converter's errors share no base class
        raise _refusal(opset, str(error).rpartition("failed: ")[2]) from None
    for node, change in _changes(model.proto.graph, converted, imports[0].version, opset):
        raise _node_refusal(opset, node, change)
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


def _converted(model: Model, opset: int) -> GraphProto:
    """An older converter forgets where a weight is, so its place goes through as its data."""
    for tensor, _ in model.hollow_tensors():
        place = tensor.external_data[0].value.encode()
        clear_location(tensor)
        tensor.raw_data = _PLACE + place
    converted = version_converter.convert_version(model.proto, opset)
    for tensor, _ in all_tensors(converted):
        if tensor.raw_data.startswith(_PLACE):
            make_external(tensor, location=tensor.raw_data.removeprefix(_PLACE).decode())
    return converted.graph


def has_other_form(op_type: str, opset: int, newer: int) -> bool:
    """Whether the operator is missing in `opset`, or has other inputs, attributes or defaults than in `newer`."""
    return _form(op_type, opset) != _form(op_type, newer)


def restated(model: Model, opset: int, asked: int) -> Model:
    """`model`, whose nodes are changed to say the same in the older `opset`, on the way to the one `asked` for."""
    proto, newer = model.proto, opset_of(model.proto)
    for node, change in _changes(proto.graph, proto.graph, newer, opset):
        raise _node_refusal(asked, node, change)
    constants = {t.name: t for graph in all_graphs(proto.graph) for t in graph.initializer if not is_external(t)}
    constants = {name: constants[name] for name in constants.keys() - {value.name for value in proto.graph.input}}
    for node in all_nodes(proto.graph):
        is_standard = node.domain in DEFAULT_DOMAIN and defs.has(node.op_type, newer)
        if is_standard and (obstacle := _restate(node, opset, newer, constants, proto.graph)):
            raise _node_refusal(asked, node, obstacle)
    for entry in proto.opset_import:
        entry.version = opset if entry.domain in DEFAULT_DOMAIN else entry.version
    _check_types(proto, asked)
    return model


def _check_types(model: ModelProto, asked: int) -> None:
    """An operator may have taken fewer types."""
    try:
        shape_inference.infer_shapes(model, check_type=True)
    except shape_inference.InferenceError as error:
        if "unsupported type" in str(error):
            raise _refusal(asked, str(error)) from None


def _restate(node: NodeProto, opset: int, newer: int, constants: dict[str, TensorProto], main: GraphProto) -> str:
    """Returns what is in the way, if anything is."""
    if not defs.has(node.op_type, opset):
        return "has no spelling there"
    old, new = defs.get_schema(node.op_type, opset), defs.get_schema(node.op_type, newer)
    name = new.inputs[-1].name if len(node.input) == len(new.inputs) > 1 else ""
    if name in old.attributes and (source := node.input.pop()):
        if source not in constants:
            return f"needs its {name} as a constant there"
        if (values := numpy_helper.to_array(constants[source]).tolist()) != []:
            node.attribute.append(helper.make_attribute(name, values))
    if len(node.input) > old.max_input:
        return f"has no input {new.inputs[-1].name} there"
    for attribute in [each for each in node.attribute if each.name not in old.attributes]:
        if not _can_go(attribute, node, new, constants):
            return f"has no attribute {attribute.name} there"
        node.attribute.remove(attribute)
    if node.op_type in _ALONG_AXIS and opset < 13 <= newer and _attribute(node, "axis", None) is None:
        node.attribute.append(helper.make_attribute("axis", -1))
    if node.op_type == "GridSample" and opset < 20 <= newer:
        for mode in (each for each in node.attribute if each.name == "mode" and each.s != b"nearest"):
            mode.s = b"bi" + mode.s
    if node.op_type == "Resize" and opset < 13 and "" in node.input[1:3]:  # they could not be left out yet
        main.initializer.append(helper.make_tensor(empty := f"{node.output[0]}/empty", TensorProto.FLOAT, [0], []))
        node.input[1:3] = [name or empty for name in node.input[1:3]]
    return ""


def _can_go(
    attribute: AttributeProto, node: NodeProto, schema: defs.OpSchema, constants: dict[str, TensorProto]
) -> bool:
    value, known = helper.get_attribute_value(attribute), schema.attributes.get(attribute.name)
    if known and known.default_value.type and value == helper.get_attribute_value(known.default_value):
        return True
    if attribute.name == "allowzero":  # only an empty tensor could tell
        return node.input[1] not in constants or bool(numpy_helper.to_array(constants[node.input[1]]).all())
    return attribute.name == "dilations" and set(value) == {1}


@cache
def _form(op_type: str, opset: int) -> object:
    if not defs.has(op_type, opset):
        return None
    schema = defs.get_schema(op_type, opset)
    return schema.max_input, {name: attribute.default_value for name, attribute in schema.attributes.items()}


def _forget_shapes(model: ModelProto) -> None:
    """What a body declares of its outputs stays: it decides the shape of an empty result."""
    for value in (*model.graph.output, *(value for graph in all_graphs(model.graph) for value in graph.value_info)):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def _node_refusal(opset: int, node: NodeProto, reason: str) -> BadInput:
    return _refusal(opset, f"the {node.op_type} that makes {node.output[0]!r} {reason}")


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
            case op_type if op_type in _ALONG_AXIS and new < 13 <= old:
                if _attribute(node, "axis", -1) not in (-1, ranks.get(node.output[0], 0) - 1):
                    yield node, "would cover all the axes after its own"
            case "Resize" if old == 10 < new and _attribute(node, "mode", b"nearest") == b"nearest":
                if not _only_enlarges(node.input[1], graph):
                    yield node, "may shrink its input, and would then pick other elements"
            case "GroupNormalization" if (old < 21) != (new < 21):
                yield node, "has parameters for each group before opset 21, and for each channel from there on"
            case "DFT" if new < 20 <= old and not any(node.input[2:]):
                yield node, "has another default axis there"
            case "RoiAlign" if new < 16 <= old:
                yield node, "places its regions otherwise there"
            case str(op_type) if op_type in _NEWER_MODES and new < _NEWER_MODES[op_type][0] <= old:
                if modes := _NEWER_MODES[op_type][1].intersection(attribute.s for attribute in node.attribute):
                    yield node, f"has no mode {min(modes).decode()} there"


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
