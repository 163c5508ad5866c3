"""What to feed in place of the outputs of a node that was cut out: the type and the shape that their readers need."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from onnx import NodeProto, TensorProto, TypeProto, ValueInfoProto, defs, helper, shape_inference

from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.formats.edits.opsets import opset_of
from shapeopt.formats.walk import declarations
from shapeopt.runtime.dataflow import Dataflow, moves
from shapeopt.runtime.runnable import Runnable
from shapeopt.verification.cutting.cut import CutNode, home

_LIKELIEST_TYPES = ("float", "int64", "int32", "bool", "uint8", "string")
# By operator, the rank of each operand. None where it is free, or that of another operand.
_RANKS: dict[str, tuple[int | None, ...]] = {
    "BatchNormalization": (None, 1, 1, 1, 1), "InstanceNormalization": (None, 1, 1), "ConstantOfShape": (1,),
    "Conv": (None, None, 1), "ConvTranspose": (None, None, 1), "DepthToSpace": (4,), "SpaceToDepth": (4,),
    "Expand": (None, 1), "Gemm": (2, 2, 1), "GridSample": (4, 4), "GRU": (3, 3, 3, 2, 1, 3), "If": (0,),
    "LayerNormalization": (None, 1, 1), "LSTM": (3, 3, 3, 2, 1, 3, 3), "NonMaxSuppression": (3, 3, 0, 0, 0),
    "Pad": (None, 1, 0), "Range": (0, 0, 0), "Reshape": (None, 1), "RNN": (3, 3, 3, 2, 1, 3), "RoiAlign": (4, 2, 1),
    "Slice": (None, 1, 1, 1, 1), "Split": (None, 1), "Tile": (None, 1), "TopK": (None, 1), "Clip": (None, 0, 0),
}  # fmt: skip


def stand_ins(
    runnable: Runnable, originals: Sequence[CutNode], shapes: Mapping[str, Sequence[int]], *, free: bool
) -> dict[str, ValueInfoProto]:
    """The outputs of `originals` to be generated. The others repeat the node's first operand.

    With `free`, all that are read are generated, and none is taken to be shaped like that operand.
    """
    found, known = {}, _known_types(runnable.flow) if originals else {}
    for each in originals:
        graph, first = home(runnable, each), "".join(each.node.input[:1])
        declared = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
        operand = known.get(first, TypeProto.Tensor())
        for output in filter(None, each.node.output):
            name, given = each.stand_in(output), declared.get(output, TypeProto.Tensor())
            element = given.elem_type or _element_type(output, runnable.flow, known, operand.elem_type)
            kind = TypeProto.Tensor(elem_type=element or operand.elem_type * (not free) or TensorProto.FLOAT)
            is_read, is_other = bool(runnable.flow.readers[output]), 0 != operand.elem_type != kind.elem_type
            if given.elem_type and given.HasField("shape"):
                is_weight = not free and runnable.flow.constant(first) and _could_be(given, operand)
                kind.shape.CopyFrom((operand if is_weight else given).shape)
            elif name in shapes:
                pass
            elif not (is_read and (free or is_other)):
                continue
            elif (rank := _rank(output, runnable.flow, known)) is not None and (free or rank != len(operand.shape.dim)):
                kind = helper.make_tensor_type_proto(kind.elem_type, [None] * rank).tensor_type
            elif not free and operand.HasField("shape"):
                kind.shape.CopyFrom(operand.shape)
            found[name] = helper.make_value_info(name, TypeProto(tensor_type=kind))
    return found


def _known_types(flow: Dataflow) -> dict[str, TypeProto.Tensor]:
    graph = flow.graph
    with suppress(shape_inference.InferenceError):
        graph = shape_inference.infer_shapes(flow.model.proto).graph
    types = {name: value.type for name, value in declarations(graph).items()}
    types |= {name: helper.make_tensor_type_proto(t.data_type, t.dims) for name, t in flow.initializers.items()}
    return {name: kind.tensor_type for name, kind in types.items() if kind.tensor_type.elem_type}


def _could_be(declared: TypeProto.Tensor, actual: TypeProto.Tensor) -> bool:
    pairs = zip(declared.shape.dim, actual.shape.dim)
    same_rank = actual.HasField("shape") and len(declared.shape.dim) == len(actual.shape.dim)
    return same_rank and all(a.dim_value <= 0 or a.dim_value == b.dim_value for a, b in pairs)


def _element_type(name: str, flow: Dataflow, known: Mapping[str, TypeProto.Tensor], preferred: int) -> int:
    """That of a tensor which a reader needs to be of the same type, or else one that all readers take. 0 for any."""
    choices = [*filter(None, [preferred]), *(TensorProto.DataType.Value(kind.upper()) for kind in _LIKELIEST_TYPES)]
    for formal, alike in _formals(name, flow):
        if types := [known[other].elem_type for other in alike if other in known and other != name]:
            return int(types[0])
        choices = [code for code in choices if f"tensor({TensorProto.DataType.Name(code).lower()})" in formal.types]
    return next(iter(choices), 0)


def _formals(name: str, flow: Dataflow) -> Iterator[tuple[defs.OpSchema.FormalParameter, list[str]]]:
    """The parameters that `name` is given as, each with the node's other tensors of that type."""
    opset = opset_of(flow.model.proto)

    def keeps_type(node: NodeProto, position: int) -> bool:
        return moves(node, position) and node.op_type not in ("Cast", "DequantizeLinear")

    for node, position in flow.uses(name, keeps_type):
        if node.domain in DEFAULT_DOMAIN and defs.has(node.op_type, opset):
            schema = defs.get_schema(node.op_type, opset)
            sides = (schema.inputs, node.input), (schema.outputs, node.output)
            tensors = [(side[min(i, len(side) - 1)], each) for side, names in sides for i, each in enumerate(names)]
            formal = tensors[position][0]
            alike = [each for other, each in tensors if other.type_str == formal.type_str and other.is_homogeneous]
            yield formal, alike


def _rank(name: str, flow: Dataflow, known: Mapping[str, TypeProto.Tensor]) -> int | None:
    for node, position in flow.readers[name]:
        lists = {attribute.name: attribute.ints for attribute in node.attribute}
        if (rank := dict(enumerate(_RANKS.get(node.op_type, ()))).get(position)) is not None:
            return rank
        if "kernel_shape" in lists or "perm" in lists:
            return len(lists.get("perm", ())) or len(lists["kernel_shape"]) + 2
        alike = {"Concat": node.input, "Conv": node.input[:2], "ConvTranspose": node.input[:2]}.get(node.op_type, ())
        if ranks := [len(known[other].shape.dim) for other in alike if other in known and known[other].shape.dim]:
            return ranks[0]
    return None
