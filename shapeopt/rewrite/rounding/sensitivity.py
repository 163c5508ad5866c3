"""Which values lead to an operator that magnifies one rounding: a Log, a Floor, a difference, a quantizer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator
from enum import IntEnum
from functools import cached_property

from shapeopt.ir.args import Node, Reduce
from shapeopt.ir.graph import Graph, Users, toposort
from shapeopt.ir.ops import COMPARISONS, ELEMENTWISE, LEAVES, ROUNDINGS, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.rounding.constants import is_stencil, is_trained, peak, weight_of
from shapeopt.rewrite.rounding.exactness import (
    MOVES,
    NORMS,
    Exactness,
    exactness,
    floats,
    is_float,
    is_spectrum,
    keeps_relative_error,
)
from shapeopt.rewrite.rounding.sums import reshapes_sum

MOST_CANCELLED = 8  # a term may be this many times as large as the values that it is added to
MOST_GAIN = 64
MOST_GAIN_AFTER_CANCELLING = 2
FURTHEST = 8

PERIODIC = ("Sin", "Cos", "Tan")
STEEP = (*ROUNDINGS, "Acos", "Acosh", "Asin", "Atanh", "Shrink", "ThresholdedRelu")
# These have a threshold every few bits, so that some element of any value lies at one.
QUANTIZING = re.compile("^(Dynamic)?Quantize|^TreeEnsemble")
# Opaque operators that decide or divide by floats, beside those whose results are no floats.
DECIDING = re.compile("Hardmax|OneHot|Unique|GridSample|Range|Normaliz|Binarizer|Scaler|Imputer|Cast|Det|Log|Mod|Pow")


class Need(IntEnum):
    """What a rewrite must keep of a value. Up to EXACT, it counts only as far as the value's Exactness."""

    NOTHING = 0
    ZEROS = 1  # and values near zero: only its last bits may change
    EXACT = 2  # each element that is exact by construction
    BITS = 3  # all of it, and so all that it is computed from


# Contrib operators that take the steps of the standard ones that they stand for, and what they need of their inputs.
FUSED = {
    **dict.fromkeys(
        ("Attention", "MultiHeadAttention", "RotaryEmbedding", "BiasGelu", "FastGelu", "Gelu"), Need.NOTHING
    ),
    "SkipSimplifiedLayerNormalization": Need.ZEROS,
    **dict.fromkeys(("SkipLayerNormalization", "EmbedLayerNormalization"), Need.EXACT),
}


class Sensitivity:
    """The needs of one graph's values. `outputs` is what the graph around it needs."""

    def __init__(self, graph: Graph, outputs: Callable[[], Need] = lambda: Need.NOTHING) -> None:
        self._graph, self._outputs = graph, outputs

    @cached_property
    def _users(self) -> Users:
        return Users(self._graph)

    @cached_property
    def _needs(self) -> dict[UOp, Need]:
        needs = dict.fromkeys(self._graph.outputs, self._outputs())
        for u in reversed(self._graph.order):
            if u.is_constant or u.op in LEAVES:
                continue
            if Need.NOTHING < (need := needs.get(u, Need.NOTHING)) < Need.BITS:
                need = needs[u] = Need(min(need, exactness(u)))
            passed = Need.EXACT if need is Need.ZEROS and exactness(u) is Exactness.ALL and _cancels(u) else need
            for x, wanted in (*((x, passed) for x in u.src if passed), *magnified(u)):
                if is_float(x):
                    needs[x] = max(needs.get(x, wanted), wanted)
        return needs

    @cached_property
    def _shifted(self) -> set[UOp]:
        """The chains of scales and shifts that end in a step or a pole. A shift there may cancel a layer's bias."""

        def operands(u: UOp) -> list[UOp]:
            varying = [x for x in floats(u) if not x.is_constant]
            is_affine = u.op in (*MOVES, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.RELU) and len(varying) == 1
            return varying if is_affine or ((weight := weight_of(u)) and not is_trained(weight)) else []

        steps = (u for u in self._graph.order if not u.is_constant and _need_at_step(u))
        before = toposort((x for u in steps for x in floats(u)), sources=operands)
        shifted: set[UOp] = set()
        for u in before:
            if any(x in shifted or (u.op in (Op.ADD, Op.SUB) and _cancels(u)) for x in operands(u)):
                shifted.add(u)
        return set(toposort(shifted, sources=operands))

    def __getitem__(self, u: UOp) -> Need:
        return self._needs.get(u, Need.NOTHING)

    def of_bodies(self, u: UOp) -> Need:
        """What is needed of the outputs of the bodies of `u`, which a loop also feeds back to them."""
        return max(self[u], _need_inside(u) if u.arg_as(Node).op_type != "If" else Need.NOTHING)

    def objection(self, roots: Collection[UOp], trade: Trade, is_exact: bool) -> str | None:
        """Why `roots` may not be computed by other arithmetic, if they may not."""
        if is_exact:
            is_chaotic = reshapes_sum(trade) and any(self[root] is Need.BITS for root in roots)
            return "a kernel for another shape may round otherwise, and every bit of it counts" if is_chaotic else None
        changed = [u for u in (*trade.dead, *trade.born) if _rounds(u)]
        if not changed:
            return None
        if is_fusion := any(isinstance(u.arg, Node) and _is_fused(u.arg) for u in trade.born):
            roots = list(filter(_rounds, roots))  # the cache that it hands back is a copy
        need = max(self[root] for root in roots)
        if need is Need.BITS:
            return "a quantizer, a tree or a large phase after it would magnify one rounding"
        if not self._shifted.isdisjoint(roots) and not _only_splits_sum(trade):
            return "a shift may cancel it, and the next operator would magnify what is left"
        dead = set(trade.dead)
        operands = [x for u in trade.dead for x in u.src if x not in dead and not x.is_constant]
        given = max(map(exactness, operands), default=Exactness.NONE)
        if given is Exactness.NONE or _only_splits_sum(trade):
            return None
        if given is Exactness.ALL and any(is_stencil(u) and exactness(u) is Exactness.ALL for u in trade.dead):
            return "its terms cancel exactly where its input is flat"
        loses_zeros = given is Exactness.ALL and any(_cancels(u) and exactness(u) is Exactness.ALL for u in changed)
        loses_zeros = loses_zeros and not all(map(is_spectrum, roots))  # only silence gives zeros in every kernel
        loses_zeros = loses_zeros and not is_fusion
        if need is Need.EXACT or (need is Need.ZEROS and loses_zeros):
            return "it may be exact, and an operator after it would magnify one rounding"
        most = MOST_GAIN_AFTER_CANCELLING if loses_zeros else MOST_GAIN
        if any(exactness(root) is Exactness.ALL and self._gain(root, FURTHEST) > most for root in roots):
            return "it may be exact, and a large factor after it would magnify one rounding"
        return None

    def _gain(self, u: UOp, depth: int) -> float:
        """The largest factor by which the constants after `u` multiply an error in it."""
        gains = [1.0]
        for user in self._users[u] if depth else ():
            if weight := weight_of(user):
                gains.append(peak(weight) * (1 if is_trained(weight) else self._gain(user, depth - 1)))
            elif user.op in ELEMENTWISE or user.op in (*MOVES, Op.REDUCE, Op.POOL, Op.PAD, Op.BATCH_NORM):
                gains.append(factor_of(user) * self._gain(user, depth - 1))
        return max(gains)


def magnified(u: UOp) -> Iterator[tuple[UOp, Need]]:
    """The operands in which `u` itself magnifies one rounding."""
    if isinstance(u.arg, Node):
        need = max(_need_of_opaque(u.arg), _need_inside(u))
    elif _op_type(u) in PERIODIC or u.op is Op.MOD:
        need = Need.BITS if _is_large_phase(u.src[0]) else Need.EXACT
    elif _is_difference(u) or getattr(u.arg, "kind", "") == "LogSum":
        need = Need.EXACT
    else:
        need = Need.ZEROS if u.op is Op.RMS_NORM else _need_at_step(u)
    return ((x, need) for x in (u.src if need else ()))


def _need_at_step(u: UOp) -> Need:
    """For an elementwise function that jumps, or whose slope has no bound."""
    if u.op in COMPARISONS or (u.op is Op.CAST and not is_float(u)) or (u.op is Op.MAP and _op_type(u) in STEEP):
        return Need.EXACT
    is_root = u.op is Op.POW and u.src[1].uniform not in range(1, 9)
    is_quotient = u.op is Op.DIV and not u.src[1].is_constant
    return Need.ZEROS if is_root or is_quotient or u.op in (Op.LOG, Op.SQRT, Op.RECIPROCAL) else Need.NOTHING


def _op_type(u: UOp) -> str:
    return u.arg.op_type if isinstance(u.arg, Node) else u.attrs["op_type"] if u.op is Op.MAP else ""


def _is_fused(node: Node) -> bool:
    return node.domain == "com.microsoft" and node.op_type in FUSED


def _need_of_opaque(node: Node) -> Need:
    if _is_fused(node):
        return FUSED[node.op_type]
    if QUANTIZING.search(node.op_type):
        return Need.BITS
    if node.op_type in ("Shape", "Size") or node.bodies:
        return Need.NOTHING
    is_discrete = any(type and type.dtype is not None and type.dtype.kind not in "fV" for type in node.outputs)
    return Need.EXACT if is_discrete or node.domain or DECIDING.search(node.op_type) else Need.NOTHING


def _need_inside(u: UOp) -> Need:
    """The most that the bodies of `u` need of what it hands them."""
    bodies = (body.graph for body in u.arg_as(Node).bodies)
    return max((_need_of_parameters(graph, u) for graph in bodies), default=Need.NOTHING)


def _need_of_parameters(body: Graph, owner: UOp) -> Need:
    if (key := ("need", body)) not in owner.arena.memo:
        needs = Sensitivity(body)
        owner.arena.memo[key] = max((needs[x] for x in (*body.params, *body.captures)), default=Need.NOTHING)
    return Need(owner.arena.memo[key])


def _is_difference(u: UOp) -> bool:
    """Whether `u` is there to take off most of its operand."""
    if u.op in (Op.ADD, Op.SUB):
        shifts = [x for x in u.src if x.is_constant]
        return any(x.op is Op.CONST and is_float(x) and peak(x) > MOST_CANCELLED for x in shifts) or (
            u.op is Op.SUB and not shifts
        )
    return u.op in (Op.LAYER_NORM, Op.INSTANCE_NORM) or is_stencil(u)


def _is_large_phase(phase: UOp) -> bool:
    """Whether it is a running sum or a large multiple. Otherwise its rounding is that of any activation."""

    def operands(u: UOp) -> list[UOp]:
        is_reduced = u.op is Op.MOD or _op_type(u) in PERIODIC
        return [] if is_reduced or u.op in NORMS or weight_of(u) else floats(u)

    factors: dict[UOp, float] = {}
    for u in toposort([phase], sources=operands):
        own = math.inf if _op_type(u) == "CumSum" else factor_of(u)
        if weight := weight_of(u):  # the first layer after an input may get times or coordinates of any size
            is_first = all(exactness(x) is Exactness.ALL for x in u.src[:2] if x is not weight)
            own = math.inf if is_first else peak(weight)
        factors[u] = own * max((factors[x] for x in operands(u) if not x.is_constant), default=1)
    return factors[phase] > MOST_GAIN


def factor_of(u: UOp) -> float:
    """The largest constant that `u` multiplies by."""
    if u.op is Op.BATCH_NORM and all(x.op is Op.CONST for x in u.src[1:]):
        return peak(u.src[1]) / max(math.sqrt(max(u.src[4].values.min(initial=1), 0) + u.attrs["epsilon"]), 1e-30)
    if u.op is Op.DIV and u.src[1].op is Op.CONST and is_float(u):
        return 1 / max(float(abs(u.src[1].values).min(initial=math.inf)), 1e-30)
    factors = (peak(x) for x in floats(u) if x.op is Op.CONST) if u.op is Op.MUL else ()
    return next(iter(factors), 1.0)


def _only_splits_sum(trade: Trade) -> bool:
    """Whether both sides add up terms and divide at most once, which has one answer for whole numbers."""
    sides = [[u for u in side if _rounds(u)] for side in (trade.dead, trade.born)]
    if any(u.op is Op.ADD and any(x.is_constant for x in u.src) for side in sides for u in side):
        return False
    names = [[u.arg.kind if isinstance(u.arg, Reduce) else u.op.value for u in side] for side in sides]
    is_plain = all([name for name in side if name not in ("Sum", "Add")] in ([], ["Mean"], ["Div"]) for side in names)
    return is_plain and sum(name != "Div" for name in names[0]) == 1


def _cancels(u: UOp) -> bool:
    return not keeps_relative_error(u)


def _rounds(u: UOp) -> bool:
    is_choice = u.op in (Op.MAX, Op.MIN) or getattr(u.arg, "kind", "") in ("Max", "Min")
    return is_float(u) and not (is_choice or u.op in MOVES or u.op in LEAVES)
