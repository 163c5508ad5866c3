"""Where the sign of a zero shows, and which rewrites may change it. `1 / -0` is -inf, and `1 / (-0 + 0)` is inf."""

from __future__ import annotations

import math
from collections.abc import Hashable

from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph, toposort
from shapeopt.ir.operators import floats, is_float, op_type
from shapeopt.ir.ops import LEAVES, MOVES, PRODUCTS, Op
from shapeopt.ir.uop import UOp, memoized
from shapeopt.rewrite.facts import Exactness, Facts, local_facts, operands, transfer
from shapeopt.rewrite.ledger import Trade

# Algebra that is right for other numbers is right for zeros with these. Any other operator settles a sign in a way of
# its own: a sum is -0 only if all its terms are, a Max may take either zero, and onnxruntime's Where loses some.
MULTIPLYING = {
    *(*LEAVES, *MOVES, Op.PICK, Op.PAD, Op.CAST, Op.MUL, Op.DIV, Op.NEG, Op.RECIPROCAL, Op.POW, Op.ABS),
    *("CastLike", "GatherND", "Optional", "OptionalGetElement", "Reshape", "Slice"),
}
KNOWN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")  # of whose operators only those named below show a sign


def signed_values(graph: Graph, *, with_outputs: bool) -> set[UOp]:
    """Those whose zeros can reach a division with their signs."""
    shown = [x for u in graph.order for x in _shown_by(u)] + list(graph.outputs if with_outputs else ())
    return set(toposort(filter(_may_be_zero, shown), sources=lambda u: filter(_may_be_zero, _passed_on_by(u))))


def may_change_signs(trade: Trade, is_exact: bool) -> bool:
    """An exact rule keeps them if the same operators settle them before and after. Regrouping those does not.

    Nor does any change to a Max or Min of many values: the order in which a kernel meets them picks the zero.
    """
    dead, born = ({_kind(u) for u in side if _settles_signs(u)} for side in (trade.dead, trade.born))
    chooses = any(getattr(u.arg, "kind", "") in ("Max", "Min") and _settles_signs(u) for u in trade.dead)
    if dead == born and (is_exact or not dead) and not chooses:
        return False
    computed = (u for pair in trade.proposal.items() if not pair[0].is_constant for u in pair)
    return any(local_facts(u).negative_zero and 0 not in (u.type.shape or ()) for u in computed)


@memoized
def _shown_by(u: UOp) -> tuple[UOp, ...]:
    """The operands of `u` for which 0 and -0 give different numbers."""
    if (name := op_type(u)) in ("Div", "Reciprocal"):
        return u.src[-1:]
    if name == "Pow":
        exponent = u.src[1].uniform
        is_pole = local_facts(u.src[1]).low < 0 if exponent is None else exponent < 0 and exponent % 2 == 1
        return u.src[:1] if is_pole else ()
    if not isinstance(node := u.arg, Node):
        return ()
    bodies = (body.graph for body in node.bodies)
    is_inside = any(signed_values(body, with_outputs=False) & {*body.params, *body.captures} for body in bodies)
    is_text = name in ("Cast", "CastLike") and u.type.dtype is not None and u.dtype.hasobject
    is_unknown = node.domain not in KNOWN_DOMAINS or node.op_type in ("BitCast", "Inverse")
    return u.src if is_inside or is_text or is_unknown else ()


def _passed_on_by(u: UOp) -> list[UOp]:
    """No operand's sign gets through a square, or past a shift."""
    anything = [local_facts(x) if x.is_constant else Facts() for x in operands(u)]
    return floats(u) if not anything or transfer(u, anything).negative_zero else []


def _may_be_zero(u: UOp) -> bool:
    """After a trained bias a zero is an accident of rounding, which only `--exact` keeps."""
    if not is_float(u) or not (known := local_facts(u)).zero:
        return False
    return known.exactness is not Exactness.NONE or not u.arena.finite_inputs


def _settles_signs(u: UOp) -> bool:
    if op_type(u) in ("Add", "Sub") and (shift := u.src[1].uniform) == 0:
        return is_float(u) and (math.copysign(1, shift) > 0) == (op_type(u) == "Add")  # x - 0 and x + -0 are x
    return not u.is_constant and (is_float(u) or u.op is Op.NOT) and op_type(u) not in MULTIPLYING


def _kind(u: UOp) -> Hashable:
    if u.op in PRODUCTS:
        return Op.MATMUL
    name = Op.ADD if u.op in (Op.SUB, Op.SUM) else getattr(u.arg, "kind", op_type(u))
    return name, *(x.uniform for x in floats(u) if x.uniform is not None)
