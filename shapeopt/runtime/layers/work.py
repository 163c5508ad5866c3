"""The least that a node has to do, from the shapes that it ran at."""

import math
import re
from collections.abc import Sequence

from onnx import NodeProto

from shapeopt.runtime.dataflow import attribute
from shapeopt.runtime.stopwatch import Signature, TensorType

_VIEWS = {"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
_READ_A_PART = {"EmbedLayerNormalization", "Gather", "GatherBlockQuantized", "GatherElements", "GatherND", "Slice"}


def multiplications(node: NodeProto, shapes: Signature) -> int:
    """Of a convolution or a matrix product, also inside a larger operator. Any other node counts none."""
    if len(shapes.inputs) < 2 or not shapes.outputs:
        return 0
    (x, w, *others), y = shapes.inputs, shapes.outputs[0]
    match node.op_type:
        case "Conv" | "ConvInteger" | "DeformConv" | "FusedConv":
            return y.size * math.prod(w.shape[1:])
        case "QLinearConv":
            return y.size * math.prod(others[1].shape[1:])
        case "ConvTranspose":
            return x.size * math.prod(w.shape[1:])
        case "LSTM" | "GRU" | "RNN" | "DynamicQuantizeLSTM":
            return math.prod(x.shape[:2]) * (w.size + others[0].size)
        case "Einsum" if not others:
            terms = attribute(node, "equation").decode().replace(" ", "").partition("->")[0].split(",")
            return _einsum_steps(terms, [x.shape, w.shape])
        case "Attention" | "QAttention" if len(w.shape) == 2:  # it projects its input too
            return x.size * w.shape[1] + 2 * y.size * x.shape[1]
        case "Attention" | "MultiHeadAttention" | "GroupQueryAttention":
            keys = shapes.outputs[1] if len(shapes.outputs) > 1 else w
            return 2 * y.size * math.prod(keys.shape[-2:-1])
        case name if re.search("MatMul|Gemm", name):
            return y.size * x.shape[-2 if attribute(node, "transA") and len(x.shape) > 1 else -1]
    return 0


def _einsum_steps(terms: Sequence[str], shapes: Sequence[Sequence[int]]) -> int:
    """One for each combination of the letters, and of the axes that an ellipsis stands for."""
    sizes: dict[str | int, int] = {}
    for term, shape in zip(terms, shapes):
        head, _, tail = term.partition("...")
        labels: list[str | int] = [*head, *range(len(head) + len(tail) - len(shape), 0), *tail]
        sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(labels, shape)}
    return math.prod(sizes.values())


def bytes_moved(operator: str, shapes: Signature) -> int:
    read, written = total_bytes(shapes.inputs), total_bytes(shapes.outputs)
    if operator in _VIEWS:
        return 0
    return written + (min(read, written) if operator in _READ_A_PART else read)


def total_bytes(types: Sequence[TensorType]) -> int:
    return sum(each.size * _bits(each.element) // 8 for each in types)


def _bits(element: str) -> int:
    width = re.search(r"\d+", element)
    return int(width[0]) if width else {"double": 64, "bool": 8}.get(element, 32)
