"""Fold a scale or a shift into the weights after it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.algebra.producers import scaled_for_free
from shapeopt.passes.patterns.affine import AFFINE, Affine, affine_of, is_moderate_shift
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import FURTHEST, along, folded, is_broadcast_along, is_wide_float, scaling, through
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import algebra


@algebra.regional_rule(*AFFINE, exact=False, must_pay=True)
def fold_into_consumers(u: UOp, users: Users) -> Iterator[Proposal]:
    """A constant scale or shift goes into the weights after it, if all that read it can take it."""
    if not (affine := affine_of(u)) or (affine.shift and not is_moderate_shift(affine.shift)):
        return
    inner = affine_of(affine.x) if not affine.scale and users.only(affine.x) else None
    whole = inner.then(affine) if inner and not inner.shift else affine
    # A mean goes in together with the scale after it, which shows how small it is beside the values.
    if affine.scale and not affine.shift and (mean := affine_of(affine.x)) and mean.shift and users.only(affine.x):
        with suppress(Declined):
            if proposal := absorbed(u, mean.then(affine), users, FURTHEST):
                yield proposal
    for candidate in dict.fromkeys((whole, affine)):
        if proposal := absorbed(u, candidate, users, FURTHEST):
            yield proposal
    # Padding keeps a shift out of a Conv, but the scale can still go in: x * a + b = (x + b / a) * a.
    if whole is not affine and whole.scale and whole.shift and np.abs(whole.scale.values).min() > 0:
        shift = folded(whole.shift / whole.scale)
        if is_moderate_shift(shift):
            yield absorbed(u, Affine(whole.x + shift, whole.scale), users, FURTHEST) or {}


def absorbed(u: UOp, affine: Affine, users: Users, depth: int) -> Proposal | None:
    """Replacements for all that read `u`, which is `affine`."""
    if users.escapes(u) or not depth:
        return None
    proposal: Proposal = {}
    for user in users[u]:
        if user.src.count(u) > 1 or not (part := _absorbed_by(user, u, affine, users, depth - 1)):
            return None
        proposal |= part
    return proposal


def _absorbed_by(user: UOp, u: UOp, affine: Affine, users: Users, depth: int) -> Proposal | None:
    constants = [part for part in affine[1:] if part]
    if isinstance(user.arg, Move):
        scale, shift = (part and through(part, user.arg.view, u.shape) for part in affine[1:])
        if sum(part is not None for part in (scale, shift)) < len(constants):
            return None
        return absorbed(user, Affine(user.redo(affine.x).from_nodes_of(user), scale, shift), users, depth)
    if (linear := Linear.of(user, users)) and linear.x is u:
        vectors = [vector for part in constants if (vector := along(part, u, linear.axis))]
        if len(vectors) < len(constants) or (affine.shift and not linear.sees_whole_windows):
            return None
        linear = linear.after_shift(vectors[-1]) if affine.shift else linear
        linear = linear.scale_inputs(vectors[0]) if affine.scale else linear
        return {linear.result: replace(linear, x=affine.x).build()}
    if user.op in (Op.RELU, Op.LEAKY_RELU) and affine.scale and not affine.shift and (affine.scale.values > 0).all():
        return absorbed(user, affine._replace(x=user.redo(affine.x).from_nodes_of(user)), users, depth)
    if user.op is not Op.MATMUL or min(x.rank for x in user.src) < 2:
        return None
    a, b = user.src
    if affine.scale and not affine.shift and affine.scale.count == 1:
        other = scaled_for_free(b if a is u else a, affine.scale)
        return {user: user.redo(affine.x, other) if a is u else user.redo(other, affine.x)} if other else None
    # Weights that add up to 1 pass a shift on. There are none if the axis is empty, unless the result is too.
    is_average = a.op is Op.SOFTMAX and a.attrs["axis"] == a.rank - 1 and b is u
    is_filled = dim.at_most(1, u.shape[-2]) or dim.divide(user.count, u.shape[-2]) is not None
    if is_average and is_filled and all(is_broadcast_along(part, u, [u.rank - 2]) for part in constants):
        return absorbed(user, affine._replace(x=user.redo(a, affine.x).from_nodes_of(user)), users, depth)
    return None


@algebra.rule(Op.SOFTMAX, exact=False, must_pay=True)
def drop_key_bias(u: UOp) -> UOp | None:
    """A bias on the keys adds the same to a whole row of scores, and Softmax takes it off again."""
    scores = _without_row_shift(u.src[0], 5) if is_wide_float(u) and u.attrs["axis"] == u.rank - 1 else None
    return scores and u.redo(scores)


def _without_row_shift(u: UOp, depth: int) -> UOp | None:
    """A value that differs from `u` by something that is level along the last axis."""
    if u.op is Op.MATMUL:
        keys = _without_bias(u.src[1])
        return keys and u.redo(u.src[0], keys).from_nodes_of(u)
    for x in _row_sources(u) if depth else ():
        if u.src.count(x) == 1 and (new := _without_row_shift(x, depth - 1)):
            return u.redo(*(new if source is x else source for source in u.src)).from_nodes_of(u)
    return None


def _row_sources(u: UOp) -> tuple[UOp, ...]:
    """The sources for which a shift of a whole row shifts a whole row of `u`."""
    if u.op is Op.ADD or (u.is_reshape and u.shape[-1:] == u.src[0].shape[-1:]):
        return u.src
    return (found[1],) if (found := scaling(u)) else ()


def _without_bias(keys: UOp) -> UOp | None:
    """The right operand of a product, without a constant that is added to all of its columns alike."""
    affine = affine_of(keys.src[0] if keys.op is Op.VIEW else keys)
    if not affine or affine.scale or not affine.shift or keys.rank < 2:
        return None
    shift = through(affine.shift, keys.arg.view, affine.x.shape) if isinstance(keys.arg, Move) else affine.shift
    if not shift or not is_broadcast_along(shift, keys, [keys.rank - 1]):
        return None
    return keys.redo(affine.x).from_nodes_of(keys) if keys.op is Op.VIEW else affine.x
