"""The shapes of standard operators' results, where onnx's inference loses sizes or differs from onnxruntime."""

from __future__ import annotations

from collections.abc import Callable

from shapeopt.formats.lift.call import Call, axes_of, known, require
from shapeopt.formats.lift.compute import convolved, window_of
from shapeopt.formats.lift.guess import PartialShape
from shapeopt.formats.lift.movement import resize_scales
from shapeopt.formats.lift.zero_sizes import doubtful_axes
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.equations import einsum_labels
from shapeopt.ir.ops import Op, result_shape
from shapeopt.ir.uop import NO_ATTRS, UOp

Shapes = dict[int, PartialShape | None]  # by the result's position
Correction = Callable[[Call, PartialShape | None], Shapes]  # it is given onnx's shape for the first result


def _partly_known(operand: UOp) -> list[Dim | None]:
    """The elements of a shape operand, some of which come from data."""
    if operand.dims is not None:
        return list(operand.dims)
    require(operand.is_typed and operand.rank == 1 and isinstance(length := operand.shape[0], int) and length <= 64)
    if operand.op is Op.CONCAT:
        return [size for part in operand.src for size in part.dims or [None] * dim.number(part.count)]
    return [None] * dim.number(length)


def _reshape(call: Call, _: PartialShape | None) -> Shapes:
    target = _partly_known(known(call.input(1)))
    copied, is_literal = dict(enumerate(call.x.type.shape or ())), call.attrs.get("allowzero")
    sizes = [copied.get(axis) if size == 0 and not is_literal else size for axis, size in enumerate(target)]
    for axis in doubtful_axes(call, sizes):
        sizes[axis] = None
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
    if "axes" in call.attrs or call.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        resized = axes_of(call.attrs.get("axes", range(call.x.rank)), call.x.rank)
        return {0: [None if axis in resized else size for axis, size in enumerate(call.x.shape)]}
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


def miscounts_windows(call: Call, guess: PartialShape | None, corrected: PartialShape | None) -> bool:
    """Whether onnx has a number for one of the sizes of a pool on which runtimes disagree."""
    is_disputed = call.attrs.get("ceil_mode") or set(call.attrs.get("dilations", ())) - {1}
    if CORRECTIONS[call.node.op_type] is not _pool or not is_disputed:
        return False
    return any(isinstance(old, int) and old > 1 and new is None for old, new in zip(guess or (), corrected or ()))


def _spatial_unknown(call: Call, guess: PartialShape | None) -> Shapes:
    return {0: [*(guess or [None, None])[:2], *[None] * (call.x.rank - 2)]}


def _einsum(call: Call, guess: PartialShape | None) -> Shapes:
    """onnx takes a letter's first size, though a later one may broadcast it."""
    if not all(x.is_typed for x in call.inputs):
        return {0: None if guess is None else [None] * len(guess)}
    *terms, result = einsum_labels(call.attrs.get("equation", ""), [x.rank for x in call.inputs])
    sizes: dict[str | int, Dim] = {}
    for labels, x in zip(terms, call.inputs):
        for label, size in zip(labels, x.shape):
            sizes[label] = dim.broadcast(sizes.get(label, 1), size)
    return {0: [sizes.get(label) for label in result]}


def _integer_matmul(call: Call, _: PartialShape | None) -> Shapes:
    b = known(call.input(3 if call.node.op_type == "QLinearMatMul" else 1))
    require(b.is_typed and b.rank and call.x.rank)
    return {0: result_shape(Op.MATMUL, (call.x.shape, b.shape), NO_ATTRS)}


def _integer_conv(call: Call, _: PartialShape | None) -> Shapes:
    weight = known(call.input(3 if call.node.op_type == "QLinearConv" else 1))
    shape = known(dim.static(known(weight.type.shape)))
    sizes = convolved(call, window_of(call, shape[2:]))
    return {0: (call.x.shape[0], shape[0], *(dim.maximum(size, 0) for size in sizes))}


def _split(call: Call, _: PartialShape | None) -> Shapes:
    axis, count = call.axis(0), len(call.node.output)
    size = call.x.shape[axis]
    if (lengths := call.dims(1, "split")) is None:
        chunk = dim.ceildiv(size, count)
        even = dim.divide(size, count) if "num_outputs" in call.attrs else call.implied.quotient(size, count)
        lengths = (even,) * count if even is not None else (*[chunk] * (count - 1), size - chunk * (count - 1))
    require(len(lengths) == count)
    return {index: _with(call.x.shape, axis, length) for index, length in enumerate(lengths)}


def _pad(call: Call, _: PartialShape | None) -> Shapes:
    """Pads that may be negative, or come from data."""
    pads = call.attrs.get("pads") or _partly_known(known(call.input(1)))
    axes = axes_of(call.ints(3) or range(call.x.rank), call.x.rank)
    require(len(pads) == 2 * len(axes))
    sizes: list[Dim | None] = list(call.x.shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        sizes[axis] = None if before is None or after is None else dim.maximum(call.x.shape[axis] + before + after, 0)
    return {0: sizes}


def _top_k(call: Call, _: PartialShape | None) -> Shapes:
    counts = known(known(call.input(1)).dims)
    require(len(counts) == 1)
    return dict.fromkeys((0, 1), _with(call.x.shape, call.axis(-1), counts[0]))


def _with(shape: dim.Shape, axis: int, size: Dim) -> PartialShape:
    return (*shape[:axis], size if dim.at_most(0, size) else None, *shape[axis + 1 :])


def _concat(call: Call, guess: PartialShape | None) -> Shapes:
    """onnxruntime ignores the sizes of an empty part."""
    require(any(0 in (x.type.shape or ()) for x in call.inputs))
    return {0: guess and [None] * len(guess)}


def _attention(call: Call, _: PartialShape | None) -> Shapes:
    """Operands of rank 3 have their heads side by side in the last axis."""
    require(all(x.is_typed for x in call.inputs if x.op is not Op.ABSENT))
    query, key, value = (
        _by_heads(known(call.input(index)), call.attrs.get(heads))
        for index, heads in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads"))
    )
    past = call.input(4)
    require(past is None or past.rank == 4)
    total = key[2] + (past.shape[2] if past else 0)
    batch, heads, length = query[:3]
    return {
        0: (batch, heads, length, value[3]) if call.x.rank == 4 else (batch, length, heads * value[3]),
        1: _with(key, 2, total),
        2: _with(value, 2, total),
        3: (batch, heads, length, total),
    }


def _by_heads(x: UOp, heads: int | None) -> dim.Shape:
    if x.rank == 4:
        return x.shape
    require(x.rank == 3 and heads)
    return x.shape[0], known(heads), x.shape[1], x.shape[2] // known(heads)


def _same_batch(call: Call, guess: PartialShape | None) -> Shapes:
    return {0: guess and (call.x.shape[0], *guess[1:])}


def _stft(call: Call, _: PartialShape | None) -> Shapes:
    """onnxruntime also takes a signal of rank 2, and fails on one that is shorter than a frame."""
    window, hops = call.input(2), known(call.ints(1))
    lengths = known(window.type.shape if window else call.ints(3))
    require(call.x.rank in (2, 3) and len(hops) == len(lengths) == 1 and hops[0] > 0)
    (batch, samples), points = call.x.shape[:2], known(dim.static(lengths))[0]
    require(dim.high(samples) >= points > 0)
    bins = points // 2 + 1 if call.attrs.get("onesided", 1) else points
    return {0: (batch, dim.maximum((samples - points) // hops[0], 0) + 1, bins, 2)}


def _like_input(call: Call, _: PartialShape | None) -> Shapes:
    return {0: call.x.shape}


CORRECTIONS: dict[str, Correction] = {
    "Reshape": _reshape,
    "Expand": _expand,
    "ConstantOfShape": lambda call, _: {0: _partly_known(call.x)},
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "TopK": _top_k,
    "Concat": _concat,
    "Resize": _resize,
    "Upsample": _resize,
    "Col2Im": _same_batch,
    "Einsum": _einsum,
    "STFT": _stft,
    "Attention": _attention,
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxUnpool"), _spatial_unknown),
    **dict.fromkeys(("ConvInteger", "QLinearConv"), _integer_conv),
    **dict.fromkeys(("MatMulInteger", "QLinearMatMul"), _integer_matmul),
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), _like_input),
}
