"""Find the nodes behind onnxruntime's kernels, whose names its fusions have changed."""

import itertools
import re
from collections.abc import Iterator

from onnx import NodeProto

from shapeopt.formats.model import Model
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.stopwatch import TimedKernel

Tag = str  # a node's name in a `TaggedModel`

BLOCKED = "_nchwc"  # in the name of such a kernel
_TAG = re.compile(r"<\d+>")
_MOST_FUSED = 6  # nodes that are looked at, for the one that a kernel stands for


class TaggedModel:
    """A copy of a model in which each node has a name that can be recognized inside a longer one."""

    def __init__(self, model: Model) -> None:
        self.model = model.copy()
        self.flow = Dataflow(self.model)
        self.nodes: dict[Tag, NodeProto] = {}
        self.names: dict[Tag, str] = {}  # as they were
        for index, node in enumerate(self.flow.nodes):
            tag = f"<{index}>"
            self.nodes[tag], self.names[tag], node.name = node, node.name, tag

    def node_of(self, kernel: TimedKernel) -> NodeProto | None:
        """A fused kernel is named after one of its nodes, a blocked one after its result, and some after nothing."""
        if BLOCKED in (stem := kernel.name):
            while stem and stem not in self.flow.maker:
                stem = stem.rpartition("_")[0]
            # That may be the result of an activation that it has taken on.
            if nodes := list(itertools.islice(self._upstream(stem), _MOST_FUSED)):
                return next((node for node in nodes if node.op_type == kernel.operator), nodes[0])
        tag = _TAG.search(kernel.name)
        return self.nodes.get(tag[0]) if tag else None

    def _upstream(self, tensor: str) -> Iterator[NodeProto]:
        """The nodes that lead to `tensor`, the nearest first."""
        tensors = [tensor]
        for name in tensors:
            if node := self.flow.maker.get(name):
                yield node
                tensors += node.input
