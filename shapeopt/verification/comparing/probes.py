"""Choose inner tensors to compare, where the outputs say too little."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto

from shapeopt.formats.walk import all_nodes, subgraphs
from shapeopt.runtime.dataflow import Dataflow, operands

SELECTIONS = {"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"}
_NEAREST, _SPREAD = 32, 16  # tensors just before what is blind, and others along the way there
_SAMPLE = 1 << 16


def is_blind(values: Sequence[Any]) -> bool:
    """Is an output, over all feeds, discrete, saturated or deaf to the inputs?"""
    if not all(isinstance(value, np.ndarray) for value in values):
        return False
    samples = [value.reshape(-1)[:_SAMPLE] for value in values if value.size]
    if not samples or samples[0].dtype.kind != "f":
        return True
    samples = [np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0) for sample in samples]
    peak = max(np.abs(sample).max() for sample in samples)
    scale = peak if peak > 1e-3 else 1  # what a sigmoid leaves of its lower end is not a signal
    flat = all(len(np.unique(np.round(sample / scale, 3))) <= min(len(sample) // 2, 16) for sample in samples)
    shortest = min(map(len, samples))
    deaf = len(samples) > 1 and np.ptp([sample[:shortest] for sample in samples], axis=0).max() < peak / 100
    return bool(flat or deaf)


def inner_tensors(original: Dataflow, candidate: Dataflow, blind: Sequence[str], decided: Sequence[str]) -> list[str]:
    """Those of `decided`, and tensors of both models that lead to a blind output or a selection, which hides much."""
    selecting = (node for node in original.graph.node if holds(node, lambda each: each.op_type in SELECTIONS))
    roots = [*blind, *(name for node in selecting for name in operands(node) if name in original.varying)]
    outputs = {value.name for value in original.graph.output}

    def shared(name: str) -> bool:
        return name not in outputs and is_shared(original, candidate, name)

    nearest = [*filter(shared, original.ancestors(roots, stop=shared)), *filter(shared, decided)]
    nearest = list(dict.fromkeys(nearest))[:_NEAREST]
    others = list(filter(shared, original.ancestors(roots)))
    return list(dict.fromkeys([*nearest, *others[:4], *others[:: len(others) // _SPREAD + 1]]))


def last_shared(original: Dataflow, candidate: Dataflow, names: Sequence[str]) -> list[str]:
    """Each of `names` if both models have it, or else the nearest tensors before it that they do."""
    shared = partial(is_shared, original, candidate)
    return list(filter(shared, original.ancestors(names, stop=shared)))


def is_shared(original: Dataflow, candidate: Dataflow, name: str) -> bool:
    """Do both models compute a tensor of this name from their inputs, and use it alike?"""
    if not all(name in flow.varying and name in flow.maker for flow in (original, candidate)):
        return False
    # Other tools leave a name on a node that has absorbed its reader, and so has another value.
    old, new = ({node.op_type for node, _ in flow.readers[name]} for flow in (original, candidate))
    return bool(old & new - {"Shape"})


def holds(node: NodeProto, wanted: Callable[[NodeProto], bool]) -> bool:
    """Is `node` wanted, or any node in its bodies?"""
    return wanted(node) or any(wanted(inner) for body in subgraphs(node) for inner in all_nodes(body))


def descendants(flow: Dataflow, names: Iterable[str]) -> set[str]:
    """`names`, and the tensors of the main graph that are computed from them."""
    found = set(names) - {""}
    for node in flow.graph.node if found else ():
        if not found.isdisjoint(operands(node)):
            found.update(node.output)
    return found
