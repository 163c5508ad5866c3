"""Small graphs and rules, made without ONNX."""

import numpy as np

from shapeopt.ir.args import Type
from shapeopt.ir.operators import operators
from shapeopt.ir.steps import Dialect
from shapeopt.ir.uop import Arena


def new_input(*shape, opset=18):
    """A float32 parameter in an arena of its own."""
    arena = Arena(Dialect(opset, allowzero=False), lambda _: None)
    return arena.param(Type(np.dtype(np.float32), shape))


def names(values):
    return [name for u in values for name in operators(u)]
