"""The fixed sizes that `--input-shape` contradicts: those of the batch, and the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx import GraphProto, ValueInfoProto

from shapeopt.errors import BadInput
from shapeopt.formats.edits import batch_axes, prepare


class Change(NamedTuple):
    input: str
    axis: int
    old: int
    new: int | str  # a name or -1 frees it

    @property
    def frees(self) -> bool:
        return self.new == -1 or isinstance(self.new, str)

    def __str__(self) -> str:
        wish = "free" if self.frees else self.new
        return f"axis {self.axis} of {self.input!r} is {self.old}, not {wish}"


class Changes(NamedTuple):
    batch: list[Change]  # from one size to one other, and at most one for each input
    others: list[Change]


def changes(graph: GraphProto, shapes: Mapping[str, Sequence[int | str]]) -> Changes:
    """For a graph that `fix_shapes` has seen. A -1 leaves the batch as it is, and also a size of 1."""
    inputs = list(prepare.shaped_inputs(graph, shapes))
    batch_first = {value.name for value, _ in inputs if _starts_with_batch(graph, value)}
    found = [
        Change(value.name, axis, declared.dim_value, size)
        for value, sizes in inputs
        for axis, (declared, size) in enumerate(zip(value.type.tensor_type.shape.dim, sizes))
        if prepare.is_fixed(declared) and size != declared.dim_value
        if size != -1 or (declared.dim_value > 1 and (axis or value.name not in batch_first))
    ]
    first = next((each for each in found if each.axis == 0 and each.input in batch_first), None)
    alike = [each for each in found if first and (each.old, each.new) == (first.old, first.new)]
    batch = list({each.input: each for each in reversed(alike)}.values())[::-1]
    if len(batch) < len(found) and any(change.axis > 1 for change in batch):  # it is the height of a 2-D mask
        batch = []
    for change in found:
        if not (change.old and change.new):
            raise BadInput(f"--input-shape: {change}, and no fixed size can change from or to 0")
        if change.old == 1 and change not in batch:
            raise BadInput(f"--input-shape: {change}, and a size of 1 does not show what depends on it")
    return Changes(batch, [change for change in found if change not in batch])


def _starts_with_batch(graph: GraphProto, value: ValueInfoProto) -> bool:
    """A lone vector of several elements is taken for a signal."""
    shapes = [each.type.tensor_type.shape.dim for each in prepare.fed(graph)]
    is_signal = all(len(shape) < 2 for shape in shapes) and any(n.dim_value > 1 for shape in shapes for n in shape)
    return not (is_signal or batch_axes.has_time_first(graph, value))
