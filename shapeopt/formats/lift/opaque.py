"""Lift any node to a NODE, which no rule looks into."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from shapeopt.formats.lift.call import Call
from shapeopt.formats.lift.guess import PartialType
from shapeopt.formats.lift.movement import fill_value, note_inferred_size
from shapeopt.formats.lift.scope import Scope
from shapeopt.ir.args import Attrs, Node
from shapeopt.ir.dim import Dim, tangled_axes
from shapeopt.ir.graph import Body
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import NO_ATTRS, UOp
from shapeopt.rewrite.size_readings import has_misinferred, note_misinferred

UNIQUE = re.compile("Random|Multinomial|Bernoulli|Dropout|[Qq]uantize|ZipMap")
CONTAINERS = re.compile("Sequence|Optional")
IDENTITY_TAKES_CONTAINERS = 16
# The attributes of others may be large.
READ_BY_RULES = {"ArgMax", "ArgMin", "DequantizeLinear", "QuantizeLinear", "Einsum", "Softmax", "Resize"}
READ_BY_RULES |= {"STFT", "DFT", "LRN", "ConvInteger", "Scan", "Split", "ConcatFromSequence", "TopK"}
READ_BY_RULES |= {"GatherElements", "GatherND", "ScatterElements", "ScatterND"}


def lift_opaque(
    call: Call,
    scope: Scope,
    fold: Callable[[UOp], UOp],
    guesses: Sequence[PartialType],
    bodies: Sequence[Body] = (),
    captured: Sequence[UOp] = (),
    *,
    may_merge: Callable[[UOp], bool],
    is_unique: bool = False,
) -> Sequence[UOp]:
    node, proto = call.node, call.node.proto
    twin = node.op_type, proto.domain, node.encoded, call.inputs, tuple(map(bool, node.output))
    if twin in scope.made and may_merge(scope.made[twin][0]):
        return scope.made[twin]
    guesses = list(map(_untangled, guesses))
    outputs = zip(node.output, itertools.chain(guesses, itertools.repeat(PartialType())))
    arg = Node(
        node.op_type,
        tuple(scope.type_of(name, guess, node.op_type) if name else None for name, guess in outputs),
        encoded=node.encoded,
        given=_given(call),
        domain=proto.domain,
        overload=proto.overload,
        bodies=tuple(bodies),
        identity=call.implied.now if is_unique or twin in scope.made or _is_unique(call) else 0,
    )
    sources = (*call.inputs, *captured)
    results = call.arena.node(arg, sources)
    whole = call.arena.make(Op.NODE, sources, arg)
    whole.origins = whole.origins or (node.origin,)
    if node.has_effects or node.is_dead:
        scope.effects.append(whole)
    results = list(map(fold, results))
    for result, guess in zip(results, guesses):
        scope.note(result, guess)
        if guess.is_misinferred or has_misinferred(call.arena, _sizes_in(sources)):
            new = (size for size in result.type.shape or () if not call.implied.known_before(size, call.implied.now))
            note_misinferred(call.arena, new)
    if node.op_type == "Reshape" and node.operator.is_standard:
        note_inferred_size(call, results[0])
    if not arg.identity:
        scope.made[twin] = results
    return results


def _sizes_in(values: Sequence[UOp]) -> Iterator[Dim]:
    """Those of their shapes, and those among their elements."""
    return (size for u in values for size in (*(u.type.shape or ()), *(u.dims or ())))


def _given(call: Call) -> Attrs:
    """The attributes that rules read."""
    if call.node.op_type == "ConstantOfShape" and call.node.operator.is_standard:
        return Attrs(is_zero=not fill_value(call).any())
    return call.attrs if call.node.op_type in READ_BY_RULES else NO_ATTRS


def _untangled(guess: PartialType) -> PartialType:
    """A size that is too long to follow is read from its tensor."""
    if guess.shape is None:
        return guess
    tangled = tangled_axes(tuple(size or 1 for size in guess.shape))
    return guess._replace(shape=tuple(None if axis in tangled else size for axis, size in enumerate(guess.shape)))


def _is_unique(call: Call) -> bool:
    """Whether the node is never merged or folded.

    Two outputs that are merged need an Identity, which takes no maps and, in old opsets, no containers at all.
    """
    node = call.node
    if node.bodies or not node.operator.schema or not call.opset or UNIQUE.search(node.op_type):
        return True
    return call.opset < IDENTITY_TAKES_CONTAINERS and bool(CONTAINERS.search(node.op_type))
