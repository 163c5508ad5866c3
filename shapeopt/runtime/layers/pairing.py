"""Line up the layers of two models, by the names that both have. Either may come from any tool."""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace

from onnx import NodeProto

from shapeopt.runtime.benchmark import LayerChange
from shapeopt.runtime.layers.booking import BookedKernel, Booking
from shapeopt.runtime.layers.tags import Tag, TaggedModel

Landmark = tuple[str, ...]  # a tensor by its name, or a node by its name and operator
Piece = tuple[list[BookedKernel], list[BookedKernel]]  # the kernels of each model that lead to one landmark

_LEAST_SHARE = 0.1  # of the costliest operator's time


def paired(first: Booking, second: Booking) -> list[Piece]:
    """Where the second model has a name of its own for a node, its kernel takes the first's name for the piece."""
    shared = _landmarks(first.tagged) & _landmarks(second.tagged)
    pieces: dict[Landmark, Piece] = defaultdict(lambda: ([], []))
    for side, booking in enumerate((first, second)):
        ends = _ends(booking.tagged, shared)
        for each in booking.kernels:
            pieces[ends[each.node.name]][side].append(each)
    known = {*first.tagged.names.values(), *first.tagged.flow.maker}
    for piece in pieces.values():
        piece[1][:] = [each if each.name in known else replace(each, name=_costliest(piece).name) for each in piece[1]]
    return list(pieces.values())


def layer_changes(pieces: Sequence[Piece]) -> list[LayerChange]:
    """The largest change first."""
    alike: dict[Hashable, list[Piece]] = defaultdict(list)
    for piece in pieces:
        alike[_costliest(piece).kind].append(piece)
    return sorted(map(_change, alike.values()), key=lambda c: -abs(c.milliseconds_after - c.milliseconds_before))


def _marks(node: NodeProto, tagged: TaggedModel) -> list[Landmark]:
    name = tagged.names[node.name]
    return [(output,) for output in node.output if output] + [(name, node.op_type)] * bool(name)


def _landmarks(tagged: TaggedModel) -> set[Landmark]:
    return {mark for node in tagged.flow.nodes for mark in _marks(node, tagged)}


def _ends(tagged: TaggedModel, shared: Container[Landmark]) -> dict[Tag, Landmark]:
    """For each node, the nearest landmark at it or downstream."""
    found: dict[Tag, tuple[int, Landmark]] = {}
    for node in reversed(tagged.flow.nodes):
        readers = (reader.name for name in node.output if name for reader, _ in tagged.flow.readers[name])
        distance, end = min((found[tag] for tag in readers if tag in found), default=(len(found), ()))
        own = next((mark for mark in _marks(node, tagged) if mark in shared), None)
        found[node.name] = (0, own) if own else (distance + 1, end)
    return {tag: end for tag, (_, end) in found.items()}


def _costliest(piece: Piece) -> BookedKernel:
    return max(piece[0] or piece[1], key=lambda each: each.seconds)


def _change(pieces: Sequence[Piece]) -> LayerChange:
    before, after = ([each for piece in pieces for each in piece[side]] for side in (0, 1))
    return LayerChange(
        [_costliest(piece).name for piece in pieces],
        list(map(str, _costliest(pieces[0]).shapes.inputs)),
        _operators(before),
        _operators(after),
        1000 * sum(each.seconds for each in before),
        1000 * sum(each.seconds for each in after),
    )


def _operators(kernels: Sequence[BookedKernel]) -> list[str]:
    """Those that count, the costliest first."""
    seconds: dict[str, float] = defaultdict(float)
    for each in kernels:
        seconds[each.kernel.operator] += each.seconds
    least = _LEAST_SHARE * max(seconds.values(), default=0)
    return sorted((name for name in seconds if seconds[name] >= least), key=seconds.__getitem__, reverse=True)
