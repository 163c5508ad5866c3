"""The axes along which an operator treats each position alone, so that they may hold samples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from shapeopt.formats.edits.batch_axes import RECURRENT
from shapeopt.ir import dim, steps
from shapeopt.ir.args import Move, Node
from shapeopt.ir.equations import einsum_labels
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.editing import attributes

Links = dict[int, int]  # from such an axis of one source, to the result's

# Operators whose first axis is the batch, and the operands that have it.
_BATCH_FIRST = {
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "Col2Im"), (0,)),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool", "GlobalLpPool", "LRN", "GroupNormalization"), (0,)),
    **dict.fromkeys(("STFT", "MatMulNBits", "QLinearGlobalAveragePool", "QLinearAveragePool"), (0,)),
    "GridSample": (0, 1),
    "DeformConv": (0, 2, 4),
}
# Operators that look along one axis, and its default.
_ALONG = {"ArgMax": 0, "ArgMin": 0, "TopK": -1, "LpNormalization": -1, "Split": 0}
_FROM_AXIS_ON = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), 1),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), -1),
}
_ELEMENTWISE = {
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "QLinearSigmoid", "QLinearLeakyRelu", "Cast"), (0,)),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (0, 3)),
}
_KNOWN_DOMAINS = ("", "ai.onnx", "com.microsoft")


def operator_links(u: UOp) -> list[Links] | None:
    """For each source of `u`, which is no Reshape. None if nothing is known about the operator."""
    if isinstance(u.arg, Node):
        is_typed = all(x.is_typed or x.op is Op.ABSENT for x in u.src)
        found = _node_links(u, u.arg) if is_typed and u.arg.domain in _KNOWN_DOMAINS else None
        return None if found is None else [found.get(index, {}) for index in range(len(u.src))]
    if isinstance(u.arg, Move):
        return [_step_links(u.arg.steps[0])]
    if not u.is_typed:
        return None
    links = [{axis: to for axis, to in enumerate(source) if isinstance(to, int)} for source in u.relation.links]
    if u.op in (Op.BATCH_NORM, Op.INSTANCE_NORM):  # other norms are spelled with the samples among the channels
        return [links[0] | {1: 1}, *[{0: 1}] * len(links[1:])]
    return [*links[:2], _right_aligned(u.src[2].rank, 2)] if u.op is Op.GEMM else links


def reshape_of(u: UOp) -> steps.Reshape | None:
    match u.arg:
        case Move(_, (steps.Reshape() as step,)):
            return step
    return None


def _step_links(step: steps.Step) -> Links:
    rank = len(step.source)
    match step:
        case steps.Transpose():
            return {axis: to for to, axis in enumerate(step.perm)}
        case steps.Expand():
            return _right_aligned(rank, len(step.target))
        case steps.Slice():
            return _all_but(rank, (cut.axis for cut in step.cuts if not _is_whole(cut, step.source[cut.axis])))
        case steps.Gather():
            return _around(rank, step.axis, len(step.shape))
        case steps.Tile() | steps.Resize():
            return _all_but(rank, ())  # where the size stays
    return {0: 0}


def output_axis(node: Node, index: int, axis: int) -> int:
    """Where an output has the axis that the links speak of. A recurrent layer's last states have no time axis."""
    return axis - (node.op_type in RECURRENT and index > 0 and axis > 0)


def _node_links(u: UOp, node: Node) -> dict[int, Links] | None:
    op_type, attrs, rank = node.op_type, attributes(node), u.src[0].rank
    result_rank = next((len(type.shape) for type in node.outputs if type and type.shape is not None), 0)
    match op_type:
        case "MaxPool" if any(node.outputs[1:]):
            return {}  # its indices count through the batch
        case "Resize" | "Upsample":
            return {0: {0: 0}} if _resizes_each_alone(u, attrs) else None
        case "Slice" if axes := attrs.get("axes") or (len(u.src) > 3 and dim.static(u.src[3].dims or ())):
            return {0: _all_but(rank, (axis % rank for axis in axes))}
        case _ if op_type in _BATCH_FIRST:
            return dict.fromkeys(_BATCH_FIRST[op_type], _all_but(1, ()))
        case _ if op_type in _ELEMENTWISE:
            return {index: _right_aligned(u.src[index].rank, result_rank) for index in _ELEMENTWISE[op_type]}
        case "OneHot":
            axis = attrs.get("axis", -1) % (rank + 1)
            return {0: {each: each + (each >= axis) for each in range(rank)}}
        case _ if op_type in _ALONG and rank:
            return {0: _around(rank, attrs.get("axis", _ALONG[op_type]) % rank, result_rank)}
        case _ if op_type in _FROM_AXIS_ON and rank:
            is_new = op_type == "Hardmax" and u.arena.dialect.opset >= 13
            return {0: _all_but(attrs.get("axis", -1 if is_new else _FROM_AXIS_ON[op_type]) % rank, ())}
        case "CumSum" if rank and (axes := dim.static(u.src[1].dims or ())):
            return {0: _all_but(rank, [axes[0] % rank])}
        case "QuantizeLinear" | "DequantizeLinear" if u.src[1].rank <= 1:
            return {0: _all_but(rank, [] if u.src[1].count == 1 else [attrs.get("axis", 1) % rank])}
        case "Trilu":
            return {0: _all_but(rank - 2, ())}
        case "Pad" if len(u.src) < 4 and (pads := attrs.get("pads") or u.src[1].dims):
            return {0: _all_but(rank, (index % rank for index, pad in enumerate(pads) if pad != 0))}
        case "MatMulInteger" | "QLinearMatMul" if rank == result_rank:
            right = 1 if op_type == "MatMulInteger" else 3
            stacked = _right_aligned(u.src[right].rank - 2, rank - 2)
            return {0: _all_but(rank - 1, ()), right: stacked}
        case "GatherElements" | "ScatterElements":
            operands = range(2 if op_type == "GatherElements" else 3)
            return dict.fromkeys(operands, _all_but(rank, [attrs.get("axis", 0) % rank]))
        case "GatherND":
            batch_dims = attrs.get("batch_dims", 0)
            return {0: _all_but(batch_dims, ()), 1: _all_but(u.src[1].rank - 1, ())}
        case _ if op_type in RECURRENT:
            axis = 0 if attrs.get("layout") else 1
            return {index: {0 if index == 4 else axis: 2 * axis} for index in (0, 4, 5, 6)}
        case "Attention" if not node.domain:
            mask = {0: 0} if len(u.src) > 3 and u.src[3].rank == 4 else {}
            return {index: mask if index == 3 else {0: 0} for index in range(len(u.src))}
        case "RotaryEmbedding" if not node.domain:
            has_positions = len(u.src) > 3 and u.src[3].op is not Op.ABSENT
            return {index: {0: 0} for index in ((0, 3) if has_positions else (0, 1, 2))}
        case "Einsum":
            return _einsum_links(u, node.given["equation"])
    return None


def _resizes_each_alone(u: UOp, attrs: dict[str, Any]) -> bool:
    """A batch of 1 stays one under a scale of 1.5 and under any crop, and a larger batch does not."""
    if 0 not in [axis % u.src[0].rank for axis in attrs.get("axes", [0])]:
        return True
    scales = u.src[2 if u.arena.dialect.opset >= 11 else 1 :][:1]
    first = attrs.get("scales") or [scale for x in scales if x.op is Op.CONST for scale in x.values.flat]
    return first[:1] in ([], [1]) and attrs.get("coordinate_transformation_mode") != b"tf_crop_and_resize"


def _einsum_links(u: UOp, equation: str) -> dict[int, Links]:
    *operands, result = einsum_labels(equation, [x.rank for x in u.src])
    return {
        index: {axis: result.index(name) for axis, name in enumerate(own) if name in result and own.count(name) == 1}
        for index, own in enumerate(operands)
    }


def _is_whole(cut: steps.Cut, size: dim.Dim) -> bool:
    return cut.step > 0 and cut.resolve(size) == (0, size)


def _all_but(rank: int, axes: Iterable[int]) -> Links:
    return {axis: axis for axis in set(range(rank)).difference(axes)}


def without_axis(rank: int, axis: int) -> Links:
    return _around(rank, axis % rank, rank - 1) if rank else {}


def _around(rank: int, axis: int, result_rank: int) -> Links:
    """One axis gives way to any number of others."""
    return {each: each + (result_rank - rank) * (each > axis) for each in range(rank) if each != axis}


def _right_aligned(rank: int, result_rank: int) -> Links:
    return {axis: axis + result_rank - rank for axis in range(rank)}
