"""What reads the faint bins of a Fourier transform. One kernel gives exactly 0 where another leaves its rounding."""

from __future__ import annotations

from collections.abc import Callable

from shapeopt.ir import dim
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.operators import is_float
from shapeopt.ir.ops import NORMS, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.facts import facts
from shapeopt.rewrite.rounding.constants import is_layer, weight_of
from shapeopt.rewrite.rounding.magnifiers import Need, need_at_step

LEAST_BANK = 32  # filters, and taps
LEAST_POWER = 0.99e-10  # a floor that hides those roundings. For magnitudes it is the root of this


def magnifies_faint_bins(spectrum: UOp, users: Users, is_needed_elsewhere: Callable[[UOp], bool]) -> bool:
    """Whether they reach a step, a division as for a phase, or a Log or a small power without a floor."""
    reached = toposort([spectrum], sources=lambda u: users[u] if u is spectrum or _keeps_bins(u) else ())
    is_magnitude = any(u.op in (Op.SQRT, Op.ABS) or _exponent(u) == 0.5 or _is_length(u) for u in reached)
    floor = LEAST_POWER**0.5 if is_magnitude else LEAST_POWER
    return any(
        is_needed_elsewhere(u)
        or (u.op in (Op.DIV, Op.RECIPROCAL) and u.src[-1] in reached)
        or _exponent(u) < 0
        or need_at_step(u) is Need.EXACT
        or (_compresses(u) and facts(u.src[0]).low < floor)
        for u in reached
    )


def is_filter_bank(u: UOp) -> bool:
    """Whether `u` is a Conv of one signal with many long filters, as an STFT is written for export."""
    if u.op is not Op.CONV or u.rank != 3 or u.src[1].op is not Op.CONST or u.src[0].shape[1] != 1:
        return False
    return min(map(dim.number, u.src[1].shape[::2])) >= LEAST_BANK


def _keeps_bins(u: UOp) -> bool:
    return not (_compresses(u) or _mixes_bins(u))


def _exponent(u: UOp) -> float:
    return facts(u.src[1]).low if u.op is Op.POW else 1


def _is_length(u: UOp) -> bool:
    return getattr(u.arg, "kind", "") in ("L1", "L2")


def _compresses(u: UOp) -> bool:
    return u.op is Op.LOG or _exponent(u) < 0.5


def _mixes_bins(u: UOp) -> bool:
    """A mel filter does not: it has no negative weights, and adds up only a few neighbours."""
    weight = weight_of(u)
    return u.op in NORMS or not is_float(u) or bool(weight and is_layer(u) and facts(weight).low < 0)
