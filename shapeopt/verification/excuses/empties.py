"""The ways in which a model may treat empty tensors otherwise than its original."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

from onnx import NodeProto, helper

from shapeopt.formats.edits.opsets import opset_of
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds import repair
from shapeopt.runtime.inputs import Shape
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Refused, Values
from shapeopt.verification.comparing.compare import is_empty
from shapeopt.verification.excuses.reference import Reference

_WINDOWS = {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "MaxPool"}


def may_refuse(reference: Reference, candidate: Runnable, index: int) -> bool:
    """Is the feed at `index` one that `candidate` need not take?"""
    if not _is_empty_feed(reference, index):
        return False
    if _has_new_empty_window(reference, candidate, feed := reference.feeds[index]):
        return True
    (result,) = candidate.run(reference.home, reference.settings, [feed]).results  # optimizations rename nodes
    return isinstance(result, Refused) and (
        _lacks_allowzero(reference, candidate, result) or _is_of_a_nested_window(result, candidate.flow)
    )


def unwritten(reference: Reference, index: int) -> set[str]:
    """The labels at which the original returns memory that it never wrote, if the feed at `index` is empty."""
    if not _is_empty_feed(reference, index):
        return set()
    feeds = [reference.feeds[0], reference.feeds[index]]  # the first leaves values in that memory
    _, again = reference.runnable.run(reference.home, reference.settings, feeds).results
    if isinstance(again, Refused):
        return set()
    parts = reference.parts.within(reference.at_home(index))
    return {part.label for part in parts if reference.difference(index, part, again, reference.home).fault}


def has_empty(values: Values) -> bool:
    return any(map(is_empty, values.values()))


def _is_empty_feed(reference: Reference, index: int) -> bool:
    return has_empty(reference.feeds[index]) or has_empty(reference.at_home(index))


def _lacks_allowzero(reference: Reference, candidate: Runnable, refusal: Refused) -> bool:
    """An opset before 14 cannot say what the original's Reshapes say of empty tensors."""
    reshapes = (node for node in reference.runnable.flow.nodes if node.op_type == "Reshape")
    is_needed = any(each.i for node in reshapes for each in node.attribute)
    return is_needed and opset_of(candidate.model.proto) < 14 and "Reshape node" in str(refusal)


def _has_new_empty_window(reference: Reference, candidate: Runnable, feed: Values) -> bool:
    """A pool or a convolution of an image without pixels, where none of the original's gets that shape."""
    original = reference.runnable
    old = cache(lambda: _empty_operands(reference, original, feed, len(_windows(original.flow))) or set())

    @cache
    def is_among_first(count: int) -> bool | None:
        found = _empty_operands(reference, candidate, feed, count)
        return None if found is None else bool(found and found - old())

    # What follows such a window may not run. So find the first window that is either out of reach or given one.
    counts = range(1, len(_windows(candidate.flow)) + 1)
    first = bisect_left(counts, True, key=lambda count: is_among_first(count) is not False)
    return first < len(counts) and bool(is_among_first(counts[first]))


def _windows(flow: Dataflow) -> list[NodeProto]:
    return [node for node in flow.graph.node if node.op_type in _WINDOWS]


def _empty_operands(
    reference: Reference, runnable: Runnable, feed: Values, count: int
) -> set[tuple[str, Shape]] | None:
    """Those of the first `count` windows, with the operator, from a run of only what leads to them. None if refused."""
    if not (windows := {f"{node.output[0]}#operand": node for node in _windows(runnable.flow)[:count]}):
        return set()
    needed = set(runnable.flow.ancestors(node.input[0] for node in windows.values()))
    nodes = [node for node in runnable.flow.graph.node if needed.intersection(node.output)]
    nodes += (helper.make_node("Shape", node.input[:1], [name]) for name, node in windows.items())
    part = replace(runnable.copy(), watched={})
    graph = part.model.proto.graph
    del graph.node[:], graph.output[:]
    graph.node.extend(nodes)
    (shapes,) = part.watching({name: name for name in windows}).run(reference.home, reference.settings, [feed]).results
    if isinstance(shapes, Refused):
        return None
    return {(n.op_type, tuple(shapes[name])) for name, n in windows.items() if 0 in shapes[name][1:]}


def _is_of_a_nested_window(refusal: Refused, flow: Dataflow) -> bool:
    """The operands in a body cannot be watched, but onnxruntime names the node that fails."""
    failing = flow.nodes[index] if (index := repair.progress(refusal, flow)) >= 0 else None
    return failing is not None and failing.op_type in _WINDOWS and failing not in _windows(flow)
