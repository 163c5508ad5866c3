"""Models and planted rules for the tests of the API, the command and the reports."""

import onnx
from helpers import parse, rand

from shapeopt.ir.ops import Op
from shapeopt.rewrite import stages
from shapeopt.rewrite.registry import RULES, Stage


def named(model):
    for node in model.graph.node:
        node.name = f"/net/{node.output[0]}"
    return model


def cluttered():
    """Four nodes, of which the two Transposes cancel."""
    text = """g (float[batch, 3, 20] x) => (float[batch, 3, 20] y) {
        there = Transpose <perm = [0, 2, 1]> (x)
        back = Transpose <perm = [0, 2, 1]> (there)
        product = MatMul (back, w)
        y = Sin (product)
    }"""
    return named(parse(text, w=rand(20, 20)))


def layers(count):
    """Each layer has two Transposes that cancel, and a Tanh."""
    layer = "a{0} = Transpose (x{0})  b{0} = Transpose (a{0})  x{1} = Tanh (b{0})"
    body = " ".join(layer.format(index, index + 1) for index in range(count))
    return named(parse(f"g (float[4, 8] x0) => (float[4, 8] x{count}) {{ {body} }}"))


def saved(model, path, **settings):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, format="protobuf", **settings)
    return path


def operators(model):
    return [node.op_type for node in model.graph.node]


def plant(monkeypatch, rule, root=Op.TANH, **flags):
    """Register `rule` for one test."""
    monkeypatch.setitem(RULES, rule.__name__, None)
    stage = Stage(stages.simplify.name)
    stage.rule(root, **flags)(rule)
    monkeypatch.setattr(stages.simplify, "local", [*stage.local, *stages.simplify.local])


def wrong_third_tanh(u):
    return u.src[0].apply(Op.SIGMOID) if u.name == "x3" else None
