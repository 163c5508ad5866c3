"""Follow the elements of sequences, so that reading one needs no sequence."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from shapeopt.formats.lift.call import Call, is_ordinary, known, require
from shapeopt.formats.lift.guess import PartialType
from shapeopt.formats.lift.movement import chunks, joined, pieces, reshaped
from shapeopt.formats.lift.scope import Scope
from shapeopt.ir.loops import Loop
from shapeopt.ir.ops import Op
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


def read_slice(call: Call, scope: Scope, splits: Mapping[UOp, Call]) -> UOp:
    """A sequence of single slices, as `unbind` is exported, is read from the tensor itself, also in a body."""
    split = known(splits.get(_outermost(call.x, scope)))
    lengths, x = split.input(1), scope.lookup(split.node.input[0])
    require(is_ordinary(x) and _outermost(x, scope) is _outermost(split.x, scope))
    require(lengths is None or (lengths.rank == 0 and lengths.uniform == 1))
    axis = split.axis(0, x.rank)
    if call.node.op_type == "SequenceLength":
        return call.arena.sizes([x.shape[axis]], ())
    position = known(call.input(1))
    require(position.type.shape == ())
    # onnxruntime heeds `keepdims` beside a `split` of 1, as PyTorch's exporter expects.
    return x.gather(position.reshape((1,)) if split.attrs.get("keepdims", 1) else position, axis=axis)


def _outermost(u: UOp, scope: Scope) -> UOp:
    """The value that a capture stands for."""
    outer = next((value for value, param in scope.captures.items() if param is u), u)
    return _outermost(outer, scope.parent) if scope.parent else u


def collected_type(call: Call) -> list[PartialType]:
    """The result of a ConcatFromSequence of what a Loop collects, which fails unless the Loop takes a turn."""
    if call.node.op_type != "ConcatFromSequence" or not call.node.operator.is_standard:
        return []
    node, index = (call.x.src[0], call.x.arg_as(int)) if call.x.op is Op.PICK else (call.x, 0)
    loop = Loop.of(node)
    if not loop or index >= len(loop.carried) or not (element := loop.carried[index].collected) or not element.is_typed:
        return []
    sizes = [size if loop.is_outer(size) else None for size in element.shape]
    is_stacked, axis, count = call.attrs.get("new_axis", 0), call.attrs.get("axis", 0), loop.count
    if not -len(sizes) - is_stacked <= axis < len(sizes) + is_stacked:
        return []
    if is_stacked:
        sizes.insert(axis % (len(sizes) + 1), count)
    else:
        sizes[axis] = None if count is None or (length := sizes[axis]) is None else count * length
    if count is not None:
        call.implied.at_least(count, 1)
    return [PartialType(element.dtype, sizes)]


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
