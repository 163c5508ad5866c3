"""Convert a model to another opset and refuse what would change its meaning."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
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
from shapeopt.formats.walk import all_graphs, all_nodes, all_tensors

_PLACE = b"a weight that shapeopt keeps at "
_OLDEST_IR = 4  # before it, each initializer had to be an input
_IR_OF_TYPES = {16: 4, 20: 9, 22: 10, 23: 11, 24: 12, 26: 13}  # for the element types up to each number


def opset_of(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAIN), 0)


def require_known(model: ModelProto, opset: int) -> None:
    """The installed onnx must know both ends of a conversion, or it would take a newer operator for an older one."""
    newest, known = max(opset_of(model), opset), defs.onnx_opset_version()
    if newest > known and opset_of(model) not in (0, opset):
        raise refusal(opset, f"onnx {__version__} knows opsets up to {known}, not {newest}")


def convert_opset(model: Model, opset: int) -> Model:
    """With onnx's converter, which knows the way up, and the way down from opset 7."""
    result = model.copy()
    imports = [entry for entry in result.proto.opset_import if entry.domain in DEFAULT_DOMAIN]
    if not imports or imports[0].version == opset:
        return model
    _forget_shapes((bare := model.copy()).proto)  # the converter would stop at a stale one
    try:
        converted = _converted(bare, opset)
    except Exception as error:  # the converter's errors share no base class
        raise refusal(opset, _obstacle(model.proto, str(error))) from None
    for node, change in _changes(model.proto.graph, imports[0].version, opset):
        raise refusal(opset, f"the {node.op_type} that makes {node.output[0]!r} {change}")
    graph = result.proto.graph
    for name in ("node", "initializer"):  # the converter drops metadata and sparse tensors, so take only these
        graph.ClearField(name)
        getattr(graph, name).extend(getattr(converted, name))
    _restore_notes(model.proto.graph, graph)
    for entry in imports:
        entry.version = opset
    require_valid(result.proto, model.proto, opset)
    return result


def _obstacle(model: ModelProto, complaint: str) -> str:
    """The converter's complaints name the operator in many ways."""
    words = set(re.findall(r"\w+", complaint.rpartition("failed: ")[2]))
    named = next((node.op_type for node in all_nodes(model.graph) if node.op_type in words), "")
    what = f"the {named} nodes" if named else "the model"
    return f"onnx's converter cannot take {what} there from opset {opset_of(model)}"


def require_valid(result: ModelProto, original: ModelProto, asked: int) -> None:
    if (complaint := _complaint(result)) and not _complaint(original):
        if found := re.search(r".*op_type:(\w+).* unsupported type: (\S+)", complaint, re.DOTALL):
            raise refusal(asked, f"a node of type {found[1]} has the unsupported type {found[2]} there")
        raise refusal(asked, f"the result would not be valid: {complaint}")


def least_ir_version(model: ModelProto) -> int:
    """That of its opsets, or a newer one if it holds something that came later."""
    graphs = list(all_graphs(model.graph))
    domains = {*DEFAULT_DOMAIN, *(node.domain for node in all_nodes(model.graph))}
    imports = [entry for entry in model.opset_import if entry.domain in domains]
    needs = [_OLDEST_IR, helper.find_min_ir_version_for(imports, ignore_unknown=True)]
    needs += [6 for graph in graphs if graph.sparse_initializer]
    needs += [10 if function.overload else 9 if function.attribute_proto else 8 for function in model.functions]
    needs += [11 for field, _ in model.ListFields() if field.name == "configuration"]
    types = [value.type for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info)]
    elements = {tensor.data_type for tensor, _ in all_tensors(model)}
    for type in types:  # which grows by what the containers hold
        elements.add(type.tensor_type.elem_type)
        needs += [8] * (type.WhichOneof("value") in ("optional_type", "sparse_tensor_type"))
        types += [getattr(type, kind).elem_type for kind in ("sequence_type", "optional_type") if type.HasField(kind)]
    needs.append(next((ir for last, ir in _IR_OF_TYPES.items() if max(elements, default=0) <= last), model.ir_version))
    return min(max(needs), max(model.ir_version, _OLDEST_IR))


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


def refusal(opset: int, reason: str) -> BadInput:
    return BadInput(f"--opset: cannot convert to opset {opset}: {' '.join(reason.split())}")


def _complaint(model: ModelProto) -> str:
    try:
        checker.check_model(model)
        shape_inference.infer_shapes(model, check_type=True)
    except checker.ValidationError as error:
        return str(error)
    except shape_inference.InferenceError as error:
        return str(error) * ("unsupported type" in str(error))
    return ""


def _changes(graph: GraphProto, old: int, new: int) -> Iterator[tuple[NodeProto, str]]:
    """The nodes that the converter leaves valid but different on its way up, and how."""
    for node in all_nodes(graph):
        match node.op_type if node.domain in DEFAULT_DOMAIN else "":
            case "Resize" if old == 10 < new and _attribute(node, "mode", b"nearest") == b"nearest":
                if not _only_enlarges(node.input[1], graph):
                    yield node, "may shrink its input, and would then pick other elements"
            case "GroupNormalization" if old < 21 <= new:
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
