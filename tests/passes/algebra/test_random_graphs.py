"""Random graphs of scales, shifts, clamps, casts, norms, products and views, with forks, keep their results."""

import math
import random

import numpy as np
import pytest
from helpers import Rewrite
from onnx import TensorProto
from passes.building import Builder


class Grower:
    """Each step takes a value and its shape, whose first axis is a dynamic batch, and gives another."""

    def __init__(self, seed):
        self.rng, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.op = Builder(self.rng.choice([11, 13, 17, 18, 21, 23]))
        shape = (0, *(self.rng.choice([1, 2, 4, 4, 6]) for _ in range(self.rng.randint(1, 3))))
        self.values = [(self.op.input(["N", *shape[1:]]), shape)]

    def grow(self):
        steps = [self.line] * 6 + [self.clamp, self.cast, self.norm, self.matmul, self.view, self.view, self.join]
        steps += [self.conv, self.conv, self.gemm, self.average, self.attend]
        for _ in range(self.rng.randint(3, 10)):
            x, shape = self.values[-1] if self.rng.random() < 0.85 else self.rng.choice(self.values)
            self.values.append(self.rng.choice(steps)(x, shape) or (x, shape))
        outputs = [self.values[-1][0], *(x for x, _ in self.values if self.rng.random() < 0.1)]
        return self.op.model(*(self.op("Identity", x) for x in outputs))

    def weights(self, *shape):
        """Of either sign, and not near 0."""
        return np.asarray(self.noise.uniform(0.5, 1.5, shape) * self.noise.choice([-1, 1, 1], shape), np.float32)

    def line(self, x, shape):
        sizes = [size if size and self.rng.random() < 0.35 else 1 for size in shape]
        constant = self.weights(*sizes[self.rng.randint(0, len(shape)) :])
        op_type = self.rng.choice(["Mul", "Mul", "Add", "Add", "Sub", "Div", "Neg"])
        operands = (constant, x) if op_type != "Div" and self.rng.random() < 0.3 else (x, constant)
        return self.op(op_type, *([x] if op_type == "Neg" else operands)), shape

    def clamp(self, x, shape):
        low, high = self.rng.choice([-1.0, 0.0]), self.rng.choice([1.0, 6.0])
        choices = [("Relu",), ("LeakyRelu",), ("Clip", low, high), ("Clip", low), ("Max", low), ("Min", high)]
        op_type, *bounds = self.rng.choice(choices)
        return self.op(op_type, x, *bounds), shape

    def cast(self, x, shape):
        wide = self.op("Cast", x, to=TensorProto.DOUBLE)
        return self.op("Cast", self.op("Mul", wide, np.float64(self.rng.choice([1, 3]))), to=TensorProto.FLOAT), shape

    def norm(self, x, shape):
        scale, shift, mean, variance = self.weights(4, shape[1])
        if self.rng.random() < 0.4:
            return self.op("BatchNormalization", x, scale, shift, mean, abs(variance)), shape
        if len(shape) > 2 and self.rng.random() < 0.4:
            return self.op("InstanceNormalization", x, scale, shift, epsilon=0.5), shape
        axis = self.rng.randrange(1, len(shape))
        parameters = list(self.weights(self.rng.randint(1, 2), *shape[axis:]))
        return self.op.opset >= 17 and (self.op("LayerNormalization", x, *parameters, axis=axis, epsilon=0.5), shape)

    def matmul(self, x, shape):
        width = self.rng.choice([1, 4, shape[-1]])
        return self.op("MatMul", x, self.weights(shape[-1], width)), (*shape[:-1], width)

    def gemm(self, x, shape):
        depth, flipped = math.prod(shape[1:]), self.rng.randint(0, 1)
        operands = [self.weights(*(depth, 4)[:: -1 if flipped else 1]), self.weights(self.rng.choice([1, 4]))]
        scales = {name: self.rng.choice([1.0, 1.0, 0.5]) for name in ("alpha", "beta")}
        flat = self.op("Flatten", x)
        return self.op("Gemm", flat, *operands[: self.rng.randint(1, 2)], transB=flipped, **scales), (0, 4)

    def conv(self, x, shape):
        if not (rank := len(shape) - 2):
            return None
        group = self.rng.choice([n for n in (1, 2, shape[1]) if shape[1] % n == 0])
        each, kernel, pad = self.rng.randint(1, 2), min(self.rng.randint(1, 2), *shape[2:]), self.rng.randint(0, 1)
        bias = [self.weights(group * each)] * self.rng.randint(0, 1)
        if self.rng.random() < 0.3:
            filters = self.weights(shape[1], each, *[kernel] * rank)
            sizes = [size + kernel - 1 for size in shape[2:]]
            return self.op("ConvTranspose", x, filters, *bias, group=group), (0, group * each, *sizes)
        filters = self.weights(group * each, shape[1] // group, *[kernel] * rank)
        sizes, pads = [size + 2 * pad - kernel + 1 for size in shape[2:]], [pad] * 2 * rank
        if self.rng.random() < 0.3:
            x, pads = self.op("Pad", x, [0, 0, *pads[:rank]] * 2), [0] * 2 * rank
        return self.op("Conv", x, filters, *bias, group=group, pads=pads), (0, group * each, *sizes)

    def average(self, x, shape):
        if not (rank := len(shape) - 2):
            return None
        if self.rng.random() < 0.5:
            return self.op("GlobalAveragePool", x), (*shape[:2], *[1] * rank)
        pool = self.rng.choice(["AveragePool", "MaxPool"])
        return self.op(pool, x, kernel_shape=[3] * rank, pads=[1] * 2 * rank), shape

    def view(self, x, shape):
        choice, count = self.rng.random(), math.prod(shape[1:])
        if choice < 0.5:
            perm = [0, *self.rng.sample(range(1, len(shape)), len(shape) - 1)]
            return self.op("Transpose", x, perm=perm), tuple(shape[axis] for axis in perm)
        if choice < 0.65 and shape[-1] > 1:
            return self.op("Slice", x, [1], [shape[-1]], [-1]), (*shape[:-1], shape[-1] - 1)
        rows = self.rng.choice([n for n in range(1, count + 1) if count % n == 0])
        return self.op("Reshape", x, [0, rows, count // rows]), (0, rows, count // rows)

    def join(self, x, shape):
        other = self.rng.choice([value for value, theirs in self.values if theirs == shape])
        if self.rng.random() < 0.3:
            return self.op("Concat", x, other, axis=1), (0, 2 * shape[1], *shape[2:])
        return self.op(self.rng.choice(["Add", "Mul"]), x, other), shape

    def attend(self, x, shape):
        if len(shape) != 3:
            return None
        keys = self.op("Transpose", self.line(x, shape)[0], perm=[0, 2, 1])
        scores = self.op("Mul", self.op("MatMul", self.op("Tanh", x), keys), 0.125)
        return self.op("MatMul", self.op("Softmax", scores, axis=2), self.line(x, shape)[0]), shape


@pytest.mark.parametrize("seed", range(200))
def test_random_graphs_agree(seed):
    assert Rewrite(Grower(seed).grow(), [{"N": 3}, {"N": 1}], target=("portable", "cpu")[seed % 2]).fired
