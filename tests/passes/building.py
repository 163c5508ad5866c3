"""Small models for the tests of rules: one from a line of text, or one node at a time."""

import re

import numpy as np
from helpers import Rewrite, parse
from onnx import TensorProto, helper, numpy_helper, shape_inference

from shapeopt.ir.steps import Dialect
from shapeopt.rewrite.target import Target

END = 2**63 - 1
LITERAL = re.compile(r"\$(-?[\w.+-]+|\[[^\]]*\])")


class Unbound(Target):
    """It makes no promise, so it shows all that a rule can match."""

    name = "unbound"

    def dialect(self, opset, has_allowzero):
        return Dialect(opset, allowzero=opset >= 14)


def model(inputs, body, opset=18, **weights):
    """Outputs are the values named `y`, `y2` and so on. `$2` is an int64, `$2.0` a float and `$[1, 2]` a vector."""

    def literal(match):
        weights[name := f"literal{len(weights)}"] = _array(eval(match[1], {"inf": np.inf, "END": END}))
        return name

    body = LITERAL.sub(literal, body).replace(";", "\n")
    outputs = ", ".join(sorted(set(re.findall(r"\b(y\d*) =", body))))
    return _typed(parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **weights))


def portable(inputs, body, opset=18, weights=None, **options):
    return Rewrite(model(inputs, body, opset, **weights or {}), **{"target": "portable"} | options)


def _array(values):
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype == np.float64 and not hasattr(values, "dtype") else array


def _typed(untyped):
    """With the types of its outputs filled in."""
    for output in untyped.graph.output:
        output.ClearField("type")
    typed = shape_inference.infer_shapes(untyped)
    typed.graph.ClearField("value_info")
    return typed


class Builder:
    """Operands that are not names become constants."""

    def __init__(self, opset=18):
        self.opset, self.inputs, self.nodes, self.weights = opset, [], [], []

    def input(self, shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name := f"x{len(self.inputs)}", dtype, shape))
        return name

    def __call__(self, op_type, *operands, **attrs):
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(op_type, names, [name := f"t{len(self.nodes)}"], **attrs))
        return name

    def _constant(self, values):
        self.weights.append(numpy_helper.from_array(_array(values), name := f"c{len(self.weights)}"))
        return name

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "g", self.inputs, results, self.weights)
        return _typed(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)]))
