"""The ways in which a model may treat empty tensors otherwise than its original."""

from bisect import bisect_left
from collections.abc import Iterable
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
from shapeopt.verification.comparing.probes import descendants
from shapeopt.verification.excuses.reference import Reference

_WINDOWS = {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "MaxPool"}


def may_refuse(reference: Reference, candidate: Runnable, index: int) -> bool:
    """Is the feed at `index` one that `candidate` need not take?"""
    if not _is_empty_feed(reference, index):
        return False
    feed = reference.feeds[index]
    if _new_empty_windows(reference, candidate, feed):
        return True
    (result,) = candidate.run(reference.home, reference.settings, [feed]).results  # optimizations rename nodes
    return isinstance(result, Refused) and (
        _lacks_allowzero(reference, candidate, result) or _is_of_a_nested_window(result, candidate.flow)
    )


def unbinding(reference: Reference, candidate: Runnable, index: int) -> set[str]:
    """The labels of the results that `candidate` need not repeat on the feed at `index`."""
    if not _is_empty_feed(reference, index):
        return set()
    windows = _new_empty_windows(reference, candidate, reference.feeds[index])
    return _unwritten(reference, index) | _labels_after(candidate, windows)


def has_empty(values: Values) -> bool:
    return any(map(is_empty, values.values()))


def _is_empty_feed(reference: Reference, index: int) -> bool:
    return has_empty(reference.feeds[index]) or has_empty(reference.at_home(index))


def _labels_after(runnable: Runnable, names: Iterable[str]) -> set[str]:
    reached = descendants(runnable.flow, names)
    return {label for label, name in runnable.watched.items() if name in reached}


def _lacks_allowzero(reference: Reference, candidate: Runnable, refusal: Refused) -> bool:
    """An opset before 14 cannot say what the original's Reshapes say of empty tensors."""
    reshapes = (node for node in reference.runnable.flow.nodes if node.op_type == "Reshape")
    is_needed = any(each.i for node in reshapes for each in node.attribute)
    return is_needed and opset_of(candidate.model.proto) < 14 and "Reshape node" in str(refusal)


def _new_empty_windows(reference: Reference, candidate: Runnable, feed: Values) -> list[str]:
    """Their results. A window's spatial sizes are at least 1; it is new if none of the original's gets that shape."""
    original = reference.runnable
    old = cache(lambda: _empty_operands(reference, original, feed, len(_windows(original.flow))) or {})

    @cache
    def new(count: int) -> list[str] | None:
        found = _empty_operands(reference, candidate, feed, count)
        return None if found is None else [name for name, use in found.items() if use not in old().values()]

    if not (counts := range(1, len(_windows(candidate.flow)) + 1)):
        return []
    if (found := new(counts[-1])) is not None:
        return found
    # What follows such a window may not run. So find the first window that is either out of reach or given one.
    return new(counts[bisect_left(counts, True, key=lambda count: new(count) != [])]) or []


def _windows(flow: Dataflow) -> list[NodeProto]:
    return [node for node in flow.graph.node if node.op_type in _WINDOWS]


def _empty_operands(
    reference: Reference, runnable: Runnable, feed: Values, count: int
) -> dict[str, tuple[str, Shape]] | None:
    """Those of the first `count` windows, by result, from a run of only what leads to them. None if it is refused."""
    if not (windows := {f"{node.output[0]}#operand": node for node in _windows(runnable.flow)[:count]}):
        return {}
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
    return {n.output[0]: (n.op_type, tuple(shapes[name])) for name, n in windows.items() if 0 in shapes[name][1:]}


def _is_of_a_nested_window(refusal: Refused, flow: Dataflow) -> bool:
    """The operands in a body cannot be watched, but onnxruntime names the node that fails."""
    failing = flow.nodes[index] if (index := repair.progress(refusal, flow)) >= 0 else None
    return failing is not None and failing.op_type in _WINDOWS and failing not in _windows(flow)


def _unwritten(reference: Reference, index: int) -> set[str]:
    """The labels at which the original returns memory that it never wrote. Another feed runs first, to leave some."""
    feeds = [reference.feeds[0], reference.feeds[index]]
    _, again = reference.runnable.run(reference.home, reference.settings, feeds).results
    if isinstance(again, Refused):
        return set()
    parts = reference.parts.within(reference.at_home(index))
    return {part.label for part in parts if reference.difference(index, part, again, reference.home).fault}
