"""What changed from one version of an operator to the next, as far as its schemas do not show it.

The schemas show inputs that were attributes, attributes that came, other defaults, and types.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
from onnx import numpy_helper

from shapeopt.formats.lift.compute import REDUCTIONS
from shapeopt.formats.lift.movement import REPEATING
from shapeopt.ir import dim
from shapeopt.ir.args import Type, Window
from shapeopt.ir.ops import BOOL, INT64, Op, broadcast_shapes
from shapeopt.ir.uop import Declined, UOp
from shapeopt.pipeline.older_opset.drafts import Draft, before

_REDUCE = [f"Reduce{kind}" for kind in REDUCTIONS]
_SOFTMAX = ("Softmax", "LogSoftmax", "Hardmax")
_SCATTER = ("ScatterElements", "ScatterND")


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def _rank(type: Type | None) -> int:
    if type is None or type.shape is None:
        raise Declined("needs a rank there that is not known")
    return len(type.shape)


def _newer_modes(version: int, op_types: tuple[str, ...], attribute: str, *modes: str) -> None:
    @before(version, *op_types)
    def refuse(n: Draft) -> None:
        _require((mode := n.text(attribute, "")) not in modes, f"has no mode {mode} there")


_newer_modes(29, _SCATTER, "reduction", "mean")
_newer_modes(19, ("Pad",), "mode", "wrap")
_newer_modes(19, ("Resize",), "coordinate_transformation_mode", "half_pixel_symmetric")
_newer_modes(18, _SCATTER, "reduction", "max", "min")


# Attributes that change nothing


@before(24, "Cast", "CastLike")
@before(19, "Cast", "CastLike", "QuantizeLinear")
def rounding_to_eight_bits(n: Draft) -> None:
    """It concerns only the types that came with it."""
    n.attrs.pop("round_mode" if n.version == 24 else "saturate", None)


@before(19, "AveragePool")
@before(18, "LpPool")
@before(10, "MaxPool")
def no_dilations(n: Draft) -> None:
    if set(n.attrs.get("dilations", ())) == {1}:
        del n.attrs["dilations"]


@before(18, *_REDUCE)
@before(13, "ReduceSum")
def given_axes(n: Draft) -> None:
    if (axes := n.input(1)) and axes.is_typed and dim.at_most(1, axes.count):
        n.attrs.pop("noop_with_empty_axes", None)


@before(14, "Reshape")
def no_allowzero(n: Draft) -> None:
    """Where the sizes are computed, only an empty tensor could tell."""
    sizes = n.constant(1)
    if 0 not in (n.inputs[0].type.shape or ()) if sizes is None else sizes.all():
        n.attrs.pop("allowzero", None)


@before(12, "Dropout")
def inference_only(n: Draft) -> None:
    _require(not any(n.node.outputs[1:]), "leaves its mask undefined there")
    if not (training := n.input(2)) or training.uniform is False:
        del n.inputs[1:]
        n.attrs.pop("seed", None)


@before(11, "TopK")
def always_sorted(n: Draft) -> None:
    n.attrs.pop("sorted", None)


@before(10, "Slice")
def no_steps(n: Draft) -> None:
    if (steps := n.input(4)) and steps.uniform == 1:
        del n.inputs[4]


# Other meanings


@before(29, "HammingWindow")
def other_coefficients(n: Draft) -> None:
    _require(np.float32(n.attrs.pop("alpha", 0.54)) == np.float32(25 / 46), "has other coefficients there")
    _require(np.float32(n.attrs.pop("beta", 0.46)) == np.float32(21 / 46), "has other coefficients there")


@before(29, "Gemm")
def matrices_only(n: Draft) -> None:
    _require(n.inputs[0].type.shape is None or n.inputs[0].rank == 2, "takes only matrices there")


@before(28, "Mod")
def floor_of_integers(n: Draft) -> None:
    dtype = n.inputs[0].type.dtype
    _require(n.attrs.get("fmod") or dtype is None or dtype.kind in "iu", "takes floats only with fmod = 1 there")


@before(22, "MaxPool", "AveragePool")
def window_in_the_padding(n: Draft) -> None:
    """With `ceil_mode`, a last window that starts past the end was counted."""
    kernel = n.attrs.get("kernel_shape", ()) if n.attrs.get("ceil_mode") else ()
    ones, pads = (1,) * len(kernel), n.attrs.get("pads") or (0,) * 2 * len(kernel)
    strides, dilations = n.attrs.get("strides") or ones, n.attrs.get("dilations") or ones
    window = Window(kernel, strides, dilations, pads[: len(kernel)], pads[len(kernel) :])
    for axis, size in enumerate((n.inputs[0].type.shape or (None,) * (len(kernel) + 2))[2:][: len(kernel)]):
        is_inside = window.after[axis] + strides[axis] <= window.span(axis)
        if isinstance(size, int):
            last_start = dim.ceildiv(window.slack(axis, size), strides[axis]) * strides[axis] - pads[axis]
            is_inside = dim.at_most(last_start, size - 1)
        _require(is_inside, "may get a further window there, which starts in the padding")


@before(21, "GroupNormalization")
def parameters_by_group(_: Draft) -> None:
    raise Declined("has parameters for each group before opset 21, and for each channel from there on")


@before(20, "DFT")
def axis_of_the_signal(n: Draft) -> None:
    axis = n.constant(2) if n.input(2) else np.array(-2)
    if axis is not None:
        n.set_input(2, n.u.arena.sizes([axis.item() if axis >= 0 else axis.item() + _rank(n.inputs[0].type)], ()))


@before(20, "GridSample")
def two_spatial_axes(n: Draft) -> None:
    _require(_rank(n.inputs[0].type) == 4, "takes only pictures with two spatial axes there")
    n.attrs["mode"] = mode if (mode := n.text("mode", "linear")) == "nearest" else f"bi{mode}"


@before(16, "RoiAlign")
def unshifted_regions(n: Draft) -> None:
    mode = n.text("coordinate_transformation_mode", "half_pixel")
    _require(mode == "output_half_pixel", f"has no mode {mode} there")
    del n.attrs["coordinate_transformation_mode"]


@before(15, "Shape")
def all_sizes(n: Draft) -> UOp | None:
    if not n.attrs:
        return None
    shape = n.inputs[0].type.shape
    whole = n.make("Shape", n.inputs, Type(INT64, None if shape is None else (len(shape),)))
    bounds = (n.u.arena.sizes([n.attrs.get(name, default)]) for name, default in (("start", 0), ("end", 2**63 - 1)))
    return n.make("Slice", (whole, *bounds), n.u.type)


@before(13, *_SOFTMAX)
def along_the_last_axis(n: Draft) -> UOp | None:
    """It covered all the axes from its own on."""
    x, axis = n.inputs[0], n.attrs.get("axis", -1)
    if axis == -1 or axis == _rank(x.type) - 1:
        return None
    perm = list(range(x.rank))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    swapped = Type(x.type.dtype, tuple(x.shape[each] for each in perm))
    result = n.make(n.op_type, [n.make("Transpose", [x], swapped, perm=tuple(perm))], swapped, axis=-1)
    return n.make("Transpose", [result], n.u.type, perm=tuple(perm))


@before(12, "Pow")
def exponent_like_the_base(n: Draft) -> None:
    base, exponent = n.inputs[0], n.constant(1)
    if exponent is not None and base.is_typed and np.array_equal(exponent.astype(base.dtype), exponent):
        n.inputs[1] = base.constant(exponent)


@before(12, "Min", "Max")
def choose_between_integers(n: Draft) -> UOp | None:
    """Sizes are clamped with these."""

    def choice(a: UOp, b: UOp) -> UOp:
        shape = broadcast_shapes(a.shape, b.shape)
        is_first = n.make("Less", (a, b) if n.op_type == "Min" else (b, a), Type(BOOL, shape))
        return n.make("Where", (is_first, a, b), Type(a.dtype, shape))

    is_wide = all(x.is_typed and x.dtype.name in ("int32", "int64") for x in n.inputs)
    return reduce(choice, n.inputs) if is_wide and n.opset >= 9 else None


@before(11, "Clip")
def ordered_bounds(n: Draft) -> None:
    low, high = n.constant(1), n.constant(2)
    if low is not None and high is not None and low > high:
        n.inputs[1] = n.inputs[2]


@before(11, "Gemm")
def zero_bias(n: Draft) -> None:
    if not n.input(2) and n.inputs[1].is_typed:
        n.set_input(2, n.inputs[1].constant([0]))


@before(9, "ConstantOfShape")
def expanded_constant(n: Draft) -> UOp | None:
    value = n.attrs.get("value") or n.u.arena.const(np.zeros(1, np.float32))
    values = value.values if isinstance(value, UOp) else numpy_helper.to_array(value)
    return n.make("Expand", (n.u.arena.const(values.reshape(())), *n.inputs), n.u.type) if n.opset >= 8 else None


@before(9, "Scan")
def batch_of_sequences(_: Draft) -> None:
    raise Declined("takes the first axis for a batch there")


@before(8, "Max", "Min", "Sum", "Mean")
def no_broadcasting(n: Draft) -> None:
    _require(len({x.type.shape for x in n.inputs}) == 1, "does not broadcast there")


# Quantizers


@before(23, "DequantizeLinear")
def type_of_the_scale(n: Draft) -> None:
    if n.u.type.dtype == n.inputs[1].type.dtype:
        n.attrs.pop("output_dtype", None)


@before(21, "QuantizeLinear")
def type_of_the_zero_point(n: Draft) -> None:
    shape = dim.static(n.inputs[1].shape) if n.inputs[1].is_typed else None
    if not n.input(2) and n.attrs.get("output_dtype") and shape is not None and n.u.type.dtype is not None:
        n.set_input(2, n.u.arena.const(np.zeros(shape, n.u.dtype)))
    if n.input(2):
        n.attrs.pop("output_dtype", None)


@before(13, "QuantizeLinear", "DequantizeLinear")
def one_scale(n: Draft) -> None:
    for index, x in enumerate(n.inputs[1:], 1):
        if x.op is Op.CONST and x.uniform is not None:
            n.inputs[index] = x.constant(x.uniform)
        elif x.type.shape != ():
            _require(x.type.shape == (1,), "has one scale and one zero point there, not one for each channel")
            n.inputs[index] = n.make("Squeeze", [x], Type(x.type.dtype, ()))
    n.attrs.pop("axis", None)


# Resize


@before(18, "Resize")
def all_axes(n: Draft) -> None:
    if "axes" not in n.attrs or (n.input(1) and n.inputs[1].type.shape != (0,)):
        return
    index = 3 if n.input(3) else 2
    x, given = n.inputs[0], n.constant(index)
    if given is not None and x.is_typed:
        chosen = dict(zip((axis % x.rank for axis in n.attrs["axes"]), given.tolist()))
        full = [chosen.get(axis, size if index == 3 else 1) for axis, size in enumerate(x.shape)]
        if not any(isinstance(size, dim.Poly) for size in full):
            n.inputs[index] = n.inputs[index].constant(full)
            del n.attrs["axes"]


@before(13, "Resize")
def empty_operands(n: Draft) -> None:
    """They could not be left out."""
    for index in (1, 2):
        n.set_input(index, n.input(index) or n.u.arena.const(np.zeros(0, np.float32)))


@before(11, "Resize")
def asymmetric_scales(n: Draft) -> None:
    """Runtimes agree on its nearest neighbours only where it enlarges."""
    x, scales, sizes = n.inputs[0], n.constant(2), n.constant(3)
    if n.input(3) and n.inputs[3].type.shape != (0,):
        factors = [dim.divide(*pair) for pair in zip([] if sizes is None else sizes.tolist(), x.type.shape or ())]
        _require(factors and all(isinstance(factor, int) for factor in factors), "takes scales there, not sizes")
        n.inputs[2] = n.u.arena.const(scales := np.array(factors, np.float32))
    mode = n.text("mode", "nearest")
    sampling = n.text("coordinate_transformation_mode", "half_pixel"), n.text("nearest_mode", "round_prefer_floor")
    repeats = mode == "nearest" and sampling in REPEATING and scales is not None and not (scales % 1).any()
    _require(mode != "cubic", "has no mode cubic there")
    _require(repeats or sampling[0] == "asymmetric", f"has no mode {sampling[0]} there")
    if mode == "nearest" and not repeats:
        _require(sampling[1] == "floor", f"has no mode {sampling[1]} there")
        _require(scales is not None and scales.min() >= 1, "may shrink its input, and would pick other elements there")
    n.inputs, n.attrs = [x, n.inputs[2]], {"mode": mode}


@before(10, "Resize")
def upsample(n: Draft) -> None:
    scales = n.constant(1)
    _require(scales is not None and scales.min() >= 1, "may shrink its input, which an Upsample cannot")
    n.op_type = "Upsample"


# Axes and indices that count from the end


@before(11, *_REDUCE, *_SOFTMAX, "ArgMax", "ArgMin", "Compress", "Concat", "Flatten", "Split", "Squeeze", "TopK")
@before(11, "Gather", "Unsqueeze", "OneHot")
def axes_from_the_front(n: Draft) -> None:
    ranked = n.u.type if n.op_type in ("Unsqueeze", "OneHot") else n.inputs[0].type
    if n.attrs.get("axis", 0) < 0:
        n.attrs["axis"] += _rank(ranked)
    if min(n.attrs.get("axes") or [0]) < 0:
        n.attrs["axes"] = [axis % _rank(ranked) for axis in n.attrs["axes"]]


@before(11, "Slice")
def sliced_axes_from_the_front(n: Draft) -> None:
    if (axes := n.constant(3)) is not None and (axes < 0).any():
        n.inputs[3] = n.inputs[3].constant(axes % _rank(n.inputs[0].type))


@before(11, "Scan")
def scanned_axes_from_the_front(n: Draft) -> None:
    for name, types in (("scan_input_axes", [x.type for x in n.inputs]), ("scan_output_axes", n.node.outputs)):
        if min(axes := n.attrs.get(name) or [0]) < 0:
            n.attrs[name] = [axis % _rank(type) for axis, type in zip(axes, types[-len(axes) :])]


@before(11, "Gather")
def indices_from_the_front(n: Draft) -> None:
    x, indices = n.inputs
    if (values := n.constant(1)) is None or (values >= 0).all():
        return
    axis, arena, type = n.attrs.get("axis", 0) % _rank(x.type), x.arena, Type(INT64, indices.shape)
    if isinstance(size := x.shape[axis], int):
        n.inputs[1] = indices.constant(values % size)
        return
    shape = n.make("Shape", [x], Type(INT64, (x.rank,)))
    length = n.make("Gather", [shape, arena.sizes([axis], ())], Type(INT64, ()))
    offsets = n.make("Mul", [length, arena.const((values < 0).astype(INT64))], type)
    n.inputs[1] = n.make("Add", [offsets, arena.const(values.astype(INT64))], type)
