"""What each operator must be like, to be right at another size as it stands."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations, zip_longest

from shapeopt.formats.lift.call import LIFTERS, Call, axes_of, known
from shapeopt.formats.lift.movement import resize_scales
from shapeopt.ir import dim
from shapeopt.ir.dim import Shape
from shapeopt.ir.equations import einsum_labels
from shapeopt.ir.ops import ELEMENTWISE
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.resize.sizes import Baked, Sizes
from shapeopt.pipeline.resize.windows import WINDOWS

TO_THE_END = 10**6  # exporters write that as any huge number
SHORT = 8  # on a shorter axis, a position of 1 may be a half or a quarter of it
# Besides those that have a lifter, which says itself what sizes must agree.
_INDIFFERENT = {
    "ArgMax", "ArgMin", "Compress", "CumSum", "DequantizeLinear", "DynamicQuantizeLinear", "GlobalLpPool",
    "GroupNormalization", "Identity", "LRN", "LpNormalization", "MeanVarianceNormalization", "NonMaxSuppression",
    "NonZero", "OneHot", "QuantizeLinear", "STFT", "Shape", "Size", "Trilu",
}  # fmt: skip


def check(call: Call, sizes: Sizes) -> None:
    """For a node with an operand whose shape varies. Raises Baked, or adds to the conditions."""
    op_type, known_to = call.node.op_type, (_CHECKS, LIFTERS, _INDIFFERENT, WINDOWS)
    if not call.node.operator.is_standard or not any(op_type in each for each in known_to):
        raise Baked(call, "is not known to work at another size")
    if op_type in _CHECKS:
        _CHECKS[op_type](call, sizes)


def check_spread(call: Call, result: UOp, sizes: Sizes) -> None:
    """A value may have been repeated to fill the old picture."""
    if call.node.op_type in ("Expand", "Tile") and call.x.is_typed:
        old = set(map(sizes.old, sizes.seen)) - {1, 2}
        for before, after in zip_longest(reversed(call.x.shape), reversed(result.type.shape or ()), fillvalue=1):
            if before == 1 and after in old and not call.x.is_constant:
                raise Baked(call, f"repeats a value {after} times, which looks like a size")


def _broadcast(call: Call, sizes: Sizes, *shapes: Shape) -> None:
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        for a, b in combinations([size for size in column if size != 1], 2):
            sizes.join(call, a, b)


def _elementwise(call: Call, sizes: Sizes) -> None:
    _broadcast(call, sizes, *(x.type.shape or () for x in call.inputs))


def _expand(call: Call, sizes: Sizes) -> None:
    _broadcast(call, sizes, call.x.shape, call.inputs[1].dims or ())


def _product(call: Call, sizes: Sizes) -> None:
    a, b = call.x.shape, call.inputs[3 if call.node.op_type == "QLinearMatMul" else 1].shape
    sizes.join(call, a[-1], b[-2:][0])
    _broadcast(call, sizes, a[:-2], b[:-2])


def _gemm(call: Call, sizes: Sizes) -> None:
    rows, columns = call.x.shape[call.attrs.get("transA", 0)], call.inputs[1].shape[not call.attrs.get("transB")]
    _broadcast(call, sizes, (rows, columns), *(bias.shape for bias in call.inputs[2:]))


def _einsum(call: Call, sizes: Sizes) -> None:
    terms = einsum_labels(call.attrs.get("equation", ""), [x.rank for x in call.inputs])
    axes = [pair for labels, x in zip(terms, call.inputs) for pair in zip(labels, x.shape)]
    for label in dict(axes):
        _broadcast(call, sizes, *((size,) for other, size in axes if other == label))


def _recurrent(call: Call, sizes: Sizes) -> None:
    sizes.join(call, call.x.shape[2], call.inputs[1].shape[2])
    if (lengths := call.input(4)) and lengths.is_constant:
        raise Baked(call, "has constant sequence lengths")
    batch = 0 if call.attrs.get("layout") else 1
    for state in filter(None, map(call.input, (5, 6))):
        sizes.join(call, call.x.shape[batch], state.shape[batch])


def _scales(call: Call, sizes: Sizes) -> None:
    for size, scale in zip(call.x.shape, call.attrs.get("scales") or resize_scales(call) or ()):
        if sizes.varies(size) and scale > 0 and (8 * scale) % 1 and abs(1 / scale - round(1 / scale)) > 1e-5:
            raise Baked(call, f"has a scale of {scale:.4g}, which looks like the ratio of two sizes")


def _at_an_end(call: Call, sizes: Sizes, axis: int, positions: Shape) -> None:
    """A position that is further in may have been worked out from the size."""
    size = call.x.shape[axis]
    for position in positions if sizes.varies(size) else ():
        near = (-1, 0, 1) if dim.at_most(SHORT, old := sizes.old(size)) else (-1, 0)
        if isinstance(position, int) and position not in near and abs(position) < max(TO_THE_END, dim.high(old) + 2):
            raise Baked(call, f"has the fixed position {position} on an axis of {old}")


def _slice(call: Call, sizes: Sizes) -> None:
    starts, ends = known(call.dims(1, "starts")), known(call.dims(2, "ends"))
    axes, steps = axes_of(call.ints(3, "axes") or range(len(starts)), call.x.rank), call.ints(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        size = call.x.shape[axis]
        is_trim = step == 1 and dim.at_most(0, start) and (dim.at_most(end, -1) or dim.at_most(TO_THE_END, end))
        # It may take off what a Pad or a Concat has added, or start each of several interleaved parts.
        if not (is_trim and size - start + dim.minimum(end, 0) in sizes.seen):
            _at_an_end(call, sizes, axis, (end,) if step > 1 and start in range(step) else (start, end))


def _gather(call: Call, sizes: Sizes) -> None:
    axis, indices = call.axis(0), call.inputs[1]
    if indices.is_constant and sizes.varies(call.x.shape[axis]):
        if indices.count != 1:
            _indexed(call, sizes)
        _at_an_end(call, sizes, axis, known(indices.dims))


def _indexed(call: Call, _: Sizes) -> None:
    if call.inputs[1].is_constant:
        raise Baked(call, "has constant positions")


def _grid_sample(call: Call, sizes: Sizes) -> None:
    if not sizes.varying_axes(call.inputs[1]):
        raise Baked(call, "has a grid of a fixed size")


def _top_k(call: Call, sizes: Sizes) -> None:
    _at_an_end(call, sizes, call.axis(-1), (call.attrs["k"],) if "k" in call.attrs else known(call.dims(1)))


def _split(call: Call, sizes: Sizes) -> None:
    size = call.x.shape[call.axis(0)]
    sizes.join(call, size, dim.total(call.dims(1, "split") or [sizes.old(size)]))


def _blocks(call: Call, sizes: Sizes) -> None:
    block = call.attrs["blocksize"]
    for size in call.x.shape[2:]:
        sizes.require(call, size % block, 0, f"needs sizes that are multiples of {block}")


_CHECKS: dict[str, Callable[[Call, Sizes], None]] = {
    **dict.fromkeys((*ELEMENTWISE, "PRelu", "Mean", "LayerNormalization", "RMSNormalization"), _elementwise),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul"), _product),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    **dict.fromkeys(("Resize", "Upsample"), _scales),
    **dict.fromkeys(("GatherElements", "GatherND", "ScatterElements", "ScatterND", "RoiAlign"), _indexed),
    "Einsum": _einsum,
    "Expand": _expand,
    "Gather": _gather,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "Slice": _slice,
    "SpaceToDepth": _blocks,
    "Split": _split,
    "TopK": _top_k,
}
