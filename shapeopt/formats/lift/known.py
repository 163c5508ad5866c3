"""Lift a standard node to operators that rules know."""

from __future__ import annotations

from collections.abc import Sequence

from shapeopt.formats.lift import compute, sequences  # noqa: F401 (compute registers its lifters)
from shapeopt.formats.lift.call import LIFTERS, Call, is_ordinary, known, require
from shapeopt.ir.dim import tangled_axes
from shapeopt.ir.ops import Op
from shapeopt.ir.rewrite import Rewriter
from shapeopt.ir.rules import Stage
from shapeopt.ir.uop import Declined, UOp

LIFT = Stage("lift")
READ_SIZES = LIFT.declare("read_sizes", "Shape and Size are the sizes that a tensor is known to have.")
UNPACK = LIFT.declare("unpack_sequence", "Reading a sequence whose elements are known needs no sequence.")

OLDEST_OPSET = 7


def lift_known(call: Call, rewriter: Rewriter, elements: sequences.Elements) -> Sequence[UOp]:
    """Its results, or none if it has to stay a NODE."""
    try:
        results = _results(call, rewriter, elements)
    except Declined:
        return ()
    for result in results:
        for u in (result, *result.src[:1]):
            if not u.origins and u.op not in (Op.PARAM, Op.CONST, Op.ABSENT) and u not in call.inputs:
                u.origins = (call.node.origin,)
    return results


def _results(call: Call, rewriter: Rewriter, elements: sequences.Elements) -> Sequence[UOp]:
    op_type = call.node.op_type
    require(call.opset >= OLDEST_OPSET)
    if op_type == "Identity":
        copy = call.arena.make(Op.IDENTITY, (call.x,), type=call.x.type)
        if call.x in elements:
            elements[copy] = elements[call.x]
        return [copy]
    if op_type in ("Shape", "Size"):
        rule, result = READ_SIZES, _sizes(call)
    elif op_type in sequences.READERS:
        rule, result = UNPACK, sequences.read(call, known(elements.get(call.x)))
    else:
        return _ordinary(call)
    require(rewriter.claim(rule, call.node.origin, result))
    return [result]


def _sizes(call: Call) -> UOp:
    shape = known(call.x.type.shape)
    if call.node.op_type == "Size":
        return call.arena.sizes([call.x.count], ())
    return call.arena.sizes(shape[call.attrs.get("start") : call.attrs.get("end")])


def _ordinary(call: Call) -> Sequence[UOp]:
    lifter = known(LIFTERS.get(call.node.op_type))
    for u in call.inputs:
        if not (is_ordinary(u) or u.op is Op.ABSENT):
            raise Declined
    lifted = lifter(call)
    results = [lifted] if isinstance(lifted, UOp) else lifted
    for u in results:
        if not is_ordinary(u) or tangled_axes(u.shape):
            raise Declined
    return results
