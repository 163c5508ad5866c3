"""The inputs that an example and its result are compared on. They follow from the example's text alone."""

import re
import zlib

import numpy as np

FLOATS = {
    "ordinary values": lambda rng, shape: rng.standard_normal(shape),
    "zeros": lambda rng, shape: np.zeros(shape),
    "small whole numbers": lambda rng, shape: rng.integers(-3, 4, shape),
    "mostly zeros": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.1),
    "large values": lambda rng, shape: 30 * rng.standard_normal(shape),
}
NOT_FINITE = {"NaN and infinities": lambda rng, shape: rng.choice([np.nan, np.inf, -np.inf, -1, 0, 0.5, 2], shape)}


def usual_sizes(example):
    names = dict.fromkeys(size for each in example.inputs for size in each.shape if isinstance(size, str))
    return {name: int(re.sub(r".*\D", "", name) or 2 + i) for i, name in enumerate(names)}


def feeds(example):
    """By a description. Each kind of values comes at the usual sizes, and ordinary ones at other sizes too."""
    rng = np.random.default_rng(zlib.crc32(str(example).encode()))
    usual = usual_sizes(example)
    kinds = FLOATS | (NOT_FINITE if example.options.get("exact") else {})
    others = [usual | {name: size} for name in usual for size in (0, 1)] + [{n: s + 3 for n, s in usual.items()}]
    plans = [(kind, usual) for kind in kinds] + [("ordinary values", sizes) for sizes in others if sizes != usual]
    return {
        f"{kind} at {sizes}" if sizes else kind: {
            each.name: _values(rng, kinds, kind, example.dtype(each.type), [sizes.get(s, s) for s in each.shape])
            for each in example.inputs
        }
        for kind, sizes in plans
    }


def _values(rng, kinds, kind, dtype, shape):
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < {"zeros": 0, "mostly zeros": 0.1}.get(kind, 0.7))
    if dtype.kind != "f" and kind not in ("zeros", "small whole numbers", "mostly zeros"):
        return np.asarray(rng.integers(*(-200, 200) if kind == "large values" else (0, 4), shape)).astype(dtype)
    return np.asarray(kinds[kind](rng, shape)).astype(dtype)
