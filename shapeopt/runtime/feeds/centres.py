"""The values at which a model's first arithmetic cancels: the `mean` of `(x - mean) / std`, the 1 of `1 - x`.

Regrouped arithmetic is wrong there first, and random values never come near.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from shapeopt.ir.tensor import Array
from shapeopt.runtime.dataflow import Dataflow

_SHIFTS = {"Add", "Sub", "Sum", "Scaler", "BatchNormalization"}
_SCALES = {"Div", "Mul", "Neg"}
_MOVES = {
    "ArrayFeatureExtractor", "Cast", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze",
    "Transpose", "Unsqueeze",
}  # fmt: skip
_CLAMPS = {"Abs", "Clip", "Max", "Min", "Relu", "Where"}  # they leave the values of interest as they are
_CURVES = {"Log": np.exp, "Exp": np.log, "Sqrt": np.square}  # with their inverses
_MOST_CENTRES = 3  # of one element


@dataclass(frozen=True)
class Centre:
    """Both have the input's shape. `value` is NaN for an element that has no such centre."""

    value: Array
    spread: Array
    """The distance from `value` that the model scales to 1."""


class _Affine(NamedTuple):
    """A tensor that is `scale * curve(gain * inputs[origin] + bias) + shift`, with all inputs laid end to end.

    The arrays have the tensor's shape. `curve` counts from 1 in `_CURVES`, and 0 is none.
    """

    origin: Array
    gain: Array
    bias: Array
    curve: Array
    scale: Array
    shift: Array

    @staticmethod
    def of(origin: Array) -> "_Affine":
        return _Affine(*np.broadcast_arrays(origin, 1.0, 0.0, 0, 1.0, 0.0))

    def then(self, scale: Array | float, shift: Array | float) -> "_Affine":
        return _Affine(*np.broadcast_arrays(*self[:4], self.scale * scale, self.shift * scale + shift))

    def curved(self, op_type: str) -> "_Affine":
        if self.curve.any():
            raise ValueError("a second curve")
        curve = list(_CURVES).index(op_type) + 1
        return _Affine(*np.broadcast_arrays(self.origin, self.scale, self.shift, curve, 1.0, 0.0))

    def solved(self, value: float) -> Array:
        """The inputs that make each element `value`."""
        inner: Array = (value - self.shift) / self.scale
        if not self.curve.any():
            return inner
        inner = np.choose(self.curve, [inner, *(inverse(inner) for inverse in _CURVES.values())])
        return np.asarray((inner - self.bias) / self.gain)


def centres(flow: Dataflow, feed: Mapping[str, object]) -> list[dict[str, Centre]]:
    """For inputs of the shapes in `feed`: the first centre of each element, then the second..."""
    arrays = {name: v for name, v in feed.items() if isinstance(v, np.ndarray) and v.dtype.kind in "fiu" and v.size}
    if not (nodes := _front(flow, set(arrays))):
        return []
    read = {name for node in nodes for name in node.input}
    arrays = {name: array for name, array in arrays.items() if name in read}
    starts = [0, *accumulate(array.size for array in arrays.values())]
    places = {name: np.arange(a.size).reshape(a.shape) + start for (name, a), start in zip(arrays.items(), starts)}
    layers: list[tuple[Array, Array]] = []
    with np.errstate(all="ignore"):
        for affine in _affines(flow, nodes, places):
            _record(layers, affine, starts[-1])
    found = ({name: Centre(value[at], spread[at]) for name, at in places.items()} for value, spread in layers)
    return [{name: centre for name, centre in layer.items() if not np.isnan(centre.value).all()} for layer in found]


def _front(flow: Dataflow, inputs: set[str]) -> list[NodeProto]:
    """The nodes that `_Affine` can follow from the inputs, as far as they lead to a shift or scale its result."""
    reached, shifted, nodes = set(inputs), set[str](), []
    for node in flow.nodes:
        varying = [name for name in node.input if name in reached]
        arithmetic = node.op_type in _SHIFTS | _SCALES and len(varying) == 1
        if arithmetic and all(_is_stored_float(flow, name) for name in node.input if name not in reached):
            if node.op_type in _SHIFTS or varying[0] in shifted:
                shifted.update(node.output)
        elif node.op_type in _MOVES and node.input[0] in reached:
            shifted.update(node.output if shifted.intersection(varying) else ())
        elif node.op_type not in (*_CLAMPS, *_CURVES) or not varying:
            continue
        reached.update(node.output)
        nodes.append(node)
    ends = [node.output[0] for node in nodes if node.op_type not in _MOVES and node.output[0] in shifted]
    needed = set(flow.ancestors(ends))
    return [node for node in nodes if needed.intersection(node.output)]


def _affines(flow: Dataflow, nodes: list[NodeProto], places: Mapping[str, Array]) -> Iterator[_Affine]:
    """The result of each scale and shift."""
    known = {name: _Affine.of(at) for name, at in places.items()}
    for node in nodes:
        with suppress(LookupError, ValueError, TypeError):  # an operand is computed, or the sizes do not fit
            if node.op_type in _MOVES:
                data = [known[name] for name in (node.input if node.op_type == "Concat" else node.input[:1])]
                moved = [_moved(flow, node, list(arrays)) for arrays in zip(*data)]
                known |= {name: _Affine(*parts) for name, *parts in zip(node.output, *moved)}
                continue
            position = [name in known for name in node.input].index(True)
            affine = known[node.input[position]]
            if node.op_type in _CURVES:
                affine = affine.curved(node.op_type)
            for scale, shift in _steps(flow, node, position, affine.origin.ndim):
                yield (affine := affine.then(scale, shift))
            known[node.output[0]] = affine


def _steps(flow: Dataflow, node: NodeProto, position: int, rank: int) -> list[tuple[Array | float, Array | float]]:
    """The scales and shifts that `node` applies to its operand at `position`."""
    if node.op_type not in _SHIFTS | _SCALES:
        return []
    others = [_stored(flow, name).astype(np.float64) for i, name in enumerate(node.input) if i != position]
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    match node.op_type, position:
        case "Add" | "Sum", _:
            return [(1, other) for other in others]
        case "Sub", _:
            return [(-1, others[0]) if position else (1, -others[0])]
        case "Mul", _:
            return [(others[0], 0)]
        case "Div", 0:
            return [(1 / others[0], 0)]
        case "Neg", _:
            return [(-1, 0)]
        case "Scaler", _:
            return [(1, -np.array(attributes.get("offset", 0.0))), (np.array(attributes.get("scale", 1.0)), 0)]
        case "BatchNormalization", 0:
            gain, bias, mean, variance = (other.reshape(-1, *[1] * (rank - 2)) for other in others)
            return [(1, -mean), (gain / np.sqrt(variance + attributes.get("epsilon", 1e-5)), 0), (1, bias)]
    raise ValueError(node.op_type)


def _moved(flow: Dataflow, node: NodeProto, data: list[Array]) -> list[Array]:
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    array, axis = data[0], attributes.get("axis", int(node.op_type == "Flatten"))

    def given(position: int, name: str) -> list[int]:
        stored = position < len(node.input) and node.input[position]
        return list(_stored(flow, stored).reshape(-1).tolist() if stored else attributes.get(name, []))

    match node.op_type:
        case "Transpose":
            return [array.transpose(attributes.get("perm"))]
        case "Concat":
            return [np.concatenate(data, axis)]
        case "Gather" | "ArrayFeatureExtractor":
            return [array.take(_stored(flow, node.input[1]), axis if node.op_type == "Gather" else -1)]
        case "Split":
            return np.array_split(array, np.cumsum(given(1, "split"))[:-1].tolist() or len(node.output), axis)
        case "Slice":
            starts, index = given(1, "starts"), [slice(None)] * array.ndim
            axes, steps = given(3, "axes") or range(len(starts)), given(4, "steps") or [1] * len(starts)
            for along, *bounds in zip(axes, starts, given(2, "ends"), steps):
                index[along] = slice(*bounds)
            return [array[tuple(index)]]
        case "Flatten":
            return [array.reshape(int(np.prod(array.shape[:axis])), -1)]
        case "Squeeze":
            return [array.squeeze(tuple(given(1, "axes")) or None)]
        case "Unsqueeze":
            return [np.expand_dims(array, tuple(given(1, "axes")))]
        case "Reshape" if flow.constant(node.input[1]):
            return [array.reshape([size or array.shape[i] for i, size in enumerate(given(1, "shape"))])]
        case "Reshape":  # most computed shapes keep the batch and flatten the rest, and any will do for a scalar
            return [array.reshape(len(array), -1)]
    return [array]


def _is_stored_float(flow: Dataflow, name: str) -> bool:
    return (tensor := flow.constant(name)) is not None and tensor.dtype.kind == "f"


def _stored(flow: Dataflow, name: str) -> Array:
    if (tensor := flow.constant(name)) is None:
        raise LookupError(name)
    return tensor.array()


def _record(layers: list[tuple[Array, Array]], affine: _Affine, size: int) -> None:
    """Put each element's root in the first layer that is free or has it already. A later scale sets its spread."""
    root = affine.solved(0).reshape(-1)
    spread = np.abs(affine.solved(1).reshape(-1) - root)
    origin, left = affine.origin.reshape(-1), np.isfinite(root) & (root != 0) & np.isfinite(spread)
    for turn in range(_MOST_CENTRES):
        if not left.any():
            return
        if turn == len(layers):
            layers.append((np.full(size, np.nan), np.ones(size)))
        values, spreads = layers[turn]
        held = values[origin]
        free = left & np.isnan(held)
        fits = free | (left & (np.abs(held - root) <= 1e-7 * np.abs(root)))
        values[origin[free]], spreads[origin[fits]] = root[free], spread[fits]
        left &= ~fits
