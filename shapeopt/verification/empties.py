"""The ways in which a model may treat empty tensors otherwise than its original."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

import numpy as np
from onnx import NodeProto, helper

from shapeopt.formats.opsets import opset_of
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds import repair
from shapeopt.runtime.inputs import Shape
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Refused, Values
from shapeopt.verification.reference import Reference

_WINDOWS = {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "MaxPool"}


def exempt(reference: Reference, candidate: Runnable, index: int) -> bool:
    """Is the feed at `index` one that `candidate` need not agree on?"""
    outputs = reference.results(reference.home)[index]
    if isinstance(outputs, Refused) or not (has_empty(reference.feeds[index]) or has_empty(outputs)):
        return False
    feed = reference.feeds[index]
    return (
        _fails_without_allowzero(reference, candidate, feed)
        or _reaches_a_new_window(reference, candidate, feed)
        or _is_unsound(reference, index)
    )


def has_empty(values: Values) -> bool:
    return any(isinstance(value, np.ndarray) and not value.size for value in values.values())


def _fails_without_allowzero(reference: Reference, candidate: Runnable, feed: Values) -> bool:
    """An opset before 14 cannot say what the original's Reshapes say of empty tensors."""
    reshapes = (node for node in reference.runnable.flow.nodes if node.op_type == "Reshape")
    if opset_of(candidate.model.proto) >= 14 or not any(each.i for node in reshapes for each in node.attribute):
        return False
    (result,) = candidate.run(reference.home, reference.settings, [feed]).results
    return isinstance(result, Refused) and "Reshape node" in str(result)


def _reaches_a_new_window(reference: Reference, candidate: Runnable, feed: Values) -> bool:
    """A window's spatial sizes are at least 1. It is new if no such window of the original is given that shape."""
    old = cache(
        lambda: _empty_operands(reference, reference.runnable, feed, len(_windows(reference.runnable.flow))) or set()
    )

    @cache
    def new(count: int) -> set[tuple[str, Shape]] | None:
        found = _empty_operands(reference, candidate, feed, count)
        return found and found - old()

    # What follows such a window may not run. So find the first window that is either out of reach or given one.
    counts = range(1, len(_windows(candidate.flow)) + 1)
    if counts and new(counts[-1]) != set():
        return bool(new(counts[bisect_left(counts, True, key=lambda count: new(count) != set())]))
    return _fails_in_a_nested_window(reference, candidate, feed)


def _windows(flow: Dataflow) -> list[NodeProto]:
    return [node for node in flow.graph.node if node.op_type in _WINDOWS]


def _empty_operands(
    reference: Reference, runnable: Runnable, feed: Values, count: int
) -> set[tuple[str, Shape]] | None:
    """Those of the first `count` windows, from a run of only what leads to them. None if that is refused."""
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
    return {(node.op_type, tuple(shapes[name])) for name, node in windows.items() if 0 in shapes[name][1:]}


def _fails_in_a_nested_window(reference: Reference, candidate: Runnable, feed: Values) -> bool:
    """The operands in a body cannot be watched, but onnxruntime names the node that fails."""
    if sum(node.op_type in _WINDOWS for node in candidate.flow.nodes) == len(_windows(candidate.flow)):
        return False
    (result,) = candidate.run(reference.home, reference.settings, [feed]).results
    if not isinstance(result, Refused) or (index := repair.progress(result, candidate.flow)) < 0:
        return False
    failing = candidate.flow.nodes[index]
    return failing.op_type in _WINDOWS and failing not in _windows(candidate.flow)


def _is_unsound(reference: Reference, index: int) -> bool:
    """Does the original return unwritten memory, or take a size that was computed to be 0 for "keep this size"?"""
    runnable = reference.runnable.copy()
    reshapes = [
        n for n in runnable.flow.graph.node if n.op_type == "Reshape" and not runnable.flow.constant(n.input[1])
    ]
    pairs = [(node.input[1], f"{node.output[0]}#shape") for node in reshapes]
    runnable.model.proto.graph.node.extend(
        helper.make_node("Shape", n.output, [f"{n.output[0]}#shape"]) for n in reshapes
    )
    runnable = runnable.watching({name: name for pair in pairs for name in pair})
    usual, empty = runnable.run(
        reference.home, reference.settings, [reference.feeds[0], reference.feeds[index]]
    ).results
    if isinstance(usual, Refused) or isinstance(empty, Refused):
        return False
    if reference.difference(index, empty, reference.home).fault:
        return True
    return any(((usual[asked] != 0) & (empty[asked] == 0) & (empty[got] != 0)).any() for asked, got in pairs)
