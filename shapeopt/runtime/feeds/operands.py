"""Measure the operands of a node, by running the part of the model that leads to it."""

from contextlib import ExitStack

import numpy as np
from onnx import NodeProto, helper

from shapeopt.ir.tensor import Array
from shapeopt.runtime.isolation import IsolatedSession
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings

_VALUES_COUNT = {("Expand", 1), ("Reshape", 1), ("Slice", 3), ("Split", 1)}
_SMALL = 64  # elements of a constant whose values are read


class Measurer:
    """Keeps one session open, for the node that was last asked about."""

    def __init__(self, runnable: Runnable, engine: Engine, settings: VerifySettings) -> None:
        self._runnable, self._engine, self._settings = runnable, engine, settings
        self._stack = ExitStack()
        self._open: tuple[NodeProto, IsolatedSession] | None = None

    def operands(self, node: NodeProto, feed: Values) -> dict[int, Array]:
        """By position. Those that hold data have their shape, but may read as zeros. Raises Refused."""
        found, computed = {}, {}
        for position, name in enumerate(node.input):
            if name in feed:
                found[position] = feed[name]
            elif constant := self._runnable.flow.constant(name):
                found[position] = constant.array() if constant.size <= _SMALL else _zeros(constant.shape)
            elif name:
                computed[position] = name
        if computed:
            outputs = self._session(node, computed).run(feed)
            for position in computed:
                value = outputs[f"measured#{position}"]
                found[position] = value if (node.op_type, position) in _VALUES_COUNT else _zeros(tuple(value))
        if not all(isinstance(value, np.ndarray) for value in found.values()):
            raise Refused(f"an operand of {node.op_type} is no tensor")
        return found

    def close(self) -> None:
        self._open = None
        self._stack.close()

    def _session(self, node: NodeProto, operands: dict[int, str]) -> IsolatedSession:
        if self._open is None or self._open[0] is not node:
            self.close()
            self._open = (
                node,
                self._stack.enter_context(self._up_to(node, operands).session(self._engine, self._settings)),
            )
        return self._open[1]

    def _up_to(self, node: NodeProto, operands: dict[int, str]) -> Runnable:
        runnable = self._runnable.copy()
        graph = runnable.model.proto.graph
        needed = {*self._runnable.flow.ancestors(operands.values()), *(value.name for value in graph.input)}
        for index in reversed([i for i, each in enumerate(graph.node) if needed.isdisjoint(each.output)]):
            del graph.node[index]
        for index in reversed([i for i, each in enumerate(graph.initializer) if each.name not in needed]):
            del graph.initializer[index]
        del graph.output[:], graph.value_info[:]
        for position, name in operands.items():
            op_type = "Identity" if (node.op_type, position) in _VALUES_COUNT else "Shape"
            graph.node.append(helper.make_node(op_type, [name], [f"measured#{position}"]))
            graph.output.add(name=f"measured#{position}")
        return runnable


def _zeros(shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(np.int8(0), shape)
