"""Can a candidate be called as the original is?"""

from collections.abc import Sequence

from onnx import ModelProto

from shapeopt.runtime.inputs import inputs_of


def interface_change(original: ModelProto, candidate: ModelProto) -> str:
    """The first change of a name, an order or a type, or "". Sizes are checked by running."""
    inputs = inputs_of(original), inputs_of(candidate)
    outputs = original.graph.output, candidate.graph.output
    if change := _renaming("input", *([spec.name for spec in side] for side in inputs)):
        return change
    if change := _renaming("output", *([value.name for value in side] for side in outputs)):
        return change
    for old, new in zip(*inputs):
        if (old.dtype, old.container) != (new.dtype, new.container):
            return f"input '{old.name}' is {new}, not {old}"
        if old.has_default and not new.has_default:
            return f"input '{old.name}' has lost its default"
    for before, after in zip(*outputs):
        if len({before.type.tensor_type.elem_type, after.type.tensor_type.elem_type} - {0}) > 1:
            return f"output '{before.name}' has another type"
    return ""


def _renaming(side: str, old: Sequence[str], new: Sequence[str]) -> str:
    if gone := set(old) - set(new):
        return f"{side} '{min(gone)}' is gone"
    if added := set(new) - set(old):
        return f"{side} '{min(added)}' is new"
    return "" if old == new else f"the {side}s are in another order"
