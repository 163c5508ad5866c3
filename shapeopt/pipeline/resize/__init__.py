"""Change or free a fixed height, width or length. Reshapes and Resizes follow it, and any other trace of it refuses.

The original runs only at the old size, so no feed can show that a constant is stale. All doubt is settled here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import repeat

from onnx import GraphProto

from shapeopt.emit.spell import spell
from shapeopt.errors import BadInput
from shapeopt.formats.edits import prepare
from shapeopt.formats.edits.changes import Change
from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.exporting.export import emit
from shapeopt.formats.exporting.names import Names
from shapeopt.formats.model import Model
from shapeopt.ir.dim import Shape
from shapeopt.ir.graph import Graph
from shapeopt.pipeline.configure import lift_to_edit
from shapeopt.pipeline.requested import with_sizes
from shapeopt.pipeline.resize.follower import Follower
from shapeopt.pipeline.resize.sizes import Baked, Misfit


class MadeForOldSize(BadInput):
    def __init__(self, change: Change, reason: str) -> None:
        super().__init__(f"--input-shape: {change}, and the model may be made for its old sizes: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Resized:
    model: Model  # with the sizes that were asked for
    at_old_size: Model  # the same nodes, with the original's inputs and outputs
    axes: list[str]  # the input axes that changed
    hints: list[str]


def resized(original: Model, changes: Sequence[Change], keep: Sequence[str]) -> Resized:
    """Raises MadeForOldSize, which names the node."""
    original = inline_functions(original)
    model = original.copy()
    names = _free(model.proto.graph, changes)
    fixed = {change: int(change.new) for change in changes if not change.frees}
    start = partial(Follower, model, names, cache(partial(_shapes, original)))
    try:
        graph = (follower := start()).graph(keep)
        _settle_splits(follower, start, keep)
        steps = _steps(follower, fixed)
    except Baked as error:
        raise MadeForOldSize(changes[0], str(error)) from None
    for value, u in zip(model.proto.graph.output, graph.outputs):
        if u.is_constant:
            raise MadeForOldSize(changes[0], f"the output {value.name!r} is a constant, as a detector's anchors are")

    freed = emit(spell(_with_free_outputs(graph), follower.rewriter.arena), model, keep)
    hints = [
        f"keep {names[each]} at {each.old} plus or minus a multiple of {step}: at other sizes the model may fail, "
        "or differ from a new export"
        for each, step in steps.items()
    ]
    if followed := ", ".join(f"{count:,} {op_type}" for op_type, count in Counter(follower.followed).items()):
        hints.append(f"the constant sizes of these nodes now follow the input: {followed}")
    axes = [f"{change.input}[{change.axis}]={fixed.get(change, name)}" for change, name in names.items()]
    result = with_sizes(freed, {names[change]: new for change, new in fixed.items()})
    return Resized(result, _with_interface(freed, original.proto.graph), axes, hints)


def _free(graph: GraphProto, changes: Sequence[Change]) -> dict[Change, str]:
    """Give each axis that changes a name: the user's, or a new one."""
    taken = prepare.input_size_names(graph) | {change.new for change in changes if isinstance(change.new, str)}
    new_names, inputs, names = Names(taken), {value.name: value for value in graph.input}, {}
    new_names.taken |= taken
    for change in changes:
        stem = f"{change.input}_{change.axis}"
        names[change] = change.new if isinstance(change.new, str) else new_names.claim(stem, stem)
        inputs[change.input].type.tensor_type.shape.dim[change.axis].dim_param = names[change]
    graph.ClearField("value_info")
    return names


def _shapes(model: Model) -> dict[str, Shape]:
    tensors = [name for node in model.proto.graph.node for name in node.output if name]
    results = lift_to_edit(model, tensors)[0].outputs[len(model.proto.graph.output) :]
    return {name: u.type.shape or () for name, u in zip(tensors, results)}


def _settle_splits(follower: Follower, start: Callable[..., Follower], keep: Sequence[str]) -> None:
    """Where a Reshape splits an axis, a layer's weights must show that the inner part is not the one that grows."""
    for split, doubt in follower.reshapes.guesses.items():
        try:
            start(flipped=split).graph(keep)
        except Baked as error:
            if isinstance(error, Misfit) and prepare.LAYERS.search(error.op_type):
                continue
        raise doubt


def _steps(follower: Follower, fixed: Mapping[Change, int]) -> dict[Change, int]:
    """Of the axes that become free but are not known to take every size. Raises Baked if the fixed ones do not suit."""
    sizes, serials = follower.sizes, follower.serials
    if fault := sizes.broken({serials[change]: new for change, new in fixed.items()}):
        for change, new in fixed.items():
            with suppress(Baked):
                if rest := (new - change.old) % (step := sizes.step(serials[change])):
                    near = " or ".join(str(size) for size in (new - rest, new - rest + step) if size > 0)
                    fault.args = (f"{fault}; try {near} for axis {change.axis}",)
        raise fault
    steps = {change: sizes.step(serial) for change, serial in serials.items() if change not in fixed}
    return {change: step for change, step in steps.items() if step > 1}


def _with_free_outputs(graph: Graph) -> Graph:
    interface = GraphProto.FromString(graph.interface)
    for value, u in zip(interface.output, graph.outputs):
        for declared, size in zip(value.type.tensor_type.shape.dim, u.type.shape or repeat(None)):
            if not isinstance(size, int) and declared.HasField("dim_value"):
                declared.ClearField("value")
    return replace(graph, interface=interface.SerializeToString())


def _with_interface(freed: Model, original: GraphProto) -> Model:
    model = freed.copy()
    graph = model.proto.graph
    for field in ("input", "output", "value_info"):
        graph.ClearField(field)
    graph.input.extend(original.input)
    graph.output.extend(original.output)
    return model
