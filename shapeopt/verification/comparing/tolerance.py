"""How far rounding alone may move each tensor of a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from shapeopt.runtime.dataflow import MOVES, Dataflow, operands
from shapeopt.runtime.settings import VerifySettings

FLOAT32 = 1e-4
_MOST_WHOLE = 1 << 16  # larger floats are often whole by chance
_WEIGHT = 2e-7  # a dequantized constant is one product
_NARROW: dict[int, float] = {TensorProto.FLOAT16: 2e-2, TensorProto.BFLOAT16: 1e-1}
_SQUASHING = {"Sigmoid", "HardSigmoid"}  # computed as 0.5 + x, so a result near 0 has the absolute error of a half
_PICKS = MOVES | {"Compress", "GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "TopK"}
_SATURATING = _SQUASHING | {"Erf", "Exp", "Softmax", "Tanh"}
_SQUASHING_ERROR = 5e-7


@dataclass(frozen=True)
class Tolerance:
    rtol: float = FLOAT32
    atol: float = 0.0
    most_noise: float = 0.0
    """The share of the largest value that the original's own noise may excuse."""


class Tolerances:
    """A tensor is as exact as the narrowest type that it was computed through."""

    def __init__(self, flow: Dataflow, settings: VerifySettings) -> None:
        self._flow, self._settings = flow, settings
        self._rtol = {v.name: _NARROW.get(v.type.tensor_type.elem_type, 0.0) for v in flow.graph.input}
        self._rtol |= {name: _NARROW.get(tensor.data_type, 0.0) for name, tensor in flow.initializers.items()}
        self._scores: set[str] = set()  # squashed values, picked or multiplied together
        self._saturating: set[str] = set()
        for node in flow.graph.node:
            scores = [name in self._scores for name in node.input]
            if node.op_type in _SQUASHING or (any(scores) if node.op_type in _PICKS else _is_product(node, scores)):
                self._scores.update(node.output)
            if node.op_type in _SATURATING or not self._saturating.isdisjoint(node.input):
                self._saturating.update(node.output)
            rtol = max([self._made(node), *(self._rtol.get(name, 0.0) for name in operands(node))])
            stored = node.op_type == "Cast" and node.input[0] in flow.initializers  # a narrow weight is still exact
            self._rtol |= dict.fromkeys(node.output, self._made(node) if stored else rtol)

    @property
    def narrow(self) -> bool:
        return any(self._rtol.get(value.name) for value in self._flow.graph.output)

    def of(self, names: Sequence[str], most_noise: float = 0.0) -> Tolerance:
        """For values that have been in each of these tensors."""
        rtol = max(self._rtol.get(n) or (_WEIGHT if self._flow.is_quantized_weight(n) else FLOAT32) for n in names)
        atol = 0.0 if self._scores.isdisjoint(names) else _SQUASHING_ERROR
        chosen = self._settings
        rtol, atol = rtol if chosen.rtol is None else chosen.rtol, atol if chosen.atol is None else chosen.atol
        return Tolerance(rtol, atol, most_noise)

    def is_exact(self, name: str, value: object) -> bool:
        """Does the tensor hold whole numbers by construction, and not by chance or because its scores saturate?"""
        if self._rtol.get(name) or name in self._saturating or not isinstance(value, np.ndarray):
            return False
        return value.dtype.kind == "f" and bool(((value == np.round(value)) & (np.abs(value) < _MOST_WHOLE)).all())

    @staticmethod
    def _made(node: NodeProto) -> float:
        types = (a.i if a.name in ("to", "dtype") else a.t.data_type for a in node.attribute)
        return max((_NARROW.get(code, 0.0) for code in types), default=0.0)


def _is_product(node: NodeProto, factors: list[bool]) -> bool:
    return node.op_type == "Mul" and all(factors)
