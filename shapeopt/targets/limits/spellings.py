"""Rewrites to spellings that some runtime refuses, gets wrong or runs slowly."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Move, Pool
from shapeopt.ir.operators import is_spelled_out, opaque_type, operators
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import FURTHEST, either_order
from shapeopt.rewrite.facts import local_facts
from shapeopt.rewrite.ledger import Trade
from shapeopt.targets.cpu_time import moved_singly

MOST_POOLED_IMAGES = 65535  # in one batch of CUDA's AveragePool


def adds(is_odd: Callable[[UOp], bool]) -> Callable[[Trade], bool]:
    """Whether a trade makes such a value, and removes none."""
    return lambda trade: any(map(is_odd, trade.born)) and not any(map(is_odd, trade.dead))


def is_dilated_pool(u: UOp) -> bool:
    return isinstance(u.arg, Pool) and set(u.arg.window.dilations) != {1}


def is_pool_of_no_image(u: UOp) -> bool:
    return u.op is Op.POOL and u.rank != 4


def is_pool_of_many_images(u: UOp) -> bool:
    return isinstance(u.arg, Pool) and u.arg.kind == "Mean" and dim.typical(u.shape[0]) > MOST_POOLED_IMAGES


def is_layer_on_rank_4(u: UOp) -> bool:
    return u.op is Op.MATMUL and u.rank == 4 and u.src[1].is_constant and u.src[1].rank == 2


def makes_odd_instance_norm(trade: Trade) -> bool:
    is_made = any(u.op is Op.INSTANCE_NORM and u.rank != 4 and _is_convolved(u.src[0], FURTHEST) for u in trade.born)
    return is_made and all(u.op is not Op.INSTANCE_NORM for u in trade.dead)


def _is_convolved(u: UOp, depth: int) -> bool:
    keeps_layout = depth > 0 and (u.op in ELEMENTWISE or u.op in (Op.POOL, Op.BATCH_NORM, Op.CONCAT))
    return isinstance(u.arg, Conv) or (keeps_layout and any(_is_convolved(x, depth - 1) for x in set(u.src)))


def makes_false_swish(trade: Trade) -> bool:
    """Whether a hard-swish's gate comes to multiply another value than its own."""
    for old, new in trade.proposal.items():
        if _is_swish_gate(new) and not _is_swish_gate(old):
            readers = trade.users[old] if trade.users else ()
            if old.op is Op.VIEW or any(u.op is Op.MUL and new.src[0] not in u.src for u in readers):
                return True
    return sum(map(_is_false_swish, trade.born)) > sum(map(_is_false_swish, trade.dead))


def _is_false_swish(u: UOp) -> bool:
    return any(_is_swish_gate(gate) and gate.src[0] is not x for x, gate in either_order(u, Op.MUL))


def _is_swish_gate(u: UOp) -> bool:
    """As loosely as runtimes match its constants."""
    if u.op is not Op.HARD_SIGMOID:
        return False
    alpha, beta = u.attrs.get("alpha", 0.2), u.attrs.get("beta", 0.5)
    return math.isclose(alpha, 1 / 6, rel_tol=1e-4) and math.isclose(beta, 0.5, rel_tol=1e-4)


def is_threshold_of_nans(u: UOp) -> bool:
    """Whether a ThresholdedRelu reads a Softmax whose mask may fill a row with -inf."""
    if opaque_type(u) != "ThresholdedRelu" or (weights := u.src[0]).op is not Op.SOFTMAX:
        return False
    return local_facts(weights.src[0]).fill > float(np.finfo(weights.dtype).max)


def respells_hard_swish(trade: Trade) -> bool:
    is_made = any(u.op is Op.HARD_SWISH and is_spelled_out(u) for u in trade.born)
    return is_made and any(u.op is Op.HARD_SIGMOID and u.as_read for u in trade.dead)


def splits_einsum(trade: Trade) -> bool:
    """An Einsum takes a product and a sum for each operand after the first. A Reshape takes no kernel."""
    if not (einsums := [u for u in trade.proposal if opaque_type(u) == "Einsum"]):
        return False

    def kernels(u: UOp) -> int:
        if isinstance(u.arg, Move):
            return sum(step.copies for step in u.arg.steps)
        return max(2 * (len(u.src) - 1), 1) if u in einsums else len(operators(u))

    return sum(map(kernels, trade.born)) > sum(map(kernels, trade.dead))


def makes_slow_transpose(trade: Trade) -> bool:
    return moved_singly(trade.born) > moved_singly(trade.dead)


def repeats_conv(trade: Trade) -> bool:
    """Whether a scale would go into a copy of a Conv that has other readers. Bytes make a thin one look cheap."""
    kept = {x for u in trade.dead if u.op is Op.MUL for x in u.src if x.op is Op.CONV}.difference(trade.dead)
    return any(u.op is Op.CONV and u.src[0] is conv.src[0] and u.arg == conv.arg for conv in kept for u in trade.born)
