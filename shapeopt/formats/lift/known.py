"""Lift a standard node to operators that rules know."""

from __future__ import annotations

from collections.abc import Sequence

from shapeopt.formats.lift import compute, sequences  # noqa: F401 (compute registers its lifters)
from shapeopt.formats.lift.as_read import as_read, main_part
from shapeopt.formats.lift.call import LIFTERS, Call, is_ordinary, known, require
from shapeopt.ir.args import Node
from shapeopt.ir.dim import tangled_axes
from shapeopt.ir.graph import toposort
from shapeopt.ir.operators import written_operators
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite import stages
from shapeopt.rewrite.driver import Rewriter

READ_SIZES = stages.lift.declare("read_sizes", "Shape and Size are the sizes that a tensor is known to have.")
UNPACK = stages.lift.declare("unpack_sequence", "Reading a sequence whose elements are known needs no sequence.")
PLAIN_OPERATOR = stages.lift.declare(
    "use_plain_operator",
    "A CastLike is a Cast, a Sum of two is an Add, and a Reshape to computed sizes may be a Squeeze or a Flatten.",
)
MERGE_DUPLICATES = stages.lift.declare("merge_duplicates", "Nodes that do the same to the same values are one node.")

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
        adds = []
    elif op_type in sequences.READERS:
        rule, result = UNPACK, sequences.read(call, known(elements.get(call.x)))
        adds = [name for u in toposort([result], _given(call, elements)) for name in written_operators(u)]
    else:
        return _ordinary(call)
    require(rewriter.claim(rule, (call.node.origin,), result, adds))
    return [result]


def _given(call: Call, elements: sequences.Elements) -> set[UOp]:
    """What is there without the sequence that `call` reads."""
    is_cut = isinstance(call.x.arg, Node) and call.x.arg.op_type == "SplitToSequence"
    return set(call.x.src if is_cut else elements[call.x])


def adopt(call: Call, results: Sequence[UOp], rewriter: Rewriter, seen: set[UOp]) -> bool:
    """Whether `results` may stand for the node. They do if they are written as it was, or a rule allows the change.

    `seen` has what the graph's earlier nodes were lifted to.
    """
    node, parts = call.node, [main_part(call, result) for result in results]
    if node.op_type in ("Shape", "Size", *sequences.READERS):
        return True  # their rules have been claimed
    if not seen.isdisjoint(parts) and not rewriter.claim(MERGE_DUPLICATES, (node.origin,), results[0], is_twin=True):
        return False
    read, first = as_read(call, results), parts[0]
    is_other = first.op is Op.NODE or (node.op_type, first.op) in (("Sum", Op.ADD), ("CastLike", Op.CAST))
    if (is_other or read.operands is None) and (plain := written_operators(first)) != [node.op_type]:
        if not rewriter.claim(PLAIN_OPERATOR, (node.origin,), first, plain):
            return False
    else:
        for part in parts:
            part.as_read = part.as_read or read
    seen.update(parts)
    return True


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
