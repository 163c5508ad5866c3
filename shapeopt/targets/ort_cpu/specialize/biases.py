"""Biases that cost no pass of their own.

A LayerNormalization gives `y = scale * z + shift`, where each row of `z` adds up to 0. So all rows of `y / scale` have
the same sum, and a product of `y` can make its bias from that sum, by a change of rank one to its weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.affine import is_moderate_shift
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import FURTHEST, has_row_constants, keeps_rows
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU, computes
from shapeopt.targets.cpu_time import pass_time
from shapeopt.targets.ort_cpu.target import AnyCpu

MOST_NOISE = 8  # the factor by which rounding errors may grow
MOST_SPREAD = 1.5  # of the norm's scales


class Consumer(NamedTuple):
    path: tuple[UOp, ...]  # the operators that bring it the norm's rows
    linear: Linear


class Skip(NamedTuple):
    """`norm(rows + branch)`, as in a post-norm transformer."""

    norm: UOp
    branch: Linear


@specialize.regional_rule(
    Op.LAYER_NORM, types=[FLOAT32], pays=computes(CPU.least_for_change), exact=False, must_pay=True, target=AnyCpu
)
def draw_bias_from_norm(u: UOp, users: Users) -> Iterator[Alternative]:
    """The rows of a LayerNormalization have a known sum, so the products after it can hold their biases as weights.

    Uneven scales are the mark of outlier channels, which magnify any change to weights that are then quantized. There
    only `--deploy` and `--tune` pick it.
    """
    if not _is_row_norm(u) or not has_row_constants(u):
        return
    readers, others = _readers(u, (), users)
    linears = [reader.linear for reader in readers]
    skip = _skip(u, others[0], linears, users) if len(others) == 1 else None
    biases = [linear.bias for linear in (*linears, *([skip.branch] if skip else [])) if linear.bias]
    if users.escapes(u) or (others and not skip) or not (linears and biases) or not all(map(is_moderate_shift, biases)):
        return
    sizes = np.abs(u.src[1].values)
    is_even = bool(sizes.max() <= MOST_SPREAD * sizes.min())
    gain = Gain(len(biases) * pass_time(u))
    yield Alternative(partial(_drawn, u, readers, skip), "drawn", keeps_promise=is_even, gain=gain)


def _drawn(u: UOp, readers: list[Consumer], skip: Skip | None) -> Proposal:
    linears = [reader.linear for reader in readers]
    scale = u.src[1].values.astype(np.float64)
    shift = np.zeros_like(scale) if u.src[2].op is Op.ABSENT else u.src[2].values.astype(np.float64)
    new_scale, new_shift = _parameters(scale, shift, linears, skip)
    norm = u.redo(u.src[0], u.constant(new_scale), u.constant(new_shift)).from_nodes_of(u)
    offset = u.constant(shift - new_shift * (1 if skip else scale))
    unit = u.constant(1 / (new_scale * (new_shift / new_scale).sum()))
    proposal = {}
    for path, linear in readers:
        rows = reduce(lambda x, step: step.redo(x, *step.src[1:]).from_nodes_of(step), path, norm)
        moved = replace(linear, x=rows).shift_inputs(offset)
        proposal[linear.result] = (moved if skip else moved.scale_inputs(u.src[1])).absorb_bias(unit).build()
    if skip:
        total = (norm + replace(skip.branch, bias=None).build()).from_nodes_of(skip.norm.src[0])
        proposal[skip.norm] = skip.norm.redo(total, *skip.norm.src[1:])
    return proposal


def _is_row_norm(u: UOp) -> bool:
    return u.op is Op.LAYER_NORM and u.attrs["axis"] == u.rank - 1 and u.shape[-1] != 0


def _readers(u: UOp, path: tuple[UOp, ...], users: Users) -> tuple[list[Consumer], list[UOp]]:
    """The products that read the rows of `u`, and the operators that do anything else with them."""
    readers: list[Consumer] = []
    others: list[UOp] = []
    for user in users[u]:
        if (linear := Linear.of(user, users)) and linear.x is u and not linear.conv:
            readers.append(Consumer(path, linear))
        elif keeps_rows(user) and user.src[0] is u and not users.escapes(user) and len(path) < FURTHEST:
            further = _readers(user, (*path, user), users)
            readers, others = readers + further[0], others + further[1]
        else:
            others.append(user)
    return readers, others


def _skip(u: UOp, total: UOp, readers: list[Linear], users: Users) -> Skip | None:
    norm = users.only(total)
    if total.op is not Op.ADD or total.src.count(u) != 1 or not (norm and _is_row_norm(norm) and norm.src[0] is total):
        return None
    branch = total.src[total.src[0] is u]
    linear = Linear.ending_in(branch, users)
    if not linear or linear.conv or branch.shape[-1] != u.shape[-1] or not users.only(branch):
        return None
    return None if any(reader.result is branch for reader in readers) else Skip(norm, linear)


def _parameters(scale: Array, shift: Array, linears: list[Linear], skip: Skip | None) -> tuple[Array, Array]:
    """A new scale and shift for the norm, whose rows then have a mean about as large as the biases that they carry.

    A larger mean would drown small rows, and a smaller one would magnify the rounding of `z`.
    """
    sizes = [_rms(linear.bias.values) / _rms(linear.weight.values) for linear in linears if linear.bias]
    wanted = np.max([np.linalg.norm(shift), *sizes]) / np.linalg.norm(scale)
    if not skip:
        scale, shift = np.ones_like(scale), np.zeros_like(shift)
    elif skip.branch.bias:
        shift = shift + skip.branch.bias.values
    level = np.clip(np.abs(shift / scale).mean() / (MOST_NOISE / 2), np.minimum(wanted, 1), 1)
    # The next norm takes off a number that is added to a whole row.
    shift = (shift + (level - (shift / scale).mean()) / (1 / scale).mean()).astype(FLOAT32)
    if not (wanted <= MOST_NOISE and 0 < np.abs(shift / scale).mean() <= MOST_NOISE * level):
        raise Declined("the biases or the norm's parameters would magnify rounding")
    return scale, shift.astype(np.float64)


def _rms(values: Array) -> np.float64:
    return np.float64(np.linalg.norm(values) / np.sqrt(values.size))
