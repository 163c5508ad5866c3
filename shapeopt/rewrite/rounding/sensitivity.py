"""What each value needs for the sake of the magnifiers that it leads to, and which rewrites would not keep that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import cached_property

from shapeopt.ir.args import Node, Reduce
from shapeopt.ir.graph import Graph, Users, bodies, toposort
from shapeopt.ir.operators import floats, is_float, op_type
from shapeopt.ir.ops import ELEMENTWISE, LEAVES, MOVES, PRODUCTS, Op
from shapeopt.ir.uop import UOp, memoized
from shapeopt.rewrite.facts import Exactness, local_facts
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.rounding.constants import is_spectrum, is_stencil, is_trained, peak, weight_of
from shapeopt.rewrite.rounding.magnifiers import MOST_GAIN, Need, factor_of, is_fused, need_at_step, need_of_operands
from shapeopt.rewrite.rounding.signs import may_change_signs, signed_values
from shapeopt.rewrite.rounding.spectra import is_filter_bank, magnifies_faint_bins
from shapeopt.rewrite.rounding.sums import reshapes_sum

MOST_GAIN_AFTER_CANCELLING = 2
GAIN_DEPTH = 8  # the operators after a value whose factors count towards its gain


class Sensitivity:
    """The needs of one graph's values. `outputs` is what the graph around it needs."""

    def __init__(self, graph: Graph, outputs: Callable[[], Need] = lambda: Need.NOTHING) -> None:
        self._graph, self._outputs = graph, outputs

    @cached_property
    def _users(self) -> Users:
        return Users(self._graph)

    @cached_property
    def _needs(self) -> dict[UOp, Need]:
        """From the outputs backwards: a value hands on its own need, and adds what its operator needs."""
        needs = dict.fromkeys(self._graph.outputs, self._outputs())
        for u in reversed(self._graph.order):
            if u.is_constant or u.op in LEAVES:
                continue
            if Need.NOTHING < (need := needs.get(u, Need.NOTHING)) < Need.BITS:
                need = needs[u] = Need(min(need, local_facts(u).exactness))
            passed = Need.EXACT if need is Need.ZEROS and _may_cancel_exactly(u) else need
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

        steps = (u for u in self._graph.order if not u.is_constant and need_at_step(u))
        before = toposort((x for u in steps for x in floats(u)), sources=operands)
        shifted: set[UOp] = set()
        for u in before:
            if any(x in shifted or (u.op in (Op.ADD, Op.SUB) and not _keeps_relative_error(u)) for x in operands(u)):
                shifted.add(u)
        return set(toposort(shifted, sources=operands))

    @cached_property
    def _signed(self) -> set[UOp]:
        """`--exact` keeps the zeros of the outputs too. Those of a body may reach a division if anything is needed."""
        is_exact = any(not u.arena.finite_inputs for u in self._graph.outputs[:1])
        return signed_values(self._graph, with_outputs=is_exact or bool(self._outputs()))

    def __getitem__(self, u: UOp) -> Need:
        return self._needs.get(u, Need.NOTHING)

    def of_bodies(self, u: UOp) -> Need:
        """What is needed of the outputs of the bodies of `u`, which a loop also feeds back to them."""
        return max(self[u], _need_inside(u) if u.arg_as(Node).op_type != "If" else Need.NOTHING)

    def objection(self, roots: Collection[UOp], trade: Trade, is_exact: bool) -> str | None:
        """Why `trade` may not replace `roots`, if it may not. `is_exact` says that its rule regroups nothing."""
        if may_change_signs(trade, is_exact) and not self._signed.isdisjoint(roots):
            return "it may change the sign of a zero, which a division or --exact would show"
        if is_exact:
            if reshapes_sum(trade) and any(self[root] is Need.BITS for root in roots):
                return "a kernel for another shape may round otherwise, and every bit of it counts"
            return None
        if not any(map(_rounds, (*trade.dead, *trade.born))):
            return None
        if _is_fusion(trade):
            roots = list(filter(_rounds, roots))  # the cache that it hands back is a copy
        need = max(self[root] for root in roots)
        if need is Need.BITS:
            return "a quantizer, a tree or a large phase after it would magnify one rounding"
        if _only_splits_sum(trade) or _makes_recurrent_layer(trade):
            return None
        if not self._shifted.isdisjoint(roots):
            return "a shift may cancel it, and the next operator would magnify what is left"
        return self._disturbs_exact_value(roots, trade, need)

    def _disturbs_exact_value(self, roots: Collection[UOp], trade: Trade, need: Need) -> str | None:
        """The objection that arises where the operands of the replaced work may be exact by construction."""
        dead = set(trade.dead)
        operands = [x for u in trade.dead for x in u.src if x not in dead and not x.is_constant]
        given = max((local_facts(x).exactness for x in operands), default=Exactness.NONE)
        if given is Exactness.NONE:
            return None
        if given is Exactness.ALL and any(
            is_stencil(u) and local_facts(u).exactness is Exactness.ALL for u in trade.dead
        ):
            return "its terms cancel exactly where its input is flat"
        loses_zeros = given is Exactness.ALL and self._loses_zeros(roots, trade)
        if need is Need.EXACT or (need is Need.ZEROS and loses_zeros):
            return "it may be exact, and an operator after it would magnify one rounding"
        most = MOST_GAIN_AFTER_CANCELLING if loses_zeros else MOST_GAIN
        if any(local_facts(root).exactness is Exactness.ALL and self._gain(root, GAIN_DEPTH) > most for root in roots):
            return "it may be exact, and a large factor after it would magnify one rounding"
        return None

    def _loses_zeros(self, roots: Collection[UOp], trade: Trade) -> bool:
        """Whether terms that cancel exactly on one side may not on the other."""

        def is_needed_elsewhere(u: UOp) -> bool:
            return bool((self._users.escapes(u) and self._outputs()) or _need_inside(u))

        cancels = not _is_fusion(trade) and any(
            _rounds(u) and _may_cancel_exactly(u) for u in (*trade.dead, *trade.born)
        )
        if all(is_spectrum(root) or (cancels and is_filter_bank(root)) for root in roots):
            return any(magnifies_faint_bins(root, self._users, is_needed_elsewhere) for root in roots)
        return cancels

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
    """The operands in which `u`, or one of its bodies, magnifies one rounding."""
    need = max(need_of_operands(u), _need_inside(u)) if bodies(u) else need_of_operands(u)
    return ((x, need) for x in (u.src if need else ()))


@memoized
def _need_inside(u: UOp) -> Need:
    """The most that the bodies of `u` need of what it hands them."""
    inside = ((Sensitivity(body), (*body.params, *body.captures)) for _, body, _ in bodies(u))
    return max((needs[x] for needs, given in inside for x in given), default=Need.NOTHING)


def _only_splits_sum(trade: Trade) -> bool:
    """Whether both sides add up terms and divide at most once, which has one answer for whole numbers."""
    sides = [[u for u in side if _rounds(u)] for side in (trade.dead, trade.born)]
    if any(u.op is Op.ADD and any(x.is_constant for x in u.src) for side in sides for u in side):
        return False
    names = [[u.arg.kind if isinstance(u.arg, Reduce) else u.op.value for u in side] for side in sides]
    is_plain = all([name for name in side if name not in ("Sum", "Add")] in ([], ["Mean"], ["Div"]) for side in names)
    return is_plain and sum(name != "Div" for name in names[0]) == 1


def _makes_recurrent_layer(trade: Trade) -> bool:
    """With trained weights its results are exact only where gates saturate or all is zero, and they stay so."""
    return any(op_type(u) in ("LSTM", "GRU", "RNN") and is_trained(u.src[1]) for u in trade.born)


def _is_fusion(trade: Trade) -> bool:
    return any(isinstance(u.arg, Node) and is_fused(u.arg) for u in trade.born)


def _may_cancel_exactly(u: UOp) -> bool:
    return local_facts(u).exactness is Exactness.ALL and not _keeps_relative_error(u)


def _keeps_relative_error(u: UOp) -> bool:
    """Whether an error in the last bits of the operands stays in the last bits of `u`: nothing cancels in it."""
    if u.op in (Op.ADD, Op.SUM, Op.POOL, Op.REDUCE):
        is_sum = getattr(u.arg, "kind", "Sum") not in ("Max", "Min", "Prod")
        return not is_sum or local_facts(u).low >= 0
    if u.op in PRODUCTS:
        return all(local_facts(x).low >= 0 for x in floats(u))
    return u.op in (
        *MOVES,
        *(Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.SQRT, Op.RECIPROCAL, Op.POW, Op.EXP, Op.RMS_NORM, Op.CAST, Op.PAD),
        *(Op.RELU, Op.LEAKY_RELU, Op.MAX, Op.MIN, Op.CLIP, Op.WHERE),
    )


def _rounds(u: UOp) -> bool:
    is_choice = u.op in (Op.MAX, Op.MIN) or getattr(u.arg, "kind", "") in ("Max", "Min")
    return is_float(u) and not (is_choice or u.op in MOVES or u.op in LEAVES)
