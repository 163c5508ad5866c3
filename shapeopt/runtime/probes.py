"""Choose inner tensors to compare, where the outputs say too little, and decisions to hold still."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from shapeopt.runtime.dataflow import Dataflow, same_operation
from shapeopt.runtime.session import Values

_SELECTIONS = {"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"}
# One rounding in an operand of these can change their result by a whole step.
_DECISIONS = _SELECTIONS | {
    "Ceil", "DynamicQuantizeLinear", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "QuantizeLinear",
    "Round", "Sign",
}  # fmt: skip
_NEAREST, _SPREAD = 32, 16  # tensors just before what is blind, and others along the way there


def is_blind(values: Sequence[Any]) -> bool:
    """Is an output, over all feeds, discrete, saturated or deaf to the inputs?"""
    if not all(isinstance(value, np.ndarray) for value in values):
        return False
    samples = [value.reshape(-1)[: 1 << 16] for value in values if value.size]
    if not samples or samples[0].dtype.kind != "f":
        return True
    pool = np.concatenate(samples).astype(np.float64)
    pool = pool[np.isfinite(pool)]
    peak = np.abs(pool).max(initial=0)
    levels = np.unique(np.round(pool / (peak if peak > 1e-3 else 1), 3))
    if len(levels) <= min(pool.size // 2, 16):
        return True
    with np.errstate(all="ignore"):
        return len(samples) > 1 and all(
            np.ptp(np.stack(rows), axis=0).max() < 1e-2 * peak for rows in [_heads(samples)]
        )


def _heads(samples: Sequence[Any]) -> list[Any]:
    shortest = min(map(len, samples))
    return [sample[:shortest] for sample in samples]


def inner_tensors(original: Dataflow, candidate: Dataflow, blind: Sequence[str]) -> list[str]:
    """Tensors of both models that lead to a blind output, or to a selection, which hides what it rejects."""
    roots = [*blind, *(name for node in original.graph.node if node.op_type in _SELECTIONS for name in node.input)]
    if not roots:
        return []
    outputs = {value.name for value in original.graph.output}

    def shared(name: str) -> bool:
        if name in outputs or not all(name in flow.varying and name in flow.maker for flow in (original, candidate)):
            return False
        # Other tools leave a name on a node that has absorbed its reader, and so has another value.
        old, new = ({node.op_type for node, _ in flow.readers[name]} for flow in (original, candidate))
        return old == new

    nearest = list(filter(shared, original.ancestors(roots, stop=shared)))[:_NEAREST]
    others = list(filter(shared, original.ancestors(roots)))
    return list(dict.fromkeys([*nearest, *others[:4], *others[:: len(others) // _SPREAD + 1]]))


def shared_decisions(original: Dataflow, candidate: Dataflow) -> list[NodeProto]:
    """The original's decisions that the candidate makes too, from the same tensors."""

    def varying(node: NodeProto, flow: Dataflow) -> list[str]:
        return [name for name in node.input if name in flow.varying]

    return [
        node
        for node in original.graph.node
        if node.op_type in _DECISIONS
        and node.output[0] in original.varying & candidate.varying
        and (twin := candidate.maker.get(node.output[0])) is not None
        and same_operation(node, twin)
        and (node.output, varying(node, original)) == (twin.output, varying(twin, candidate))
    ]


def conditions(flow: Dataflow) -> list[str]:
    return list(dict.fromkeys(node.input[0] for node in flow.graph.node if node.op_type == "If"))


def nodes_not_reached(flow: Dataflow, results: Sequence[Values]) -> int:
    return 0
