"""Beside a DequantizeLinear, spellings with the same bits for which the runtime has fast kernels.

Rejected: a table of the 256 values of an activation, since a Gather of single bytes is slower than the arithmetic.
Nothing goes inside a Quantize and Dequantize pair: onnxruntime makes an int8 pair unsigned only if they touch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Type
from shapeopt.ir.graph import Users
from shapeopt.ir.operators import opaque_type
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp, opaque
from shapeopt.passes.patterns.match import either_order, folded, is_close, with_number
from shapeopt.passes.patterns.quantized import is_dequantized, is_quantizer, unwrapped
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.cost import elements, nbytes
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU, repays_passes
from shapeopt.targets.cpu_time import pass_time
from shapeopt.targets.ort_cpu.target import AnyCpu


@lower.regional_rule("Softmax", pays=repays_passes, target=AnyCpu)
def keep_softmax_in_floats(u: UOp, users: Users) -> Iterator[Proposal]:
    """The CPU's QLinearSoftmax is a scalar loop. A Flatten keeps a quantized Softmax from being fused into it."""
    if not is_dequantized(x := u.src[0]):
        return
    axis = u.arg_as(Node).given.get("axis", -1 if u.arena.dialect.opset >= 13 else 1)
    if axis not in (-1, x.rank - 1) or not any(opaque_type(user) == "QuantizeLinear" for user in users[u]):
        return
    matrix = Type(FLOAT32, (dim.product(x.shape[:-1]), x.shape[-1]))
    rows = opaque("Flatten", [x], matrix, axis=x.rank - 1)
    yield {u: rows.apply(Op.SOFTMAX, axis=1).from_nodes_of(u).reshape(x.shape)}


@lower.regional_rule(Op.ERF, types=[FLOAT32], pays=repays_passes, target=AnyCpu)
def spell_quantized_gelu_to_fuse(erf: UOp, users: Users) -> Iterator[Proposal]:
    """A GELU beside a quantizer gets the order of factors that onnxruntime fuses, which has the same bits.

    A dequantized input passes through a Sum first, or each of its readers would get a DequantizeLinear of its own.
    """
    divided = with_number(unwrapped(erf.src[0]), Op.DIV)
    if not divided:
        return
    (x, root), gate = divided, users.only(erf)
    if not is_close(root, math.sqrt(2), x) or not gate or with_number(gate, Op.ADD) != (erf, 1):
        return
    if not (found := _halved_product(x, gate, users)):
        return
    gelu, halved = found
    if is_dequantized(x) and x.arena.dialect.opset >= 8:
        x = opaque("Sum", [x], x.type)
    elif halved is not gate or not any(map(is_quantizer, users[gelu])):
        return
    new_gate = (x / root).apply(Op.ERF) + 1
    # Half of the gate is exact, and so is half of x wherever the gate is not 1.
    is_halved_last = halved is not gate and halved is not divided[0]
    first, last = (new_gate, x.constant(0.5)) if is_halved_last else (x.constant(0.5), new_gate)
    yield {gelu: x * first * last}


def _halved_product(x: UOp, gate: UOp, users: Users) -> tuple[UOp, UOp] | None:
    """`x * gate / 2`, and the value in it that is halved."""
    if not (reader := users.only(gate)):
        return None
    for _, other in (pair for pair in either_order(unwrapped(reader), Op.MUL) if pair[0] is gate):
        if with_number(unwrapped(other), Op.MUL) == (x, 0.5):
            return reader, x
        if not (outer := users.only(reader)):
            return None
        if other is x and with_number(outer, Op.MUL) == (reader, 0.5):
            return outer, reader
        if with_number(reader, Op.MUL) == (gate, 0.5) and (x, reader) in either_order(unwrapped(outer), Op.MUL):
            return outer, gate
    return None


@lower.regional_rule("MatMul", "Gemm", target=AnyCpu)
def dequantize_weights_once(u: UOp, users: Users) -> Iterator[Alternative]:
    """The 8-bit weights of a product of floats, such as a tied output layer, are dequantized anew in every run.

    As a Cast, a Sub and a Mul they are folded as the model loads: the file stays small, but its memory grows.
    """
    if is_dequantized(u.src[0]) or not is_dequantized(weight := u.src[1]):
        return
    stored, scale, zero = (*weight.src, u.arena.absent)[:3]
    if not all(x.is_constant for x in weight.src) or stored.dtype.name not in ("int8", "uint8"):
        return
    attrs = weight.arg_as(Node).given
    if attrs.get("block_size") or scale.dtype != FLOAT32:
        return
    along = () if scale.count == 1 else (scale.count, *(1,) * (weight.rank - 1 - attrs.get("axis", 1) % weight.rank))
    steps = stored.cast(FLOAT32)
    if zero.op is not Op.ABSENT:
        steps = steps - folded(zero.reshape(along).cast(FLOAT32))
    is_large = elements(weight) >= CPU.least_for_stage_pass
    gain = Gain(pass_time(weight), nbytes(weight) - nbytes(stored))
    yield Alternative({weight: steps * scale.reshape(along)}, keeps_promise=False, pays=is_large, gain=gain)
