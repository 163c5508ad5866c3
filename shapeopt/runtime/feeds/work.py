"""A rough count of the work in one run, from the sizes of a feed and of the weights. It reads no clock."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from onnx import NodeProto

from shapeopt.formats.walk import subgraphs
from shapeopt.runtime.dataflow import Dataflow, attribute
from shapeopt.runtime.inputs import Shape

# The unit is one multiplication in a matrix product. A core does about 4e10 in a second.
PER_COMPARED = 600  # for an element of a feed or an output, which is sent between processes and compared
_PER_COMPUTED = 24  # for an element that a node writes
_PER_SCORE = 256  # for a pair of tokens in attention, besides its products

_CHANGES_WIDTH = {"Concat", "Expand", "Gather", "Slice", "Split", "Tile"}
_CONVS = {"Conv", "ConvInteger", "FusedConv", "QLinearConv"}


class _Size(NamedTuple):
    """A tensor, as rows (tokens or pixels) of channels."""

    rows: float
    width: float
    is_fed: bool = False
    """No weights have told its rows from its channels yet."""
    is_whole: bool = True
    """It still has that many elements. Otherwise only the rows hold."""

    @property
    def elements(self) -> float:
        return self.rows * self.width


class Work:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        operands = (node.input[:1] if node.op_type == "Gather" else node.input for node in flow.nodes)
        self._weights = [
            max(filter(None, map(flow.weight_shape, names)), key=math.prod, default=()) for names in operands
        ]

    def __call__(self, shapes: Mapping[str, Shape], batch: int) -> float:
        widths = {name: (shape[-1] if len(shape) > 2 else 1) or 1 for name, shape in shapes.items()}
        sizes = {name: _Size(math.prod(shape) / widths[name], widths[name], True) for name, shape in shapes.items()}
        total = PER_COMPARED * sum(size.elements for size in sizes.values())
        for node, weights in zip(self._flow.nodes, self._weights):
            for name in node.output:  # two branches may use one name
                sizes.pop(name, None)
            if node.op_type != "Shape" and (read := [sizes[name] for name in node.input if name in sizes]):
                size, products = _step(node, read, weights, max(batch, 1))
                sizes |= dict.fromkeys(filter(None, node.output[: 1 if "Attention" in node.op_type else None]), size)
                total += products + _PER_COMPUTED * size.elements
        results = [value.name for value in self._flow.graph.output]
        results += (body.output[0].name for node in self._flow.graph.node for body in subgraphs(node) if body.output)
        return total + PER_COMPARED * sum(sizes[name].elements for name in results if name in sizes)


def _step(node: NodeProto, read: list[_Size], weights: Shape, batch: int) -> tuple[_Size, float]:
    """The size of the node's result, and the products that it takes."""
    x, op_type = read[0], node.op_type
    strides = math.prod(attribute(node, "strides", ()))

    def rows(channels: int) -> float:
        return x.elements / max(channels, 1) if x.is_whole else x.rows

    if op_type == "MatMulNBits":
        weights = (attribute(node, "K"), attribute(node, "N"))
    if op_type in _CONVS and len(weights) > 2:
        count = rows(weights[1] * attribute(node, "group", 1)) / strides
        return _Size(count, weights[0]), count * math.prod(weights)
    if op_type == "ConvTranspose" and len(weights) > 2:
        count = rows(weights[0])
        return _Size(count * strides, weights[1] * attribute(node, "group", 1)), count * math.prod(weights)
    if ("MatMul" in op_type or "Gemm" in op_type) and len(weights) > 1:
        inner, width = weights[-2:][:: -1 if attribute(node, "transB") else 1]
        return _Size(rows(inner), width), rows(inner) * inner * width
    if "Attention" in op_type or (("MatMul" in op_type or op_type == "Einsum") and len(read) > 1):
        keys = max(size.elements for size in read) / max(x.width, 1) / batch
        projection = math.prod(weights) if op_type in ("Attention", "QAttention") else 0
        return x._replace(is_whole=x.is_fed), x.rows * (keys * (x.width + _PER_SCORE) + projection)
    if op_type in ("EmbedLayerNormalization", "Gather", "GatherBlockQuantized") and len(weights) > 1:
        return _Size(x.elements, weights[-1]), 0
    if op_type in ("GRU", "LSTM", "RNN"):
        return _Size(x.rows, attribute(node, "hidden_size", 1), is_whole=False), 2 * x.rows * math.prod(weights)
    if op_type == "STFT":  # its frames overlap
        return x._replace(rows=2 * x.rows), _PER_SCORE * x.elements
    x = max(read, key=lambda size: (not size.is_fed, size.elements))
    if op_type in ("Resize", "Upsample"):
        return x._replace(rows=4 * x.rows), 0
    if op_type in _CHANGES_WIDTH:
        return x._replace(is_whole=x.is_fed), 0
    return x._replace(rows=batch if op_type.startswith("Global") else x.rows / strides), 0
