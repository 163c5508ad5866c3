"""Symbols, and the value of a Dim in plain integers."""

from functools import reduce

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shapeopt.ir import dim
from shapeopt.ir.dim import Symbol

SYMBOLS = Symbol(0, "n", typical=2), Symbol(1, "m"), Symbol(2, "p", low=1), Symbol(3, "q", low=3)
n, m, p, q = map(dim.symbol, SYMBOLS)
ATOMS = {
    "floordiv": lambda a, b: a // (b + (b == 0)),
    "min": np.minimum,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def evaluate(d, bound):
    """`bound` gives each symbol a number or an array."""

    def atom(a):
        return bound[a.symbol] if a.symbol else ATOMS[a.kind](*(evaluate(arg, bound) for arg in a.args))

    return sum(reduce(lambda x, y: x * y, map(atom, atoms), c) for atoms, c in dim.terms(d))


def seeded(examples):
    """A property of a random generator: the same examples in every run, and a failure is shrunk."""
    quiet = settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: quiet(given(rng=st.randoms(use_true_random=False))(test))
