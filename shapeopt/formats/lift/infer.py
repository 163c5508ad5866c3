"""The result types of a NODE: onnx's own inference, and ours where that has no schema or loses sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import onnx
from onnx import TypeProto, defs, helper, numpy_helper, shape_inference

from shapeopt.formats.lift.call import Call, axes_of, known, require
from shapeopt.formats.lift.movement import resize_scales
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import Op, result_shape
from shapeopt.ir.tensor import DType
from shapeopt.ir.uop import NO_ATTRS, SMALL_BYTES, Declined, UOp

PartialShape = Sequence[Dim | None]


class Guess(NamedTuple):
    """A type in which any part may be unknown."""

    dtype: DType | None = None
    shape: PartialShape | None = None
    container: TypeProto | None = None  # for a value that is no tensor


def declared(proto: TypeProto, sizes: dict[str, Dim] | None = None) -> Guess:
    """Of the named sizes, only those in `sizes` are believed."""
    if proto.WhichOneof("value") != "tensor_type":
        return Guess(container=proto if proto.WhichOneof("value") else None)
    tensor = proto.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else (sizes or {}).get(d.dim_param)
        for d in tensor.shape.dim
    ]
    return Guess(dtype, shape if tensor.HasField("shape") else None)


@cache
def schema_of(op_type: str, domain: str, version: int) -> defs.OpSchema | None:
    return defs.get_schema(op_type, version, domain) if defs.has(op_type, version, domain) else None


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opset_versions(model: onnx.ModelProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in model.opset_import}


class Inference:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.versions = opset_versions(model)
        self.containers: dict[UOp, TypeProto] = {}

    def schema(self, node: onnx.NodeProto) -> defs.OpSchema | None:
        domain = domain_of(node.domain)
        return schema_of(node.op_type, domain, self.versions.get(domain, 0))

    def results(self, call: Call) -> list[Guess]:
        node = call.node
        schema = self.schema(node)
        guesses = self._ask_onnx(call, schema) if schema else [Guess()] * len(node.output)
        table = CORRECTIONS if schema else RUNTIME_OPERATORS if node.domain in ("", "com.microsoft") else {}
        if node.op_type in table and call.input(0) and call.x.is_typed:
            with contextlib.suppress(Declined):
                for index, shape in table[node.op_type](call, guesses[0].shape).items():
                    if index < len(guesses):
                        guesses[index] = Guess(guesses[index].dtype if schema else call.x.dtype, shape)
        return guesses

    def _ask_onnx(self, call: Call, schema: defs.OpSchema) -> list[Guess]:
        given = {name: u for name, u in zip(call.node.input, call.inputs) if name}
        sizes: dict[str, Dim] = {
            d.key: d for u in given.values() for d in u.type.shape or () if isinstance(d, dim.Poly)
        }
        small = {name: u for name, u in given.items() if u.op is Op.CONST and u.arg.nbytes <= SMALL_BYTES}  # type: ignore[attr-defined]
        found: dict[str, TypeProto] = {}
        if all(u.type.dtype is not None or u in self.containers for u in given.values()):
            with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
                found = shape_inference.infer_node_outputs(
                    schema,
                    call.node,
                    {name: self._type_proto(u) for name, u in given.items()},
                    {name: numpy_helper.from_array(u.values) for name, u in small.items()},
                    opset_imports=list(self.model.opset_import),
                    ir_version=self.model.ir_version,
                )
        return [declared(found[name], sizes) if name in found else Guess() for name in call.node.output]

    def _type_proto(self, u: UOp) -> TypeProto:
        if u in self.containers:
            return self.containers[u]
        shape = None if u.type.shape is None else [d if isinstance(d, int) else d.key for d in u.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(u.dtype), shape)


def without_shapes(proto: TypeProto) -> TypeProto:
    """The elements of a container may differ in shape, and onnx's inference forgets that in places."""
    bare = TypeProto()
    bare.CopyFrom(proto)
    inner = bare
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bare


Shapes = dict[int, PartialShape | None]
Correction = Callable[[Call, PartialShape | None], Shapes]


def _partly_known(operand: UOp) -> list[Dim | None]:
    """The elements of a shape operand, some of which come from data."""
    if operand.dims is not None:
        return list(operand.dims)
    require(operand.is_typed and operand.rank == 1 and isinstance(length := operand.shape[0], int) and length <= 64)
    if operand.op is Op.CONCAT:
        return [size for part in operand.src for size in part.dims or [None] * dim.typical(part.count)]
    return [None] * dim.typical(length)


def _reshape(call: Call, _: PartialShape | None) -> Shapes:
    target = _partly_known(known(call.input(1)))
    copied = {} if call.attrs.get("allowzero") else dict(enumerate(call.x.shape))
    sizes = [copied.get(axis, 0) if size == 0 else size for axis, size in enumerate(target)]
    return {0: [size if size is not None and dim.at_most(0, size) else None for size in sizes]}


def _expand(call: Call, _: PartialShape | None) -> Shapes:
    target = _partly_known(known(call.input(1)))
    rank = max(len(target), call.x.rank)
    pairs = zip((1,) * (rank - call.x.rank) + call.x.shape, [1] * (rank - len(target)) + target)
    return {
        0: [dim.broadcast(old, new) if new is not None else old if dim.low(old) > 1 else None for old, new in pairs]
    }


def _slice(call: Call, guess: PartialShape | None) -> Shapes:
    """onnx's answer stands only for forward steps: on some backward ones it differs from onnxruntime's."""
    axes = call.attrs.get("axes") or ((operand := call.input(3)) and dim.static(operand.dims or ()))
    cut = axes_of(axes, call.x.rank) if axes else range(call.x.rank)
    forward = (steps := call.input(4)) is None or all(dim.low(step) > 0 for step in steps.dims or [0])
    found = guess if guess and forward else [None] * call.x.rank
    return {0: [found[axis] if axis in cut else size for axis, size in enumerate(call.x.shape)]}


def _resize(call: Call, guess: PartialShape | None) -> Shapes:
    require("axes" not in call.attrs and call.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    if (sizes := call.input(3)) and sizes.type.shape != (0,):
        return {0: _partly_known(sizes)}
    if call.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return {0: [None] * call.x.rank}
    # Other scales round in float32.
    ratios = [scale.as_integer_ratio() if 0 < scale <= 64 else (0, 65) for scale in known(resize_scales(call))]
    return {0: [size * up // down if down <= 64 else None for size, (up, down) in zip(call.x.shape, ratios)]}


def _pool(call: Call, guess: PartialShape | None) -> Shapes:
    """Runtimes and opsets disagree on a last window that starts in the padding, and on dilated SAME padding."""
    x, attrs = call.x, call.attrs
    sizes = list(guess or [None] * x.rank)
    for axis in range(2, x.rank):
        stride, pad = (attrs[name][axis - 2] if attrs.get(name) else d for name, d in (("strides", 1), ("pads", 0)))
        size, plain = sizes[axis], attrs.get("auto_pad", "NOTSET") == "NOTSET"
        if not (
            plain
            and size is not None
            and dim.at_most(2, size)
            and dim.at_most((size - 1) * stride + 1, x.shape[axis] + pad)
        ):
            sizes[axis] = None
    return {0: sizes, 1: sizes}


def _spatial_unknown(call: Call, guess: PartialShape | None) -> Shapes:
    return {0: [*(guess or [None, None])[:2], *[None] * (call.x.rank - 2)]}


def _einsum(call: Call, guess: PartialShape | None) -> Shapes:
    """onnx takes a letter's first size, though a later one may broadcast it."""
    given, arrow, result = call.attrs.get("equation", "").replace(" ", "").partition("->")
    if not arrow or "." in given or not all(x.is_typed for x in call.inputs):
        return {0: None if guess is None else [None] * len(guess)}
    sizes: dict[str, Dim] = {}
    for letters, x in zip(given.split(","), call.inputs):
        for letter, size in zip(letters, x.shape):
            sizes[letter] = dim.broadcast(sizes.get(letter, 1), size)
    return {0: [sizes.get(letter) for letter in result]}


def _integer_matmul(call: Call, _: PartialShape | None) -> Shapes:
    b = known(call.input(3 if call.node.op_type == "QLinearMatMul" else 1))
    require(b.is_typed and b.rank and call.x.rank)
    return {0: result_shape(Op.MATMUL, (call.x.shape, b.shape), NO_ATTRS)}


def _like_input(call: Call, _: PartialShape | None) -> Shapes:
    return {0: call.x.shape}


def _skip_norm(call: Call, _: PartialShape | None) -> Shapes:
    return {0: call.x.shape, 3: call.x.shape}


def _matmul_n_bits(call: Call, _: PartialShape | None) -> Shapes:
    return {0: (*call.x.shape[:-1], call.attrs.get("N"))}


def _attention(call: Call, _: PartialShape | None) -> Shapes:
    query, value = call.x, call.input(2)
    require(query.rank == 3)
    width: Dim | None = None
    if call.node.op_type == "GroupQueryAttention":
        heads, kv_heads = known(call.attrs.get("num_heads")), known(call.attrs.get("kv_num_heads"))
        width = query.shape[2] if value else query.shape[2] // (heads + 2 * kv_heads) * heads
    elif call.node.op_type == "MultiHeadAttention" and value and value.is_typed and value.rank == 3:
        width = value.shape[2]
    return {0: (*query.shape[:2], width)}


CORRECTIONS: dict[str, Correction] = {
    "Reshape": _reshape,
    "Expand": _expand,
    "ConstantOfShape": lambda call, _: {0: _partly_known(call.x)},
    "Slice": _slice,
    "Resize": _resize,
    "Upsample": _resize,
    "Einsum": _einsum,
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxUnpool"), _spatial_unknown),
    **dict.fromkeys(("MatMulInteger", "QLinearMatMul"), _integer_matmul),
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), _like_input),
}
# onnxruntime's own operators. Each result listed has the element type of the first input.
RUNTIME_OPERATORS: dict[str, Correction] = {
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding", "GroupNorm"), _like_input),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _like_input),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), _attention),
    "MatMulNBits": _matmul_n_bits,
}
