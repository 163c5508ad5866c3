"""Random chains of arithmetic with extreme constants, fed at those constants, and their values in float64."""

import numpy as np
from helpers import run
from passes.building import Builder

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions

WIDTH = 8
PIXELS = 64  # the most by which an input is taken to vary
SENSITIVE = {"Log": np.log, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal, "Floor": np.floor, "Acos": np.arccos}
SENSITIVE |= {"Sin": np.sin, "Sign": np.sign}


def single(values):
    return np.asarray(values, np.float32).astype(np.float64)


class Chain:
    """Each step sees the value that it has at the centre of the feed, so that it can cancel just that."""

    def __init__(self, seed):
        self.rng, self.node, self.steps, self.gain, self.is_mixed = np.random.default_rng(seed), Builder(), [], 1, False
        rng, kinds = self.rng, [self.scale, self.shift, self.product]
        is_long = rng.random() < 0.08
        self.shape = (150, 200, WIDTH) if is_long else (6, 5, WIDTH)
        self.value, self.start = self.node.input(("H", "W", WIDTH) if is_long else self.shape), self.constant()
        self.centre = self.start
        for _ in range(rng.integers(0, 3) if is_long else rng.integers(2, 6)):
            rng.choice(kinds, p=[1, 0, 0] if is_long else [0.38, 0.42, 0.2])()
        if is_long or rng.random() < 0.1:
            self.reduce()
        if rng.random() < 0.5:
            name = str(rng.choice(list(SENSITIVE)))
            if name == "Reciprocal":  # the sign of a zero is not kept
                self.add("Abs", np.abs)
            self.add(name, SENSITIVE[name])

    def constant(self):
        exponent = self.rng.choice([self.rng.uniform(-9, 9), self.rng.uniform(-1, 3)], p=[0.35, 0.65])
        values = 10**exponent * self.rng.uniform(0.5, 1, self.rng.choice([1, WIDTH]))
        return single(np.ceil(values) if exponent > 0 and self.rng.random() < 0.4 else values)

    def add(self, op_type, function, *operands):
        self.value = self.node(op_type, self.value, *(np.float32(x) if x.dtype.kind == "f" else x for x in operands))
        self.steps.append(lambda x: function(x, *operands))
        with np.errstate(all="ignore"):
            self.centre = function(np.broadcast_to(self.centre, (1, 1, WIDTH)), *operands).reshape(-1)

    def scale(self):
        factor = self.constant() * self.rng.choice([-1, 1, 1])
        if self.rng.random() < 0.25:  # which does not round
            factor = 2 ** np.round(np.log2(abs(factor)))
        if self.rng.random() < 0.3:  # back to a whole number
            factor = single(np.where(abs(self.centre) > 1e-9, self.centre, 1).clip(-1e9, 1e9))
            self.add("Div", np.divide, factor)
            factor = 1 / factor
        else:
            self.add("Mul", np.multiply, factor)
        self.gain = self.gain * abs(factor)

    def shift(self):
        if self.rng.random() < 0.5 and abs(self.centre).max() < 1e9:
            self.add("Sub", np.subtract, single(self.centre))
        else:
            self.add("Add", np.add, self.constant() * self.rng.choice([1, 1e-3]))

    def product(self):
        trained = self.rng.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5
        differences = np.eye(WIDTH) - np.roll(np.eye(WIDTH), 1, 0)
        weights = [trained, abs(trained), differences, np.eye(WIDTH)][self.rng.integers(4)]
        size = self.constant()[0] if self.rng.random() < 0.3 else 1
        self.add("MatMul", np.matmul, single(weights * size))
        if self.rng.random() < 0.5:
            self.add("Add", np.add, single(self.rng.standard_normal(WIDTH)))
        self.gain, self.is_mixed = np.max(self.gain) * size, True

    def reduce(self):
        name, function = [("ReduceMean", np.mean), ("ReduceSum", np.sum)][self.rng.integers(2)]
        for axis in self.rng.permutation(2):
            self.add(name, lambda x, axes: function(x, tuple(axes), keepdims=True), np.array([axis]))

    def feed(self):
        """Half of the rows are at the centre. The others vary so much that the result varies by about 1."""
        spread = np.minimum(1 / self.gain, PIXELS)
        if not self.is_mixed and 0 < abs(self.centre).max() < 1:  # or as little as its last shift
            spread = spread * abs(self.centre).max()
        noise = self.rng.standard_normal(self.shape) * (np.arange(self.shape[0]) % 2)[:, None, None]
        return np.float32(self.start + spread * noise * (self.shape[0] < 100))

    def exact(self, x):
        x = x.astype(np.float64)
        with np.errstate(all="ignore"):
            for step in self.steps:
                x = step(x)
        return x


def error(actual, exact):
    """The largest. A NaN or an infinity where there should be none is as large as any."""
    with np.errstate(all="ignore"):
        exact_single = single(exact)
        is_same = (actual == exact_single) | (np.isnan(actual) & np.isnan(exact))
        errors = np.where(is_same & ~np.isfinite(exact_single), 0, abs(actual - exact))
    return np.where(np.isnan(errors), np.inf, errors).max()


def fault(seed):
    """How the optimized chain rounds worse than 16 times the original plus one rounding, if it does."""
    chain = Chain(seed)
    original, x = chain.node.model(chain.value), chain.feed()
    result = pipeline.rewrite(load(original), RewriteOptions())
    if not result.trace.firings:
        return None
    exact = chain.exact(x)
    before, after = (error(run(model, {"x0": x})[0], exact) for model in (original, result.model.to_proto()))
    rounding = np.finfo(np.float32).eps * abs(exact[np.isfinite(exact)]).max(initial=0)
    if after <= 16 * before + rounding:
        return None
    return f"{seed}: {after:.2g} for {before:.2g}, after {[firing.rule for firing in result.trace.firings]}"
