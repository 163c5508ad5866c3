"""A rule's example: a small model as text, and the options that it is optimized with.

    merge_clamps(opset=13, target="gpu")      the rule, with any of `Example`'s settings and shapeopt's options
    x: T[N, 8]                                an input. T is the example's element type, and N a dynamic size
    a = Max(x, -1.0)                          an operand that is no name is a constant, in numpy's words
    y = Clip(a, None, 0.5)                    the outputs are y, y2 and so on

A number with a decimal point has the type T, and a whole number is an int64. A dynamic size such as `H9` is usually 9.
"""

import ast
import itertools
import math
import re
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

FOLDER = Path(__file__).parent / "examples"


@dataclass
class Input:
    name: str
    type: str
    shape: list[int | str]

    def __str__(self):
        return f"{self.name}: {self.type}[{', '.join(map(str, self.shape)) or '()'}]"


@dataclass
class Node:
    """Its operands and attributes are Python expressions."""

    outputs: list[str]
    op: str
    operands: list[str]
    attributes: dict[str, str] = field(default_factory=dict)

    def __str__(self):
        arguments = [*self.operands, *(f"{name}={value}" for name, value in self.attributes.items())]
        return f"{', '.join(self.outputs)} = {self.op}({', '.join(arguments)})"


@dataclass
class Example:
    rule: str
    inputs: list[Input]
    nodes: list[Node]
    options: dict
    T: str = "float32"
    opset: int = 18
    tuned: int = 0
    """Which of the rule's alternatives is picked, from 1, as if `--tune` had found it faster."""
    tolerance: float = 0.0
    """For an operator whose kernel in onnxruntime is itself inexact. Nothing is put in front of it or behind it."""

    def __str__(self):
        settings = {f.name: getattr(self, f.name) for f in SETTINGS if getattr(self, f.name) != f.default}
        header = ", ".join(f"{name}={value!r}" for name, value in (settings | self.options).items())
        return "\n".join(map(str, [f"{self.rule}({header})", *self.inputs, *self.nodes]))

    @property
    def values(self):
        return [each.name for each in self.inputs] + [name for node in self.nodes for name in node.outputs]

    @property
    def outputs(self):
        return [name for name in self.values if re.fullmatch(r"y\d*", name)]

    def dtype(self, name):
        return np.dtype(self.T if name == "T" else name)

    @np.errstate(all="ignore")
    def model(self):
        """Raises onnx's errors if it is not valid."""
        words = vocabulary(self.T)
        names, nodes, constants = {*self.values}, [], []
        for node in self.nodes:
            operands = {i: _typed(eval(x, words), self.T) for i, x in enumerate(node.operands) if x not in names}
            attributes = {name: eval(value, words) for name, value in node.attributes.items()}
            attributes |= _as_attributes(node.op, operands, self.opset)
            inputs = [x if x in names else "" for x in node.operands]
            for i, value in operands.items():
                if value is not None:
                    inputs[i] = f"constant{len(constants)}"
                    constants.append(numpy_helper.from_array(value, inputs[i]))
            while inputs and not inputs[-1]:
                inputs.pop()
            nodes.append(helper.make_node(node.op, inputs, node.outputs, **attributes))
        inputs = [helper.make_tensor_value_info(x.name, _code(self.dtype(x.type)), x.shape) for x in self.inputs]
        outputs = list(map(helper.make_empty_tensor_value_info, self.outputs))
        graph = helper.make_graph(nodes, self.rule, inputs, outputs, constants)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        model.graph.ClearField("value_info")
        onnx.checker.check_model(model)
        return model

    def valid_model(self):
        """The model, or None."""
        try:
            return self.model()
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError):
            return None  # the last is numpy's, for a constant whose factors do not broadcast


SETTINGS = fields(Example)[4:]


def vocabulary(element_type="float32"):
    """The words of a constant or an attribute."""
    seeds = itertools.count(100)

    def trained(draw):
        return lambda *shape, seed=None: draw(np.random.default_rng(seed or next(seeds)), shape)

    types = ["int8", "uint8", "int32", "float16", "float32"]
    return {
        **{name: getattr(np, name) for name in [*types, "inf", "arange", "array", "full", "ones", "sqrt"]},
        **dict(TensorProto.DataType.items()),
        "T": _code(element_type),
        "graph": onnx.parser.parse_graph,
        "weights": trained(lambda rng, shape: rng.standard_normal(shape) / math.sqrt(math.prod(shape[1:]) or 1)),
        "positive": trained(lambda rng, shape: rng.uniform(0.5, 1.5, shape)),
        "fourier": _fourier_filters,
    }


def _fourier_filters(points):
    """The cosines and then the sines, under a window."""
    basis = np.fft.rfft(np.eye(points), axis=0) * np.hamming(points)
    return np.concatenate([basis.real, basis.imag])[:, None]


def _code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _typed(value, element_type):
    if value is None or (array := np.asarray(value)).dtype != np.float64:
        return value if value is None else array
    if np.dtype(element_type).kind != "f":
        array = np.nan_to_num(array).clip(-(2**62), 2**62).astype(np.int64)  # which wraps alike on every machine
    return array.astype(element_type)


def _as_attributes(op, constants, opset):
    """Takes out the constant operands that were attributes at `opset`, as a reduction's axes were."""
    then, now = onnx.defs.get_schema(op, opset), onnx.defs.get_schema(op)
    moved = {i: operand.name for i, operand in enumerate(now.inputs) if operand.name in then.attributes}
    return {name: constants.pop(i).tolist() for i, name in moved.items() if constants.get(i) is not None}


def parse(text):
    """The examples in a text."""
    found = []
    for line in ast.parse(text).body:
        match line:
            case ast.Expr(ast.Call(ast.Name(rule), [], keywords)):
                options = {each.arg: ast.literal_eval(each.value) for each in keywords}
                settings = {f.name: options.pop(f.name) for f in SETTINGS if f.name in options}
                found.append(Example(rule, [], [], options, **settings))
            case ast.AnnAssign(ast.Name(name), ast.Subscript(ast.Name(type), shape)):
                sizes = [int(size) if size.isdigit() else size for size in _items(shape)]
                found[-1].inputs.append(Input(name, type, sizes))
            case ast.Assign([outputs], ast.Call(ast.Name(op), operands, keywords)):
                attributes = {each.arg: ast.unparse(each.value) for each in keywords}
                found[-1].nodes.append(Node(_items(outputs), op, list(map(ast.unparse, operands)), attributes))
            case _:
                raise ValueError(f"line {line.lineno} is no rule, input or node: {ast.unparse(line)}")
    return found


def _items(expression):
    return list(map(ast.unparse, expression.elts if isinstance(expression, ast.Tuple) else [expression]))


@cache
def examples():
    """By the name of their rule. The rules page shows the first."""
    by_rule = {}
    for path in sorted(FOLDER.glob("*.txt")):
        for example in parse(path.read_text(encoding="utf-8")):
            by_rule.setdefault(example.rule, []).append(example)
    return by_rule
