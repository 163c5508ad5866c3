"""Inputs of an LSTM, a GRU or an RNN that say what leaving them out says."""

from __future__ import annotations

from shapeopt.ir.args import Node
from shapeopt.ir.graph import toposort
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import is_all
from shapeopt.rewrite.stages import simplify

INITIAL_STATES = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
# These hold only elements of their first input, as UOps or as opaque nodes.
COPYING = {Op.VIEW, Op.EXPAND, Op.GATHER, Op.IDENTITY, Op.CAST, "CastLike"}
COPYING |= {"Reshape", "Slice", "Split", "Squeeze", "Unsqueeze", "Tile", "Transpose"}


@simplify.rule(Op.NODE)
def drop_zero_states(u: UOp) -> UOp | None:
    """A recurrent layer starts from zeros by itself, so they need not be made."""
    states = INITIAL_STATES.get(op_type(u), ())
    if not (zeros := [index for index in states if index < len(u.src) and _is_zero(u.src[index])]):
        return None
    sources = [u.arena.absent if index in zeros else x for index, x in enumerate(u.src)]
    while sources[-1].op is Op.ABSENT:
        sources.pop()
    return u.with_sources(tuple(sources))


def _moved(u: UOp) -> tuple[UOp, ...]:
    """The values that all elements of `u` come from, if it only moves them."""
    if op_type(u) == Op.CONCAT:
        return u.src
    return u.src[:1] if u.op is Op.PICK or op_type(u) in COPYING else ()


def _is_zero(state: UOp) -> bool:
    fills = (u for u in toposort([state], sources=_moved) if not _moved(u))
    return all(u.arg_as(Node).given.get("is_zero") if op_type(u) == "ConstantOfShape" else is_all(u, 0) for u in fills)
