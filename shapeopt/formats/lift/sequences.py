"""Follow the elements of sequences whose length is known, so that reading one needs no sequence."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from shapeopt.formats.lift.call import Call, is_ordinary, known, require
from shapeopt.formats.lift.movement import chunks, joined, pieces, reshaped
from shapeopt.ir.uop import Declined, UOp

Elements = dict[UOp, list[UOp]]
MAKERS = ("SequenceEmpty", "SequenceConstruct", "SplitToSequence", "SequenceInsert", "SequenceErase")
READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
LONGEST = 1024


def follow(call: Call, results: Sequence[UOp], elements: Elements) -> None:
    """Record the elements of the sequence that a node makes, if they are known."""
    if call.node.op_type in MAKERS and call.node.operator.is_standard:
        with contextlib.suppress(Declined):
            elements[results[0]] = _elements_made(call, elements.get(call.inputs[0]) if call.inputs else None)


def _elements_made(call: Call, given: list[UOp] | None) -> list[UOp]:
    """The elements of a maker's result. `given` are those of its first input."""
    match call.node.op_type:
        case "SplitToSequence":
            return _split(call)
        case "SequenceInsert":
            elements = known(given)
            require(len(elements) < LONGEST)
            position = _position(call, 2, len(elements), len(elements))
            return [*elements[:position], call.inputs[1], *elements[position:]]
        case "SequenceErase":
            elements = known(given)
            position = _position(call, 1, len(elements), len(elements) - 1)
            return elements[:position] + elements[position + 1 :]
    return list(call.inputs)


def read(call: Call, elements: list[UOp]) -> UOp:
    if call.node.op_type == "SequenceLength":
        return call.arena.sizes([len(elements)], ())
    if call.node.op_type == "SequenceAt":
        return elements[_position(call, 1, len(elements), len(elements) - 1)]
    require(elements and all(map(is_ordinary, elements)))
    stacked = call.attrs.get("new_axis", 0)
    axis = call.axis(rank=elements[0].rank + stacked)
    if stacked:
        elements = [reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in elements]
    return joined(call, tuple(elements), axis)


def _position(call: Call, index: int, length: int, last: int) -> int:
    position = (call.ints(index) or (last,))[0]
    position += length if position < 0 else 0
    require(0 <= position <= last)
    return position


def _split(call: Call) -> list[UOp]:
    require(is_ordinary(call.x))
    x, axis, split = call.x, call.axis(0), call.input(1)
    lengths = (1,) if split is None else known(call.ints(1))
    if split is None or split.rank == 0:
        require(isinstance(size := x.shape[axis], int) and size <= LONGEST * lengths[0])
        lengths = chunks(size, lengths[0])
    parts = pieces(x, axis, lengths)
    if call.attrs.get("keepdims", 1):
        return parts
    require(split is None)  # runtimes disagree on whether `keepdims` counts beside a `split`
    return [reshaped(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
