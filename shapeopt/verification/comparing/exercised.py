"""Whether a result says anything about the model that gave it. Any wrong weight still turns NaN into NaN."""

from typing import Any

import numpy as np
from onnx import NodeProto

from shapeopt.ir.tensor import Array
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.session import Values
from shapeopt.verification.comparing.compare import is_empty, is_floats, leaves, peak
from shapeopt.verification.comparing.parts import Part

_HUGE, _SENTINEL = 1e6, 1e30  # masks and fill values repeat themselves, or are near the largest float
_ARITHMETIC = {"Add", "Div", "Max", "Min", "Mul", "Sub", "Sum"}


def is_void(value: Any) -> bool:
    """Does it hold floats, of which none is finite? Infinities of both signs still follow the feed."""
    floats = [array for _, array in leaves(value) if is_floats(array)]
    return bool(floats) and not any(np.isfinite(a).any() or a.min() < a.max() for a in floats)


def is_telling(value: Any) -> bool:
    return not (is_empty(value) or is_void(value))


def excess(value: Any) -> float:
    """The largest magnitude, if it is far beyond what a model usually gives. Else 0."""
    if not is_floats(value) or peak(value) < _HUGE:
        return 0.0
    huge, counts = np.unique(np.abs(value[np.abs(value) >= _HUGE]), return_counts=True)
    return peak(huge[(counts == 1) & (huge < _SENTINEL)])


def needs_finite_values(part: Part, flow: Dataflow, feed: Values) -> bool:
    """No feed can give any if the part is a constant, is made from nothing, or is forced by a constant."""
    if part.number == 0 or part.sources[0] not in flow.varying:  # what a Pad adds has the number 0
        return False
    ancestors = flow.ancestors(part.sources[:1])
    if all(is_empty(feed[name]) for name in ancestors if name in feed):
        return False
    return not any(_forces(flow.maker[name], flow) for name in (*ancestors, *part.sources) if name in flow.maker)


def _forces(node: NodeProto, flow: Dataflow) -> bool:
    """As `x + inf`, `x / 0`, and the `x * 0` or `x - x` of `1 / (x * 0)` do."""
    if node.op_type not in _ARITHMETIC or flow.varying.isdisjoint(node.input):
        return False
    stored: list[Array] = [constant.array() for constant in map(flow.constant, node.input) if constant]
    is_zero = node.op_type in ("Div", "Mul") and any(not array.any() for array in stored)
    cancels = node.op_type == "Sub" and node.input[0] == node.input[1]
    return is_zero or cancels or any(is_floats(array) and not np.isfinite(array).any() for array in stored)
