"""Who makes and who reads each tensor of a model. It knows nothing of shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_graphs, all_nodes, captured_names, subgraphs
from shapeopt.ir.tensor import Tensor

# Operators whose output holds the values of their data operands.
MOVES = {
    "Cast", "Concat", "DequantizeLinear", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
    "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip


class Dataflow:
    def __init__(self, model: Model) -> None:
        self.model, self.graph = model, model.proto.graph
        self.nodes = list(all_nodes(self.graph))
        self.maker = {name: node for node in self.nodes for name in node.output if name}
        self.readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in self.nodes:
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
        self.initializers = {t.name: t for graph in all_graphs(self.graph) for t in graph.initializer}

    def constant(self, name: str) -> Tensor | None:
        """The stored tensor that `name` is, perhaps in another type."""
        while (node := self.maker.get(name)) and node.op_type in ("Cast", "DequantizeLinear", "Identity"):
            name = node.input[0]
        if name in self.initializers:
            return self.model.tensor(self.initializers[name])
        if node is None or node.op_type != "Constant":
            return None
        value = helper.get_attribute_value(node.attribute[0])
        if isinstance(value, TensorProto):
            return self.model.tensor(value)
        return Tensor.of(np.array(value))

    def weight_shape(self, name: str) -> tuple[int, ...] | None:
        """Of a stored tensor, also as a Transpose or Reshape gives it: one table may be embedding and last layer."""
        if tensor := self.constant(name):
            return tensor.shape
        node = self.maker.get(name)
        if not (node and node.op_type in ("Reshape", "Transpose") and (shape := self.weight_shape(node.input[0]))):
            return None
        if node.op_type == "Transpose":
            return tuple(shape[axis] for axis in attribute(node, "perm", range(len(shape))[::-1]))
        target = self.constant(node.input[1]) if len(node.input) > 1 else None
        return tuple(target.array().reshape(-1).tolist()) if target and (target.array() > 0).all() else None

    def is_quantized_weight(self, name: str) -> bool:
        node = self.maker.get(name)
        return node is not None and node.op_type == "DequantizeLinear" and name not in self.varying

    def uses(self, name: str, passes: Callable[[NodeProto, int], bool]) -> Iterator[tuple[NodeProto, int]]:
        """The readers of `name` with its position in each, and those beyond each reader that `passes`."""
        queue, seen = [name], {name, ""}
        for tensor in queue:
            for node, position in self.readers[tensor]:
                yield node, position
                if passes(node, position):
                    queue += (output for output in node.output if output not in seen)
                    seen.update(node.output)

    def ancestors(self, names: Iterable[str], stop: Callable[[str], bool] = lambda _: False) -> list[str]:
        """`names` and what they are computed from, nearest first, up to the tensors that `stop`."""
        queue = list(dict.fromkeys(names))
        seen = set(queue)
        for name in queue:
            if name in self.maker and not stop(name):
                fresh = [source for source in operands(self.maker[name]) if source not in seen]
                queue += fresh
                seen.update(fresh)
        return queue

    def redirect(self, name: str, other: str) -> None:
        """Edit the model, so that the readers of `name` read `other`."""
        for node, position in self.readers[name]:
            node.input[position] = other

    @cached_property
    def varying(self) -> set[str]:
        """The tensors of the main graph that depend on the values of its inputs."""
        found = {value.name for value in self.graph.input} - self.initializers.keys()
        for node in self.graph.node:
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(operands(node)):
                found.update(node.output)
        return found - {""}


def operands(node: NodeProto) -> list[str]:
    """What `node` reads, in its bodies too."""
    captured = (name for body in subgraphs(node) for name in captured_names(body))
    return [name for name in dict.fromkeys((*node.input, *captured)) if name]


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def moves(node: NodeProto, position: int) -> bool:
    return node.op_type in MOVES and (position == 0 or node.op_type == "Concat")


def counterparts(old: list[NodeProto], new: list[NodeProto]) -> list[NodeProto | None]:
    """For each node of `old`, the one of `new` that has its outputs, or else its name, or else its type and turn."""
    found: dict[int, int] = {}
    for key in (lambda n: tuple(n.output), lambda n: n.name, lambda n: n.op_type):
        free = defaultdict(list)
        for index in sorted(set(range(len(new))) - set(found.values()), reverse=True):
            free[key(new[index])].append(index)
        for index, node in enumerate(old):
            if index not in found and key(node) and free[key(node)]:
                found[index] = free[key(node)].pop()
    return [new[found[index]] if index in found else None for index in range(len(old))]
