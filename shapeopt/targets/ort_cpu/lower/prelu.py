"""PRelu, whose kernel branches on each element and is outside NCHWc."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.match import along
from shapeopt.rewrite.facts import may_be_infinite
from shapeopt.rewrite.rounding.constants import peak
from shapeopt.rewrite.rounding.magnifiers import MOST_CANCELLED
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.nchwc import can_block, follows_conv
from shapeopt.targets.ort_cpu.target import OrtCpu


def _has_constant_slopes(u: UOp) -> bool:
    return u.src[1].op is Op.CONST and u.shape == u.src[0].shape


def _require_finite(x: UOp) -> None:
    if may_be_infinite(x):
        raise Declined("its input may be infinite, and these slopes would make that NaN")


@lower.rule("PRelu", types=[FLOAT32], since=8, pays=repays_passes, exact=False, target=OrtCpu)
def prelu_in_blocks(u: UOp) -> UOp | None:
    """On the CPU, PRelu after a Conv is `x * s + Relu(x) * (1 - s)`, which is two passes in the blocked layout."""
    if not _has_constant_slopes(u) or not can_block(u) or not follows_conv(x := u.src[0]):
        return None
    if not (slopes := along(u.src[1], u, 1)) or not peak(slopes) <= MOST_CANCELLED:
        return None
    values = slopes.values.reshape(dim.number(u.shape[1]), 1, 1)
    if not 0 < values.min() <= values.max() < 1:
        _require_finite(x)
    # onnxruntime makes a depthwise Conv of each Mul, and fuses a Relu or an Add that follows one.
    rest = u.constant(1 - values)
    if rest.uniform == 1:
        return x * u.constant(values) + x.relu()
    above = (x * rest).relu() if values.max() <= 1 else x.relu() * rest
    return x * u.constant(values) + above


@lower.rule("PRelu", types=[FLOAT32], since=8, pays=repays_passes, target=OrtCpu)
def prelu_as_max(u: UOp) -> UOp | None:
    """The CPU's PRelu is scalar. With slopes up to 1 it is `Max(x, x * s)`."""
    if not _has_constant_slopes(u):
        return None
    x, slopes = u.src
    if not slopes.values.max() <= 1 or not peak(slopes) <= MOST_CANCELLED:
        return None
    if not slopes.values.all():
        _require_finite(x)
    return x.apply(Op.MAX, x * slopes)
