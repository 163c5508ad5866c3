"""The result types of onnxruntime's own operators, for which onnx has no schema."""

from __future__ import annotations

from collections.abc import Callable

from shapeopt.formats.lift.call import Call, known, require
from shapeopt.formats.lift.guess import PartialType
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import INT32, Op, result_shape
from shapeopt.ir.uop import NO_ATTRS, UOp

Types = dict[int, PartialType]  # by the result's position
Typer = Callable[[Call], Types]


def _typed(call: Call, index: int) -> UOp:
    operand = known(call.input(index))
    require(operand.is_typed)
    return operand


def _like_input(call: Call) -> Types:
    return {0: PartialType(*call.x.type)}


def _norm(call: Call) -> Types:
    return {0: PartialType(_typed(call, 1).dtype, call.x.type.shape)}


def _skip_norm(call: Call) -> Types:
    return dict.fromkeys((0, 3), PartialType(*call.x.type))


def _embed_norm(call: Call) -> Types:
    ids, words = _typed(call, 0), _typed(call, 2)
    embedded = PartialType(words.dtype, (*ids.shape, *words.shape[1:]))
    return {0: embedded, 1: PartialType(INT32, ids.shape[:1]), 2: embedded}


def _matmul_n_bits(call: Call) -> Types:
    x = _typed(call, 0)
    return {0: PartialType(x.dtype, (*x.shape[:-1], call.attrs.get("N")))}


def _quantized_matmul(call: Call) -> Types:
    """The result has the type of the scales."""
    a, b = _typed(call, 0), _typed(call, 1)
    require(a.rank and b.rank)
    return {0: PartialType(_typed(call, 2).dtype, result_shape(Op.MATMUL, (a.shape, b.shape), NO_ATTRS))}


def _fused_matmul(call: Call) -> Types:
    a, b = _typed(call, 0), _typed(call, 1)
    require(min(a.rank, b.rank) > 1 and not call.attrs.get("transBatchA") and not call.attrs.get("transBatchB"))
    flips = call.attrs.get("transA"), call.attrs.get("transB")
    shapes = tuple(x.shape[:-2] + x.shape[:-3:-1] if flip else x.shape for x, flip in zip((a, b), flips))
    return {0: PartialType(a.dtype, result_shape(Op.MATMUL, shapes, NO_ATTRS))}


def _gather_quantized(call: Call) -> Types:
    """Bytes may hold several elements each, along the last axis."""
    data, indices, scales = (_typed(call, index) for index in range(3))
    require(call.attrs.get("gather_axis", 0) == 0 and data.rank > 1)
    packing = 8 // call.attrs.get("bits", 4) if data.dtype.name == "uint8" else 1
    return {0: PartialType(scales.dtype, (*indices.shape, *data.shape[1:-1], data.shape[-1] * packing))}


def _dequantize(call: Call) -> Types:
    return {0: PartialType(_typed(call, 1).dtype, call.x.type.shape)}


def _quantize(call: Call) -> Types:
    return {0: PartialType(_typed(call, 2).dtype, call.x.type.shape)}


def _attention(call: Call) -> Types:
    query = _typed(call, 0)
    require(query.rank == 3)
    types = {0: PartialType(query.dtype, (*query.shape[:2], _attended_width(call, query.shape[2])))}
    if call.node.op_type == "MultiHeadAttention" and call.input(6) and not call.input(8):  # else it shares a buffer
        for index in (1, 2):
            new, past = _typed(call, index), _typed(call, index + 5)
            if (new.rank, past.rank) == (3, 4):
                types[index] = PartialType(past.dtype, (*past.shape[:2], past.shape[2] + new.shape[1], past.shape[3]))
    return types


def _grouped_attention(call: Call) -> Types:
    """A cache that is not quantized has heads of the query's size, though exporters declare that size free."""
    types = _attention(call)
    width, past = known(known(types[0].shape)[2]), (call.input(3), call.input(4))
    for cache in (each for each in past if each and each.is_typed and each.rank == 4 and each.dtype == call.x.dtype):
        if isinstance(width, int) and not isinstance(cache.shape[3], int):
            call.agree(cache.shape[3], width // call.attrs["num_heads"])
    return types


def _attended_width(call: Call, width: Dim) -> Dim | None:
    value = call.input(2)
    match call.node.op_type:
        case "GroupQueryAttention":
            heads, kv_heads = known(call.attrs.get("num_heads")), known(call.attrs.get("kv_num_heads"))
            return width if value else width // (heads + 2 * kv_heads) * heads
        case "MultiHeadAttention" if value and value.is_typed and value.rank == 3:
            return value.shape[2]
        case "Attention" if _typed(call, 1).rank == 2:
            sizes: tuple[Dim, ...] = call.attrs.get("qkv_hidden_sizes") or (_typed(call, 1).shape[1] // 3,)
            return sizes[-1]
    return None


MICROSOFT: dict[str, Typer] = {
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "BiasAdd", "BiasSoftmax"), _like_input),
    **dict.fromkeys(("RotaryEmbedding", "GroupNorm", "MoE", "QMoE"), _like_input),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("Attention", "MultiHeadAttention"), _attention),
    "GroupQueryAttention": _grouped_attention,
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _quantized_matmul),
    "EmbedLayerNormalization": _embed_norm,
    "MatMulNBits": _matmul_n_bits,
    "FusedMatMul": _fused_matmul,
    "GatherBlockQuantized": _gather_quantized,
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
}
UNOFFICIAL: dict[str, Typer] = dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _norm)
CONTRIB = {"com.microsoft": MICROSOFT, "": UNOFFICIAL}
