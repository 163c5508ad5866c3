"""Random clean-ups in every type and opset are exact, at sizes 0 and 1 and on NaN and infinities."""

import random

import numpy as np
import pytest
from helpers import Rewrite, run
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph, NotImplemented, RuntimeException
from passes.building import END, Builder

DTYPES = [np.dtype(name) for name in ("float32", "float32", "float64", "float16", "int64", "int32", "uint8", "int8")]


class Grower:
    """Each step takes a value of shape [N, width] and gives another, with its width."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.op, self.dtype = Builder(self.rng.choice([7, 9, 10, 11, 12, 13, 16, 18, 21, 25])), self.rng.choice(DTYPES)
        self.type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.values = [(self.op.input(["N", 4], self.type), 4)]

    def grow(self):
        steps = [self.unary, self.number, self.number, self.clip, self.cast, self.where, self.pair]
        steps += [self.gather, self.slice, self.concat, self.pad, self.extreme]
        steps = self.rng.sample(steps, 3)  # few kinds, so that they meet their own
        for _ in range(self.rng.randint(2, 6)):
            self.values.append(self.rng.choice(steps)(*self.rng.choice(self.values[-2:] + self.values[-1:] * 4)))
        return self.op.model(self.values[-1][0])

    def feeds(self):
        special = [np.nan, np.inf, -np.inf] if self.dtype.kind == "f" else [100, 127, -128]
        values = np.array([[-3, 0, 1, 7], [*special, 2], [5, -1, 2, -2]]).astype(self.dtype)
        return [{"x0": values[:rows]} for rows in (3, 1, 0)]

    def constant(self, *shape):
        choices = [0, 0, 1, 1, 2, 4] + [-1] * (self.dtype.kind != "u") + [np.inf, -np.inf] * (self.dtype.kind == "f")
        return np.full(shape, self.rng.choice(choices), self.dtype)

    def since(self, opset, op_type, x, operands, **attrs):
        """`operands` are inputs from `opset`, and attributes before."""
        if self.op.opset >= opset:
            return self.op(op_type, x, *operands.values(), **attrs)
        return self.op(op_type, x, **{name: np.asarray(v).tolist() for name, v in operands.items()}, **attrs)

    def like(self, width):
        return self.rng.choice([x for x, theirs in self.values if theirs == width])

    def unary(self, x, width):
        return self.op(self.rng.choice(["Neg", "Neg", "Abs", "Relu"]), x), width

    def number(self, x, width):
        op_types = ["Add", "Sub", "Mul"] + ["Max", "Min"] * (self.op.opset > 7)
        operands = [x, self.constant(*self.rng.choice([(), (1, 1), (1, width)]))]
        return self.op(self.rng.choice(op_types), *self.rng.sample(operands, 2)), width

    def clip(self, x, width):
        names = ["min", "max"][: self.rng.randint(1, 2)]
        return self.since(11, "Clip", x, {name: self.constant() for name in names}), width

    def cast(self, x, width):
        between = self.rng.choice([d for d in DTYPES if d.kind == "f" or self.dtype.kind != "f"] + [np.dtype(bool)])
        return self.op("Cast", self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(between)), to=self.type), width

    def where(self, x, width):
        test = self.op("Less", self.like(width), np.ones((), self.dtype))
        return self.op("Where", self.rng.choice([test, self.op("Not", test)]), x, self.like(width)), width

    def pair(self, x, width):
        return self.op(self.rng.choice(["Add", "Sub", "Mul", "Max"]), x, self.like(width)), width

    def gather(self, x, width):
        indices = [self.rng.randrange(-width, width) for _ in range(self.rng.randint(1, 5))]
        return self.op("Gather", x, indices, axis=1), len(indices)

    def slice(self, x, width):
        start, end = sorted(self.rng.sample(range(width + 1), 2))
        bounds = {"starts": [start], "ends": [END if end == width else end], "axes": [1]}
        return self.since(10, "Slice", x, bounds), end - start

    def concat(self, x, width):
        other, theirs = self.rng.choice(self.values)
        return self.op("Concat", *self.rng.sample([x, other], 2), axis=1), width + theirs

    def pad(self, x, width):
        before, after = self.rng.randint(0, 2), self.rng.randint(0, 2)
        operands = {"pads": [0, before, 0, after], "value": np.array(self.rng.choice([0, 0, 1]), self.dtype)}
        return self.since(11, "Pad", x, operands), width + before + after

    def extreme(self, x, width):
        # onnxruntime's reductions disagree with each other on NaN.
        return (x, width) if self.dtype.kind == "f" else (self.since(18, "ReduceMax", x, {"axes": [1]}), 1)


def made_runnable(seed):
    """The first model from this seed on whose operators exist for its type and opset."""
    for attempt in range(seed * 100, seed * 100 + 100):
        grower = Grower(attempt)
        model = grower.grow()
        try:
            run(model, grower.feeds()[0])
        except (Fail, InvalidGraph, NotImplemented, RuntimeException):
            continue
        return model, grower.feeds()
    raise AssertionError(seed)


@pytest.mark.parametrize("first", range(0, 200, 10))
def test_clean_ups_are_exact(first):
    cases = map(made_runnable, range(first, first + 10))
    done = [Rewrite(model, feeds=feeds, tolerance=0, exact=True, target="portable") for model, feeds in cases]
    assert sum(bool(each.fired) for each in done) >= 5
