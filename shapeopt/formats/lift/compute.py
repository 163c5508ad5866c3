"""Lifters for the operators that compute."""

from __future__ import annotations

from onnx import helper

from shapeopt.formats.lift.call import Call, axes_of, known, lifts, require, require_broadcastable
from shapeopt.formats.lift.movement import equal_counts, reshaped
from shapeopt.ir import dim
from shapeopt.ir.args import Attrs, Conv, Ints, Pool, Reduce, Window
from shapeopt.ir.ops import ELEMENTWISE, Op, Role
from shapeopt.ir.uop import UOp

MAPS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"),
    *("Ceil", "Floor", "Round", "Sign", "Mean", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("Celu", "Elu", "Mish", "PRelu", "Selu", "Shrink", "Softplus", "Softsign", "Swish", "ThresholdedRelu"),
)
REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


@lifts(*MAPS, *(ELEMENTWISE - {Op.MAP, Op.CAST, Op.CLIP, Op.IDENTITY}))
def elementwise(call: Call) -> UOp:
    op_type = call.node.op_type
    require(call.inputs and call.arena.absent not in call.inputs)
    require_broadcastable(*(x.shape for x in call.inputs))
    for a, b in zip(reversed(call.x.shape), reversed(call.inputs[-1].shape)):
        if a != b and dim.are_one_together(a, b):
            equal_counts(call, (a,), (b,))
    if op_type in MAPS:
        return call.arena.make(Op.MAP, call.inputs, Attrs(call.attrs, op_type=op_type))
    if op_type in ("Sum", "Max", "Min") and len(call.inputs) == 1:
        return call.x.apply(Op.IDENTITY)
    op = Op.ADD if op_type == "Sum" and len(call.inputs) == 2 else Op(op_type)
    return call.arena.make(op, call.inputs, call.attrs)


@lifts("Cast", "CastLike")
def cast(call: Call) -> UOp:
    like = call.input(1)
    return call.x.cast(like.dtype if like else helper.tensor_dtype_to_np_dtype(known(call.attrs.get("to"))))


@lifts("Clip")
def clip(call: Call) -> UOp:
    x = call.x
    low, high = (
        x.constant(call.attrs[name]) if name in call.attrs else call.input(index) or call.arena.absent
        for index, name in ((1, "min"), (2, "max"))
    )
    require(low.rank == high.rank == 0)
    return x.apply(Op.CLIP, low, high)


@lifts("Dropout")
def dropout(call: Call) -> UOp:
    call.require_one_result()
    training = call.input(2)
    require(training is None or training.uniform is False)
    return call.x.apply(Op.IDENTITY)


@lifts(*(f"Reduce{kind}" for kind in REDUCTIONS))
def reduction(call: Call) -> UOp:
    x, kind, given = call.x, call.node.op_type.removeprefix("Reduce"), call.ints(1, "axes")
    if not given and call.attrs.get("noop_with_empty_axes"):
        require(kind in ("Sum", "Mean", "Max", "Min", "Prod"))
        return x.apply(Op.IDENTITY)
    axes = axes_of(given or range(x.rank), x.rank)
    require(axes and 0 not in x.shape)
    kept = x.reduce(kind, axes)
    if call.attrs.get("keepdims", 1):
        return kept
    return reshaped(kept, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


def _spatial(call: Call) -> dim.Shape:
    """A pool fails on an empty image. A convolution does only if its result would be empty."""
    require(call.x.rank > 2 and 0 not in call.x.shape)
    for size in call.x.shape[2:] if "Pool" in call.node.op_type else ():
        call.implied.at_least(size, 1)
    return call.x.shape[2:]


@lifts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> UOp:
    kind = "Max" if "Max" in call.node.op_type else "Mean"
    axes = tuple(range(2, 2 + len(_spatial(call))))
    return call.arena.make(Op.REDUCE, (call.x,), Reduce(kind, axes, pooled=True))


def window_of(call: Call, kernel: Ints) -> Window:
    rank, attrs = len(_spatial(call)), call.attrs
    auto_pad = attrs.get("auto_pad", "NOTSET")
    pads = (attrs.get("pads") if auto_pad in ("NOTSET", "") else None) or (0,) * 2 * rank
    strides, dilations = attrs.get("strides") or (1,) * rank, attrs.get("dilations") or (1,) * rank
    require(len(kernel) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank)
    require(min(kernel + strides + dilations) > 0 and min(pads) >= 0)
    same = auto_pad if auto_pad.startswith("SAME") else ""
    require(not same or set(dilations) == {1})
    return Window(kernel, strides, dilations, pads[:rank], pads[rank:], same)


@lifts("MaxPool", "AveragePool")
def pool(call: Call) -> UOp:
    call.require_one_result()
    window = window_of(call, call.attrs.get("kernel_shape", ()))
    slacks = [window.slack(axis, size) for axis, size in enumerate(call.x.shape[2:])]
    if call.attrs.get("ceil_mode"):
        require(not window.auto_pad and all(dim.divide(*pair) is not None for pair in zip(slacks, window.strides)))
    kind = "Max" if call.node.op_type == "MaxPool" else "Mean"
    is_inside = not window.is_padded and all(dim.at_most(0, slack) for slack in slacks)
    counts_pads = bool(call.attrs.get("count_include_pad")) and not is_inside
    return call.arena.make(Op.POOL, (call.x,), Pool(kind, window, counts_pads))


def convolved(call: Call, window: Window) -> dim.Shape:
    """The spatial sizes of a convolution's result. It fails unless its window fits."""
    sizes = window.positions(call.x.shape[2:])
    for size in sizes:
        require(dim.high(size) > 0)
        call.implied.at_least(size, 1)
    return sizes


@lifts("Conv", "ConvTranspose")
def conv(call: Call) -> UOp:
    x, weight, group = call.x, known(call.input(1)), call.attrs.get("group", 1)
    window = window_of(call, known(dim.static(weight.shape))[2:])
    sources = (x, weight, call.input(2) or call.arena.absent)
    require(group > 0 and call.attrs.get("kernel_shape", window.kernel) == window.kernel)
    if call.node.op_type == "Conv":
        call.agree(x.shape[1], weight.shape[1] * group)
        convolved(call, window)
        return call.arena.make(Op.CONV, sources, Conv(window, group))
    padding = call.attrs.get("output_padding") or (0,) * len(window.kernel)
    require(not window.auto_pad and "output_shape" not in call.attrs and len(padding) == len(window.kernel))
    call.agree(x.shape[1], weight.shape[0])
    result = call.arena.make(Op.CONV_TRANSPOSE, sources, Conv(window, group, padding))
    for size in result.shape[2:]:
        call.implied.at_least(size, 1)
    return result


@lifts("MatMul", "Gemm")
def matmul(call: Call) -> UOp:
    a, b = call.x, known(call.input(1))
    if call.node.op_type == "MatMul":
        require(a.rank and b.rank)
        require_broadcastable(a.shape[:-2], b.shape[:-2])
        result = a @ b
    else:
        require(a.rank == b.rank == 2)
        attrs = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0} | call.attrs
        result = a.apply(Op.GEMM, b, call.input(2) or call.arena.absent, **attrs)
    left, right = (x.shape[links.index(Role.CONTRACTED)] for x, links in zip((a, b), result.relation.links))
    call.agree(left, right)
    return result


@lifts("Softmax", "LogSoftmax")
def softmax(call: Call) -> UOp:
    axis = call.axis(-1 if call.opset >= 13 else 1)
    require(call.opset >= 13 or axis == call.x.rank - 1)  # it used to cover all the axes from there on
    return call.x.apply(Op(call.node.op_type), axis=axis)


@lifts("LayerNormalization", "RMSNormalization")
def layer_norm(call: Call) -> UOp:
    call.require_one_result()
    x, axis, op = call.x, call.axis(-1), Op(call.node.op_type)
    parameters = known(call.input(1)), call.input(2) or call.arena.absent
    require(call.opset >= 17 and call.attrs.get("stash_type", 1) == 1 and parameters[0].dtype == x.dtype)
    require(all(p.op is Op.ABSENT or p.shape == x.shape[axis:] for p in parameters))
    return x.apply(op, *parameters, axis=axis, epsilon=call.attrs.get("epsilon", 1e-5))


@lifts("InstanceNormalization", "BatchNormalization")
def channel_norm(call: Call) -> UOp:
    x, op, parameters = call.x, Op(call.node.op_type), call.inputs[1:]
    require(len(call.node.output) == 1 and not call.attrs.get("training_mode") and call.attrs.get("spatial", 1))
    require(
        x.rank >= 2 and len(parameters) == (4 if op is Op.BATCH_NORM else 2) and all(p.rank == 1 for p in parameters)
    )
    for parameter in parameters:
        call.agree(x.shape[1], parameter.shape[0])
    return x.apply(op, *parameters, epsilon=call.attrs.get("epsilon", 1e-5))
