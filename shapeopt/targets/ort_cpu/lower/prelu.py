"""PRelu, whose kernel branches on each element and is outside NCHWc."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.match import along, map_type
from shapeopt.rewrite.facts import may_be_infinite
from shapeopt.rewrite.rounding.constants import peak
from shapeopt.rewrite.rounding.magnifiers import MOST_CANCELLED
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.elementwise import is_worth_passes
from shapeopt.targets.ort_cpu.nchwc import can_block, follows_conv
from shapeopt.targets.ort_cpu.target import OrtCpu


def _is_slow_prelu(u: UOp) -> bool:
    return map_type(u) == "PRelu" and u.src[1].op is Op.CONST and u.shape == u.src[0].shape and is_worth_passes(u)


def _require_finite(x: UOp) -> None:
    if may_be_infinite(x):
        raise Declined("its input may be infinite, and these slopes would make that NaN")


@lower.rule(Op.MAP, exact=False, target=OrtCpu, uncovers=True)
def prelu_in_blocks(u: UOp) -> UOp | None:
    """On the CPU, PRelu after a Conv is `x * s + Relu(x) * (1 - s)`, which is two passes in the blocked layout."""
    if not _is_slow_prelu(u) or not can_block(u) or not follows_conv(x := u.src[0]):
        return None
    if not (slopes := along(u.src[1], u, 1)) or not peak(slopes) <= MOST_CANCELLED:
        return None
    values = slopes.values.reshape(dim.number(u.shape[1]), 1, 1)
    if not 0 < values.min() <= values.max() < 1:
        _require_finite(x)
    # onnxruntime makes a depthwise Conv of each Mul, and fuses a Relu or an Add that follows one.
    rest = u.constant(1 - values)
    if rest.uniform == 1:
        above = x.apply(Op.RELU)
    else:
        above = x.apply(Op.MUL, rest).apply(Op.RELU) if values.max() <= 1 else x.apply(Op.RELU).apply(Op.MUL, rest)
    return x.apply(Op.MUL, u.constant(values)).apply(Op.ADD, above)


@lower.rule(Op.MAP, target=OrtCpu)
def prelu_as_max(u: UOp) -> UOp | None:
    """The CPU's PRelu is scalar. With slopes up to 1 it is `Max(x, x * s)`."""
    if not _is_slow_prelu(u):
        return None
    x, slopes = u.src
    if not slopes.values.max() <= 1 or not peak(slopes) <= MOST_CANCELLED:
        return None
    if not slopes.values.all():
        _require_finite(x)
    return x.apply(Op.MAX, x.apply(Op.MUL, slopes))
