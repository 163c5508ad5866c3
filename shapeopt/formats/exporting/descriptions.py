"""The `value_info` of the written model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import GraphProto, ValueInfoProto

from shapeopt.formats.exporting.names import SizeNames
from shapeopt.formats.model import Model
from shapeopt.formats.walk import declarations
from shapeopt.ir import dim
from shapeopt.ir.args import Node, Type
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp

MOST_GROWTH, FREE_BYTES = 0.018, 1024  # for what a runtime could infer for itself
SIZED_BY_OPERANDS = {"Reshape", "Expand", "ConstantOfShape"}
IN_PLACE = {"Relu", "LeakyRelu", "Clip", "HardSigmoid", "ThresholdedRelu", "Elu"}
NAMED, NAMELESS = "dim_param", None  # the kinds of a free size
UNKNOWN = "unk__"  # tract ignores a size whose name starts so, and for any other name refuses a concrete input shape


class NodeOutput(NamedTuple):
    """One output of a written node."""

    graph: GraphProto
    name: str
    old_name: str  # in the original
    type: Type
    producer: UOp


class Descriptions:
    def __init__(self, original: Model, sizes: SizeNames) -> None:
        self.original, self.sizes = original, sizes
        self.declared = declarations(original.proto.graph)
        self.results: list[NodeOutput] = []

    def write(self, model: Model) -> None:
        """Describe every result, or, where the file would grow too much, those that a runtime cannot infer."""
        old = _stored_bytes(self.original)
        room = old + max(old * MOST_GROWTH, FREE_BYTES) - _stored_bytes(model)
        spare: list[NodeOutput] = []
        # onnxruntime holds a buffer for the next tensor of the same named sizes, which volumes cannot afford.
        sums = _sums_over_planes(self.results)
        wary = [result.producer for result in self.results if _is_wary(result)]
        residuals, activations = _residual_terms(wary), _in_place_activations(wary)
        activated = {u.src[0] for u in activations}
        for result in self.results:
            if result.producer in activated:
                room -= self._describe(result, own_names=(NAMED, NAMELESS))
            elif result.producer in residuals:
                room -= self._describe(result, own_names=(NAMELESS,))
            elif result.producer in activations:
                room -= self._describe(result)
            elif self._notes(result) or (_must_be_named(result) if sums else not _is_inferable(result)):
                room -= self._describe(result, sums.get(result.producer))
            elif not sums:
                spare.append(result)
        if self._bytes(spare) <= room:
            for result in spare:
                self._describe(result)

    def _bytes(self, results: Sequence[NodeOutput]) -> int:
        def prefixes(r: NodeOutput) -> int:
            return _is_wary(r) and len(UNKNOWN) * sum(not isinstance(size, int) for size in r.type.shape or ())

        typed = filter(_is_typed, results)
        return sum(len(r.name) + self.sizes.type_proto(r.type, r.name).ByteSize() + prefixes(r) + 6 for r in typed)

    def _notes(self, result: NodeOutput) -> ValueInfoProto | None:
        old = self.declared.get(result.old_name)
        return old if old and (old.doc_string or old.metadata_props) else None

    def _describe(self, result: NodeOutput, batch_of: str | None = None, own_names: Collection[str | None] = ()) -> int:
        """Returns the bytes that it took.

        A dynamic batch is named after the tensor `batch_of`. Sizes of the kinds in `own_names` are named for this one.
        """
        old, node = self.declared.get(result.old_name), result.producer.arg_as(Node)
        if _is_typed(result):
            type = self.sizes.type_proto(result.type, result.name)
        elif old and (node.identity or self._notes(result)):
            type = old.type  # only the model's author knows the results of a custom operator
        else:
            return 0
        value = result.graph.value_info.add(name=result.name, type=type)
        if batch_of and (batch := value.type.tensor_type.shape.dim[0]).dim_param:
            batch.dim_param = f"{batch_of}_dim0"
        for axis, size in enumerate(value.type.tensor_type.shape.dim if _is_wary(result) else ()):
            if size.WhichOneof("value") in own_names:
                size.dim_param = f"{result.name}_dim{axis}"
            if size.dim_param and not size.dim_param.startswith(UNKNOWN):
                size.dim_param = UNKNOWN + size.dim_param
        if notes := self._notes(result):
            value.MergeFrom(ValueInfoProto(doc_string=notes.doc_string or None, metadata_props=notes.metadata_props))
        return value.ByteSize() + 2


def _must_be_named(result: NodeOutput) -> bool:
    """An Add is fused into the Conv of an image only if their sizes are named."""
    node = result.producer.arg_as(Node)
    return bool(node.identity) or (node.op_type in ("Conv", "Add") and len(result.type.shape or ()) == 4)


def _is_wary(result: NodeOutput) -> bool:
    return result.producer.arena.dialect.wary_size_names


def _in_place_activations(nodes: Sequence[UOp]) -> set[UOp]:
    """Those that onnxruntime would run in place, if it saw that their sizes are their operand's.

    In WebAssembly their loops are then not vectorized, and take 25 times as long. A Conv fuses its activation.
    """
    readers = Counter(x for u in nodes for x in u.src)
    activations = (u for u in nodes if u.arg_as(Node).op_type in IN_PLACE and dim.static(u.type.shape or ()) is None)
    return {
        u for u in activations if isinstance((x := u.src[0]).arg, Node) and x.arg.op_type != "Conv" and readers[x] == 1
    }


def _residual_terms(nodes: Sequence[UOp]) -> set[UOp]:
    """The terms of each Add of two sequences.

    A quantizer's shape inference would give their sizes equal names, and onnxruntime then fuse a slower norm.
    """
    adds = (u for u in nodes if u.arg_as(Node).op_type == "Add")
    return {x for u in adds if all(len(x.type.shape or ()) == 3 for x in u.src) for x in u.src}


def _sums_over_planes(results: Sequence[NodeOutput]) -> dict[UOp, str]:
    """The Convs over planes and the Adds of them, each with the name of the sum that it ends in."""
    terms: set[UOp] = set()
    for u in (result.producer for result in results):
        is_sum = u.arg_as(Node).op_type == "Add" and all(x in terms and x.shape[0] == u.shape[0] for x in u.src)
        if is_sum or _convolves_planes(u):
            terms.add(u)
    sums: dict[UOp, str] = {}
    for result in reversed(results):
        if (u := result.producer) in terms:
            sums |= dict.fromkeys(terms.intersection(u.src), sums.setdefault(u, result.name))
    return sums


def _convolves_planes(u: UOp) -> bool:
    """Whether `u` is a Conv over a Gather of the planes of a volume."""
    image = u.src[0] if u.arg_as(Node).op_type == "Conv" else u
    is_gathered = image is not u and isinstance(image.arg, Node) and image.arg.op_type == "Gather"
    return is_gathered and [len(x.type.shape or ()) for x in image.src] == [3, 2]


def _is_typed(result: NodeOutput) -> bool:
    return result.type.dtype is not None and result.type.shape is not None


def _is_inferable(result: NodeOutput) -> bool:
    """Runtimes hand sizes on from an operator's inputs, but neither compute with them nor follow size operands."""
    node, sources = result.producer.arg_as(Node), result.producer.src
    if node.identity or (node.op_type in SIZED_BY_OPERANDS and sources[-1].op is not Op.CONST):
        return False
    given = [size for source in sources for size in source.type.shape or ()]
    is_given = all(isinstance(size, int) or size in given for size in result.type.shape or ())
    return is_given and all(source.type.shape is not None for source in sources)


def _stored_bytes(model: Model) -> int:
    return model.proto.ByteSize() + sum(tensor.nbytes for tensor in model.weights.values())
