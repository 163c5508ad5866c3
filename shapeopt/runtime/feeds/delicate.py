"""Values on which regrouped arithmetic cancels, absorbs a small term, or loses an exact result."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
from onnx import NodeProto

from shapeopt.ir.tensor import Array
from shapeopt.runtime.dataflow import MOVES, Dataflow, moves
from shapeopt.runtime.feeds.centres import Centre, centres
from shapeopt.runtime.inputs import Shape
from shapeopt.runtime.session import Values

_Passes = Callable[[NodeProto, int], bool]

_SUMS = {"AveragePool", "GlobalAveragePool", "ReduceL1", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_NORMS = {
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "MeanVarianceNormalization", "ReduceMean",
}  # fmt: skip
_KEEPS_SUMS = MOVES | {"Div", "Mul", "Neg"}
_KEEPS_ZERO = _KEEPS_SUMS | {"Abs", "Add", "Gemm", "MatMul", "Relu", "Sub"}
_STEEP = {"Ceil", "Floor", "Log", "Pow", "Reciprocal", "Sign", "Sqrt"}
_THRESHOLDS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_GREY = 100.3
_BRIGHT = 201  # whole and odd: a short sum of it is exact, and a long one rounds every term the same way


def around_centres(flow: Dataflow, feed: Values, free: Collection[str], rng: np.random.Generator) -> Iterator[Values]:
    """Other values for the inputs `free` of `feed`: at and near each centre, and 0 or 1 where the centre is 1."""
    for layer in centres(flow, feed):
        layer = {name: centre for name, centre in layer.items() if name in free}
        yield {name: _around(centre, feed[name], rng) for name, centre in layer.items()}
        rows = {n: c for n, c in layer.items() if c.value.ndim < 3 and _reaches(flow, n, _STEEP, _keeps_zero(flow))}
        yield {name: _at(centre, feed[name]) for name, centre in rows.items()}  # a product needs a whole row there
        gates = [name for name, centre in layer.items() if (centre.value == 1).all()]
        yield {name: _like(feed[name], rng.random(feed[name].shape) < 0.7) for name in gates}


def flat(flow: Dataflow, feed: Values, free: Collection[str], rng: np.random.Generator) -> Iterator[Values]:
    """A flat half, which has no variance for a norm; and values whose mean, or share above a threshold, is 1."""
    floats = {name: feed[name] for name in free if feed[name].dtype.kind == "f"}
    if any(node.op_type in _NORMS for node in flow.nodes):
        yield {name: _like(v, _halved(_GREY, rng.uniform(0, 2 * _GREY, v.shape))) for name, v in floats.items()}
    yield {name: np.ones_like(feed[name]) for name in free if _reaches(flow, name, _SUMS, _keeps_ones)}
    counted = [name for name in floats if _is_counted(flow, name)]
    for level in (_BRIGHT, -_BRIGHT):
        yield {name: np.full_like(feed[name], level) for name in counted}


def bright(feed: Values, shapes: Mapping[str, Shape]) -> Values:
    """The inputs of `feed` in other shapes, with the value on which a long sum goes wrong soonest."""
    return {name: np.full(shapes[name], _like(usual, np.array(_BRIGHT))) for name, usual in feed.items()}


def sums_a_sum(flow: Dataflow) -> bool:
    """Are there two short sums that could be merged into a long one?"""

    def keeps_sum(node: NodeProto, position: int) -> bool:
        return node.op_type in _KEEPS_SUMS and sum(name in flow.varying for name in node.input) == 1

    return any(_reaches(flow, node.output[0], _SUMS, keeps_sum) for node in flow.nodes if node.op_type in _SUMS)


def _keeps_ones(node: NodeProto, position: int) -> bool:
    return moves(node, position) or node.op_type in ("Abs", "Relu")


def _keeps_zero(flow: Dataflow) -> _Passes:
    return lambda node, _: node.op_type in _KEEPS_ZERO and sum(name in flow.varying for name in node.input) == 1


def _is_counted(flow: Dataflow, name: str) -> bool:
    tests = (node for node, _ in flow.uses(name, moves) if node.op_type in _THRESHOLDS)
    return any(_reaches(flow, node.output[0], _SUMS, moves) for node in tests)


def _reaches(flow: Dataflow, name: str, op_types: Collection[str], passes: _Passes) -> bool:
    return any(node.op_type in op_types for node, _ in flow.uses(name, passes))


def _at(centre: Centre, usual: Array) -> Array:
    return _like(usual, np.where(np.isnan(centre.value), usual, centre.value))


def _around(centre: Centre, usual: Array, rng: np.random.Generator) -> Array:
    spread = np.fmin(centre.spread, np.fmax(np.abs(centre.value), 1))  # further off, nothing cancels
    near = centre.value + spread * rng.standard_normal(usual.shape, np.float32)
    return _like(usual, np.where(np.isnan(centre.value), usual, _halved(centre.value, near)))


def _halved(exact: Array | float, others: Array) -> Array:
    """`exact` in the first half of the rows, tokens or pixels. The rest gives the results their usual size."""
    shape = np.shape(others)
    axes = [axis for axis in (*range(len(shape) - 2, 0, -1), 0, -1) if shape and shape[axis] > 1]
    if not axes:
        return np.asarray(others)
    return np.where(np.indices(shape, sparse=True)[axes[0]] < (shape[axes[0]] + 1) // 2, exact, others)


def _like(usual: Array, values: Array) -> Array:
    if usual.dtype.kind == "b":
        return values.astype(bool)
    if usual.dtype.kind == "f":
        limit = float(np.finfo(usual.dtype).max)
        return np.asarray(
            np.clip(values.astype(np.promote_types(values.dtype, np.float32)), -limit, limit), usual.dtype
        )
    whole = np.iinfo(usual.dtype)
    return np.asarray(np.clip(np.round(values + 0.0), max(whole.min, -(2**53)), min(whole.max, 2**53)), usual.dtype)
