"""Tell apart the parts that a tensor was joined from, such as a detector's boxes in pixels and its scores.

The nodes from the join onwards get twins, which move each part's number in place of its values. They run with the
original, so no shape is inferred and no further run is needed.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.formats.edits.opsets import opset_of
from shapeopt.ir.tensor import Array
from shapeopt.runtime.dataflow import MOVES, Dataflow
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Values

PINNED = "#pinned"  # ends the name of an input that is read in place of a tensor

_POINTWISE = {
    "Abs", "Add", "Cast", "Clip", "DequantizeLinear", "Div", "Dropout", "Exp", "LeakyRelu", "Log", "Max", "Min", "Mul",
    "Neg", "QuantizeLinear", "Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh",
}  # fmt: skip
# By operator, the operands whose values it moves. A Concat moves all.
_MOVED: dict[str, tuple[int, ...]] = dict.fromkeys(
    MOVES - _POINTWISE | {"Compress", "DepthToSpace", "SpaceToDepth"}, (0,)
)
_MOVED |= {"ScatterElements": (0, 2), "ScatterND": (0, 2), "Where": (1, 2)}
_FAR_APART = 100  # the ratio of two factors of one constant that makes their products different parts
_MOST_FACTORS = 1 << 16
_MOST_PARTS = 255  # any further ones count as one, with the number 0
_LEAST_OPSET = 8  # for Expand


class Part(NamedTuple):
    """A part of a watched tensor, or all of one that was not joined."""

    label: str
    sources: tuple[str, ...]
    """The tensor that made its values, and those that changed them after the join."""
    number: int | None = None

    def mask(self, result: Values) -> Array | None:
        """Its places, from a result of the marked runnable. None for all."""
        numbers = result.get(_numbers(self.label))
        return None if numbers is None or self.number is None else np.asarray(numbers == self.number)

    def values(self, result: Values) -> Any:
        return result[self.label] if (mask := self.mask(result)) is None else result[self.label][mask]


class Parts:
    def __init__(self, runnable: Runnable) -> None:
        self._runnable, flow = runnable, runnable.flow
        joined: dict[str, int] = {}  # each tensor that has parts, with the place of its node
        for place, node in enumerate(flow.graph.node if opset_of(runnable.model.proto) >= _LEAST_OPSET else ()):
            is_computed = node.domain in DEFAULT_DOMAIN and not flow.varying.isdisjoint(node.output)
            if is_computed and (_joins(node, flow) or any(name in joined for name in _carried(node, flow).values())):
                joined |= dict.fromkeys(node.output[: None if node.op_type == "Split" else 1], place)
        self._twins = {name: _Twins(flow, name, joined) for name in runnable.watched.values() if name in joined}

    @cached_property
    def marked(self) -> Runnable:
        """The runnable, which also gives the number of the part that each joined value belongs to."""
        if not self._twins:
            return self._runnable
        marked = self._runnable.copy()
        marked.model.proto.graph.node.extend(node for twins in self._twins.values() for node in twins.nodes)
        return marked.watching(
            {_numbers(k): _numbers(name) for k, name in marked.watched.items() if name in self._twins}
        )

    def within(self, result: Values) -> Iterator[Part]:
        """Those in a result of the marked runnable, the outputs first."""
        for label, name in reversed(list(self._runnable.watched.items())):
            if _numbers(label) in result and result[label].dtype.kind == "f" and result[label].size:
                numbers = np.flatnonzero(np.bincount(result[_numbers(label)].reshape(-1))).tolist()
                yield from (Part(label, self._twins[name].sources.get(n, (name,)), n) for n in numbers)
            elif label in result:
                yield Part(label, (name,))


class _Twins:
    """The nodes that number the values of one joined tensor."""

    def __init__(self, flow: Dataflow, name: str, joined: dict[str, int]) -> None:
        self.nodes: list[NodeProto] = []
        self.sources: dict[int, tuple[str, ...]] = {}
        self._prefix, self._twin, self._held = _numbers(name), dict[str, str](), dict[str, set[int]]()
        # All twins wait for the tensor itself, so on a feed that does not fit, the model's own node complains.
        size = self._add("Cast", [self._add("Size", [name])], to=TensorProto.FLOAT)
        self._zero = self._add("Sub", [size, size])
        for node in _nodes_to(flow, name, joined):
            carried = _carried(node, flow)
            if (decades := _decades(node, flow)) is not None:
                self._number(node.output[0], decades, (node.output[0], *carried.values()))
            elif node.op_type in _POINTWISE:
                self._follow(node.output[0], next(operand for operand in carried.values() if operand in joined))
            else:
                self._move(node, carried)
        self.nodes.append(helper.make_node("Cast", [self._twin[name]], [self._prefix], to=TensorProto.UINT8))

    def _number(self, name: str, offsets: Array, sources: tuple[str, ...]) -> None:
        """New parts, one for each of the `offsets` from 0."""
        numbers = offsets + len(self.sources) + 1
        numbers = np.where(numbers > _MOST_PARTS, 0, numbers)
        self._held[name] = set(numbers.reshape(-1).tolist()) - {0}
        self.sources |= dict.fromkeys(self._held[name], sources)
        constant = self._add("Constant", [], value=numpy_helper.from_array(numbers.astype(np.float32)))
        self._twin[name] = self._spread(self._add("Add", [self._zero, constant]), name)

    def _follow(self, name: str, operand: str) -> None:
        self._twin[name], self._held[name] = self._spread(self._twin[operand], name), self._held[operand]
        self.sources |= {number: (*self.sources[number], name) for number in self._held[name]}

    def _move(self, node: NodeProto, carried: dict[int, str]) -> None:
        operands = list(node.input)
        for position, name in carried.items():
            if name not in self._twin:
                self._number(name, np.array(0), (name,))
            operands[position] = self._twin[name]
        if node.op_type == "Pad":
            operands[2:3] = [""] * len(operands[2:3])  # what it adds gets the number 0
        outputs = {name: f"{self._prefix}#{name}" for name in node.output}
        self.nodes.append(helper.make_node(node.op_type, operands, list(outputs.values())))
        self.nodes[-1].attribute.extend(each for each in node.attribute if each.name not in ("reduction", "value"))
        self._twin |= outputs
        self._held |= dict.fromkeys(outputs, set[int]().union(*(self._held[name] for name in carried.values())))

    def _spread(self, numbers: str, like: str) -> str:
        return self._add("Expand", [numbers, self._add("Shape", [like])])

    def _add(self, operator: str, operands: Sequence[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, operands, [f"{self._prefix}##{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])


def _numbers(name: str) -> str:
    return f"{name}#parts"


def _joins(node: NodeProto, flow: Dataflow) -> bool:
    if node.op_type == "Where" and node.input[0] in flow.varying:  # it may spell an activation, which has one scale
        return False
    if node.op_type in _POINTWISE:
        return _decades(node, flow) is not None
    return len(set(_carried(node, flow).values())) > 1


def _carried(node: NodeProto, flow: Dataflow) -> dict[int, str]:
    """By position, the operands whose parts are still apart in the node's result."""
    positions: Sequence[int] = range(len(node.input)) if node.op_type == "Concat" else _MOVED.get(node.op_type, ())
    if node.op_type in _POINTWISE:
        positions = [position for position, name in enumerate(node.input[:2]) if name in flow.varying]
        positions = positions if len(positions) == 1 or node.op_type in ("Div", "Mul") else ()
    return {position: node.input[position].removesuffix(PINNED) for position in positions}


def _decades(node: NodeProto, flow: Dataflow) -> Array | None:
    """If `node` scales by a constant whose factors are far apart, a number from 0 for each one's power of ten."""
    factors = map(flow.constant, node.input if node.op_type in ("Div", "Mul") else ())
    stored = next((each for each in factors if each and each.dtype.kind == "f"), None)
    if stored is None or not 1 < stored.size <= _MOST_FACTORS:
        return None
    sizes = np.abs(stored.array().astype(np.float64))
    if not (np.isfinite(sizes).all() and sizes.max() >= _FAR_APART * sizes.min() > 0):
        return None
    return np.unique(np.floor(np.log10(sizes)), return_inverse=True)[1].reshape(sizes.shape)


def _nodes_to(flow: Dataflow, name: str, joined: dict[str, int]) -> list[NodeProto]:
    """Those that join `name` or carry its parts, in the graph's order."""
    queue, places = [name], set()
    for each in queue:
        if each in joined and (place := joined[each]) not in places:
            places.add(place)
            queue += _carried(flow.graph.node[place], flow).values()
    return [flow.graph.node[place] for place in sorted(places)]
