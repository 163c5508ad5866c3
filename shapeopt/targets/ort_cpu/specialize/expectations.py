"""The expected value under a Softmax over channels, by which a detector's head (DFL) turns bins into a distance."""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.relayout import Relayout
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import traced
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.nchwc import CHANNELS_LAST
from shapeopt.targets.ort_cpu.target import AnyCpu

MOST_BINS = 64
BINS_SECOND = (0, 2, 1, 3)


def _logits(weights: UOp) -> UOp | None:
    """Where `weights` is a Softmax over its channels, however that was transposed."""
    if weights.op is Op.SOFTMAX:
        return weights.src[0] if weights.attrs["axis"] == 1 else None
    if not isinstance(weights.arg, Move) or (softmax := weights.src[0]).op is not Op.SOFTMAX:
        return None
    relayout = weights.arg.view.is_permutation and Relayout.of(weights.arg.view, softmax.shape)
    is_over_channels = relayout and relayout.new_axis(softmax.attrs["axis"], softmax.rank) == 1
    return softmax.src[0].view(weights.arg.view, compose=True) if is_over_channels else None


def _expectation(u: UOp) -> tuple[Linear, UOp] | None:
    """The Conv and the logits, where `u` weighs the bins of a Softmax."""
    if u.rank != 4 or u.shape[1] != 1 or not (logits := _logits(u.src[0])):
        return None
    return (linear, logits) if (linear := Linear.of(u)) and linear.is_pointwise else None


def _has_few_bins(u: UOp) -> bool:
    return dim.at_most(u.src[1].count, MOST_BINS) and elements(u.src[0]) >= CPU.least_for_moves


def _as_result(expected: UOp, linear: Linear) -> UOp:
    expected = expected.reshape(linear.result.shape)
    return expected + linear.bias if linear.bias else expected


@specialize.rule(Op.CONV, types=[FLOAT32], pays=_has_few_bins, exact=False, target=AnyCpu)
def weigh_bins_before_dividing(u: UOp) -> UOp | None:
    """A Softmax over channels transposes twice. Where a Conv sums it up, the exponentials are summed where they lie."""
    if not (found := _expectation(u)):
        return None
    linear, logits = found
    rows, bins = logits.transpose(BINS_SECOND), linear.weight.count
    if not traced(rows)[1].is_reshape:
        return None
    powers = (rows - rows.reduce("Max", [2])).exp()
    weighted = linear.weight.reshape((1, bins)) @ powers
    return _as_result(weighted / powers.reduce("Sum", [2]), linear)


@specialize.rule(Op.CONV, types=[FLOAT32], pays=_has_few_bins, target=AnyCpu)
def weigh_bins_along_rows(u: UOp) -> UOp | None:
    """A Softmax over channels that a Conv sums up, and whose arithmetic must stay, is one over rows and a MatMul."""
    if not (found := _expectation(u)):
        return None
    linear, logits = found
    weights = logits.transpose(CHANNELS_LAST).apply(Op.SOFTMAX, axis=3)
    return _as_result(weights @ linear.weight.reshape((linear.weight.count, 1)), linear)
