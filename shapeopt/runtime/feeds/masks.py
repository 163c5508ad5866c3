"""Tell the inputs that hold only 0 and 1."""

from onnx import NodeProto, TensorProto

from shapeopt.runtime.dataflow import Dataflow, attribute, moves
from shapeopt.runtime.inputs import Input

_MASK_OPERANDS = {
    ("Attention", 3), ("DecoderMaskedMultiHeadAttention", 3), ("EmbedLayerNormalization", 7), ("MultiHeadAttention", 4),
    ("QAttention", 5),
}  # fmt: skip
_FILL = 1e4  # the least that a score is lowered by to rule it out


def is_mask(value: Input, flow: Dataflow) -> bool:
    """By what reads it. Where that leaves it open, as a product does, by its name."""
    if value.container != "tensor" or value.dtype.hasobject:
        return False
    uses = list(flow.uses(value.name, lambda node, position: moves(node, position) and not _makes_booleans(node)))
    if any((node.op_type, position) == ("Gather", 1) for node, position in uses):
        return False
    whole = value.dtype.kind in "iu"
    complements = [node for node, position in uses if node.op_type == "Sub" and _number(flow, node, 1 - position) == 1]
    if any(_is_filled(flow, node.output[0]) for node in complements):
        return True
    if whole and any((node.op_type, position) in _MASK_OPERANDS and node.domain for node, position in uses):
        return True
    if whole and len(value.dims or ()) > 1 and _is_summed_to_lengths(flow, value.name):
        return True
    tests = [_tests_for_zero(flow, node, position) for node, position in uses if not _only_passes(node, position)]
    return (whole and bool(tests) and all(tests)) or "mask" in value.name.lower()


def _is_filled(flow: Dataflow, name: str) -> bool:
    """Does the tensor choose where scores get a huge negative number?"""
    return any(
        _makes_booleans(node) or (node.op_type == "Mul" and abs(_number(flow, node, 1 - position) or 0) >= _FILL)
        for node, position in flow.uses(name, moves)
    )


def _is_summed_to_lengths(flow: Dataflow, name: str) -> bool:
    """GroupQueryAttention takes no mask, but the number of ones in each row of it."""
    sums = (node for node, _ in flow.uses(name, moves) if node.op_type == "ReduceSum")
    uses = (use for node in sums for use in flow.uses(node.output[0], lambda n, at: moves(n, at) or n.op_type == "Sub"))
    return any((node.op_type, position) == ("GroupQueryAttention", 5) for node, position in uses)


def _only_passes(node: NodeProto, position: int) -> bool:
    return node.op_type in ("CumSum", "ReduceSum", "Shape") or (moves(node, position) and not _makes_booleans(node))


def _tests_for_zero(flow: Dataflow, node: NodeProto, position: int) -> bool:
    return _makes_booleans(node) or (node.op_type == "Equal" and _number(flow, node, 1 - position) in (0, 1))


def _makes_booleans(node: NodeProto) -> bool:
    return node.op_type == "Cast" and attribute(node, "to") == TensorProto.BOOL


def _number(flow: Dataflow, node: NodeProto, position: int) -> float | None:
    tensor = flow.constant(node.input[position])
    return float(tensor.array().item()) if tensor and tensor.size == 1 and not tensor.dtype.hasobject else None
