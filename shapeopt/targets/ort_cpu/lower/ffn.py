"""Feed-forward layers as pointwise Convs, whose CPU kernel streams large weights faster than MatMul's does.

Too little is gained by attention's projections as Convs, weights as the left operand, or a Gemm as MatMul and Sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.args import Ints
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Reshape, Transpose
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.cost import elements, products
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import PRODUCT
from shapeopt.targets.ort_cpu.nchwc import CHANNELS_FIRST, CHANNELS_LAST, channelwise
from shapeopt.targets.ort_cpu.target import OrtCpu

BLOCKED = (Op.RELU, Op.GELU, Op.SIGMOID, Op.TANH, Op.MUL)
LEAST_WEIGHTS = 1 << 19  # of one matrix. With fewer, the two kernels are level
CONVS_SAVE = 0.08  # of the products' time, or more with few tokens


class FeedForward(NamedTuple):
    first: list[Linear]  # products of one value: two if the layer is gated
    between: list[UOp]
    last: Linear

    @staticmethod
    def ending_in(last: Linear, users: Users) -> FeedForward | None:
        def operands(u: UOp) -> list[UOp]:
            return [x for x in u.src if x.count != 1] if u.op in BLOCKED else []

        inner = toposort([last.x], sources=operands)
        between = [u for u in inner if u.op in BLOCKED]
        first = [linear for u in inner if u.op not in BLOCKED and (linear := Linear.ending_in(u, users))]
        if not between or len(first) + len(between) < len(inner) or len({linear.x for linear in first}) != 1:
            return None
        is_closed = all(u.shape == last.x.shape for u in inner) and not users.exits(inner, {*between, last.product})
        has_numbers = all(x.is_constant and x.rank <= 4 for u in between for x in u.src if x.count == 1)
        return FeedForward(first, between, last) if is_closed and has_numbers else None


def _is_whole_blocks(linear: Linear) -> bool:
    return not linear.conv and all(size and dim.number(size) % CPU.block == 0 for size in linear.weight.shape)


@lower.regional_rule(Op.MATMUL, Op.GEMM, types=[FLOAT32], since=11, exact=False, target=OrtCpu)
def perceptron_as_convolutions(u: UOp, users: Users) -> Iterator[Alternative]:
    """On the CPU, a transformer's feed-forward layer runs as pointwise Convs over an image of its tokens.

    Only `--deploy` and `--tune` pick it: it takes more memory, and `quantize_dynamic` makes the Convs very slow.
    """
    last = Linear.of(u, users)
    if not last or not _is_whole_blocks(last) or not (layer := FeedForward.ending_in(last, users)):
        return
    if all(map(_is_whole_blocks, layer.first)) and not layer.first[0].x.is_constant and u.count != 0:
        work = sum(products(linear.product) for linear in (*layer.first, last))
        gain = Gain(CONVS_SAVE * PRODUCT * work) if elements(last.weight) >= LEAST_WEIGHTS else None
        yield Alternative(partial(_as_convolutions, layer), keeps_promise=False, gain=gain)


def _as_convolutions(layer: FeedForward) -> Proposal:
    x, last, u = layer.first[0].x, layer.last, layer.last.product
    tokens = dim.product(u.shape[:-1])
    # A Conv takes an empty batch but no empty image. Threads share an image by its rows, so each token is one.
    pixels = x.reshape((dim.minimum(tokens, 1), dim.maximum(tokens, 1), 1, x.shape[-1]))
    image = _transposed(pixels, CHANNELS_FIRST)
    if len(layer.first) > 1:  # onnxruntime takes the Transpose into its reordering only for a single reader
        image = channelwise(image)
    new = {linear.result: linear.convolve(image) for linear in layer.first}
    for step in layer.between:
        new[step] = step.redo(*(new.get(source, source) for source in step.src)).from_nodes_of(step)
    result = _transposed(last.convolve(new[last.x]), CHANNELS_LAST)
    return {last.result: result.step(Reshape(result.shape, u.shape))}


def _transposed(x: UOp, perm: Ints) -> UOp:
    """By just the Transpose that onnxruntime looks for, unless nothing moves."""
    step = Transpose(x.shape, perm)
    return x.reshape(step.shape) if step.view.is_reshape else x.step(step)
