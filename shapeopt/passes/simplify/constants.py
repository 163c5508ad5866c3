"""Compute now what is the same in every run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Node
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import LEAVES, Op
from shapeopt.ir.tensor import Contents, Tensor
from shapeopt.ir.uop import SMALL_BYTES, UOp
from shapeopt.passes.patterns.evaluation import LARGEST_SCRATCH, constant_value, rounds_to_half
from shapeopt.rewrite.cost import nbytes
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import fold, share, simplify

LARGEST_PEEK = 1 << 20
COMPUTED = frozenset(Op) - LEAVES


@fold.rule(Op.NODE, Op.PICK)
def fold_empty(u: UOp) -> UOp | None:
    """A result that has no elements is a constant."""
    shape = dim.static(u.shape) if u.is_typed else None
    is_unique = (u.src[0] if u.op is Op.PICK else u).arg_as(Node).identity
    return u.arena.const(np.zeros(shape, u.dtype)) if shape and 0 in shape and not is_unique else None


@fold.rule(*COMPUTED)
def fold_small_constants(u: UOp) -> UOp | None:
    """A small result that is the same in every run becomes a constant."""
    if not u.is_constant or rounds_to_half(u):
        return None
    is_sized = u.is_typed and dim.static(u.shape) is not None
    if nbytes(u) > SMALL_BYTES if is_sized else max(map(nbytes, u.src), default=0) > LARGEST_SCRATCH:
        return None
    value = constant_value(u)
    return value if value and nbytes(value) <= SMALL_BYTES else None


@simplify.regional_rule(*COMPUTED)
def fold_constants(u: UOp, users: Users) -> Iterator[Proposal]:
    """Computations on weights are done once, here, as far as the file may grow. A broadcast stays one."""
    if not u.is_constant:
        return
    if u not in users.tried:
        region = _constant_region(u, users)
        users.tried.update(region)
        read = (v for v in region if users.escapes(v) or not all(user.is_constant for user in users[v]))
        yield _as_constants(map(_before_broadcast, read))
    if _before_broadcast(u) is u:
        yield _as_constants([u])


def _as_constants(values: Iterable[UOp]) -> Proposal:
    return {u: value for u in values if (value := constant_value(u))}


def _constant_region(start: UOp, users: Users) -> list[UOp]:
    """The constant computations linked to `start`, directly or by a weight that they share."""

    def linked(u: UOp) -> list[UOp]:
        near = (*u.src, *users[u])
        return [v for v in near if v.is_constant and (v.op not in LEAVES or nbytes(v) > SMALL_BYTES)]

    return toposort([start], sources=linked)


def _before_broadcast(u: UOp) -> UOp:
    while isinstance(u.arg, Move) and nbytes(u) > max(nbytes(u.src[0]), SMALL_BYTES):
        u = u.src[0]
    return u


@share.rule(Op.CONST)
def share_equal_weights(u: UOp) -> UOp | None:
    """Equal weights are stored once."""
    tensor = u.arg_as(Tensor)
    # A large changed weight would have to be computed just to look, and equal recipes are one constant already.
    if tensor.nbytes <= SMALL_BYTES or tensor.dtype.hasobject or (tensor.work > 1 and tensor.nbytes > LARGEST_PEEK):
        return None
    return u.arena.const(u.arena.memo.setdefault(Contents, Contents()).first_like(tensor))
