"""Seeded graphs of views, elementwise operators, reductions and products, with forks and dynamic sizes."""

import math
import random

import numpy as np
import pytest
from helpers import Rewrite, parse, rand

from shapeopt.rewrite.cost import cost

SIZES = {"N": 7, "T": 11}  # primes that no static size is, so that a shape tells which axes are dynamic


class Builder:
    def __init__(self, seed):
        self.rng, self.lines, self.weights = random.Random(seed), [], {}
        self.input = self.rng.choice([(7, 4, 6), (7, 11, 12), (2, 3, 4, 8), (7, 16, 2, 2), (1, 11, 4, 6)])
        self.values = {"x": self.input}

    def constant(self, values):
        self.weights[name := f"c{len(self.weights)}"] = np.asarray(values)
        return name

    def add(self, call, shape):
        self.values[name := f"v{len(self.values)}"] = tuple(shape)
        self.lines.append(f"{name} = {call}")
        return name

    def step(self):
        x = self.rng.choice(list(self.values)[-3:])
        moves = (self.transpose,) * 4 + (self.reshape,) * 3 + (self.binary,) * 3 + (self.unary, self.scale, self.reduce)
        self.rng.choice((*moves, self.matmul, self.softmax, self.join, self.cut, self.repeat))(x, self.values[x])

    def static_axis(self, shape):
        axes = [axis for axis, size in enumerate(shape) if size % 7 and size % 11]
        return self.rng.choice(axes) if axes else None

    def transpose(self, x, shape):
        perm = self.rng.sample(range(len(shape)), len(shape))
        return self.add(f"Transpose<perm = {perm}>({x})", [shape[axis] for axis in perm])

    def reshape(self, x, shape):
        axis = self.rng.randrange(len(shape))
        if shape[axis] % 2 == 0 and len(shape) < 5:
            new, pieces, end = [2, shape[axis] // 2], [2, -1], axis + 1
        else:
            new, pieces, end = [math.prod(shape[axis : axis + 2])], [-1], axis + 2
        before, after = (self.add_sizes(x, span) for span in (f"end = {axis}", f"start = {end}"))
        self.lines.append(f"s{len(self.lines)} = Concat<axis = 0>({before}, {self.constant(pieces)}, {after})")
        self.add(f"Reshape({x}, s{len(self.lines) - 1})", [*shape[:axis], *new, *shape[end:]])

    def add_sizes(self, x, span):
        self.lines.append(f"{(name := f's{len(self.lines)}')} = Shape<{span}>({x})")
        return name

    def unary(self, x, shape):
        self.add(f"{self.rng.choice(['Tanh', 'Relu', 'Neg', 'Sigmoid'])}({x})", shape)

    def binary(self, x, shape):
        def fits(other):
            return len(other) <= len(shape) and all(n in (1, m) for n, m in zip(other[::-1], shape[::-1]))

        other = self.rng.choice([name for name, other in self.values.items() if fits(other)])
        self.add(f"{self.rng.choice(['Add', 'Mul', 'Max'])}({x}, {other})", shape)

    def scale(self, x, shape):
        sizes = [size if size % 7 and size % 11 and self.rng.random() < 0.5 else 1 for size in shape]
        self.add(f"{self.rng.choice(['Add', 'Mul'])}({x}, {self.constant(rand(*sizes, seed=len(self.lines)))})", shape)

    def reduce(self, x, shape):
        axes = self.rng.sample(range(len(shape)), self.rng.randint(1, min(2, len(shape))))
        keep = len(axes) == len(shape) or self.rng.random() < 0.6
        sizes = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
        kind = self.rng.choice(["Sum", "Mean", "Max", "L2"])
        self.add(f"Reduce{kind}<keepdims = {int(keep)}>({x}, {self.constant(axes)})", sizes)

    def matmul(self, x, shape):
        if shape[-1] % 7 and shape[-1] % 11:
            self.add(f"MatMul({x}, {self.constant(rand(shape[-1], 6) / 3)})", [*shape[:-1], 6])
        elif len(shape) > 1:
            perm = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            other = self.add(f"Transpose<perm = {perm}>({x})", [shape[axis] for axis in perm])
            self.add(f"MatMul({x}, {other})", [*shape[:-1], shape[-2]])

    def softmax(self, x, shape):
        self.add(f"Softmax<axis = {self.rng.randrange(len(shape))}>({x})", shape)

    def join(self, x, shape):
        axis, other = self.rng.randrange(len(shape)), self.rng.choice([n for n, s in self.values.items() if s == shape])
        self.add(f"Concat<axis = {axis}>({x}, {other})", [n * (1 + (a == axis)) for a, n in enumerate(shape)])

    def cut(self, x, shape):
        if (axis := self.static_axis(shape)) is not None and shape[axis] % 2 == 0:
            half, start = shape[axis] // 2, self.rng.randrange(2)
            strided = self.rng.random() < 0.5
            bounds = (start, shape[axis], axis, 2) if strided else (start * half, (start + 1) * half, axis, 1)
            operands = ", ".join(self.constant([bound]) for bound in bounds)
            self.add(f"Slice({x}, {operands})", [half if a == axis else n for a, n in enumerate(shape)])

    def repeat(self, x, shape):
        target = [3 if size == 1 else 1 for size in shape]
        self.add(f"Expand({x}, {self.constant(target)})", [n * t for n, t in zip(shape, target)])


def random_model(seed):
    builder = Builder(seed)
    while len(builder.values) < 6 + seed % 9:
        builder.step()
    names = {size: name for name, size in SIZES.items()}
    shape = ", ".join(names.get(size, str(size)) for size in builder.input)
    last = list(builder.values)[-1]
    results = dict.fromkeys([last, builder.rng.choice([last, *list(builder.values)[1:]])])
    outputs = ", ".join(f"float[{', '.join('?' * len(builder.values[name]))}] {name}" for name in results)
    return parse(f"g (float[{shape}] x) => ({outputs}) {{ {' '.join(builder.lines)} }}", **builder.weights)


@pytest.mark.parametrize("seed", range(120))
def test_random_graphs_agree_and_cost_no_more(seed):
    sizes = [SIZES, {"N": 1, "T": 1}, {"N": 2, "T": 3}]
    done = Rewrite(random_model(seed), sizes=sizes, target="portable")
    assert done.fired
    assert sum(map(cost, done.result.after.order)) <= sum(map(cost, done.result.before.order))
