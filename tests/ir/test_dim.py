"""Whatever is said of a Dim holds of the integers that it stands for."""

import operator
from typing import NamedTuple

from ir.sizes import SYMBOLS, evaluate, m, n, p, q, seeded

from shapeopt.ir import dim


class Sampled(NamedTuple):
    """A Dim, and in plain integers its value at each of some points. None where a model would have failed."""

    dim: dim.Dim
    values: list


def broadcast(a, b):
    return None if min(a, b) < 0 or (a != b and 1 not in (a, b)) else a if b == 1 else b


def random_points(rng):
    lowest = [{symbol: max(symbol.low, size) for symbol in SYMBOLS} for size in (0, 1, 2, 3, 7)]
    return lowest + [{s: s.low + rng.choice((0, 0, 1, 1, 2, 3, 5, 12, 131)) for s in SYMBOLS} for _ in range(6)]


def constant(value, points):
    return Sampled(value, [value] * len(points))


def combine(symbolic, plain, a, b):
    values = [None if None in (x, y) else plain(x, y) for x, y in zip(a.values, b.values)]
    return Sampled(symbolic(a.dim, b.dim), values)


def at_least(bound, a, points):
    return combine(dim.maximum, max, a, constant(bound, points))


def random_dim(rng, points, depth=3):
    if depth == 0 or rng.randrange(6) == 0:
        symbol = rng.choice((None, *SYMBOLS))
        return (
            Sampled(dim.symbol(symbol), [at[symbol] for at in points])
            if symbol
            else constant(rng.randint(-4, 9), points)
        )
    a, kind = random_dim(rng, points, depth - 1), rng.randrange(10)
    if kind < 3:
        by = constant(rng.choice((2, 3, 4, 6, 8)), points)
        op = (operator.floordiv, operator.mod, operator.mul)[kind]
        return combine(op, op, a, by)
    b = random_dim(rng, points, depth - 1)
    if kind == 3:
        return combine(operator.floordiv, operator.floordiv, at_least(0, a, points), at_least(1, b, points))
    if kind == 4:
        return combine(dim.broadcast, broadcast, at_least(0, a, points), at_least(0, b, points))
    pairs = [(op, op) for op in (operator.add, operator.sub, operator.mul)] + [(dim.minimum, min), (dim.maximum, max)]
    return combine(*pairs[kind - 5], a, b)


def samples(points, *sampled):
    return [(at, *values) for at, *values in zip(points, *(each.values for each in sampled)) if None not in values]


@seeded(250)
def test_arithmetic_and_bounds(rng):
    points = random_points(rng)
    a = random_dim(rng, points)
    for at, value in samples(points, a):
        assert evaluate(a.dim, at) == value, (a.dim, at)
        assert dim.low(a.dim) <= value <= dim.high(a.dim), (a.dim, at)


@seeded(200)
def test_what_is_proven_holds(rng):
    points = random_points(rng)
    a, b = random_dim(rng, points, rng.randint(1, 3)), random_dim(rng, points, 2)
    quotient = dim.divide(a.dim, b.dim)
    for at, x, y in samples(points, a, b):
        assert not dim.at_most(a.dim, b.dim + (x - y - 1)), (a.dim, b.dim, at)
        assert not dim.at_most(b.dim + (x - y + 1), a.dim), (a.dim, b.dim, at)
        assert quotient is None or evaluate(quotient, at) * y == x


@seeded(100)
def test_long_division_and_cancelling(rng):
    points = random_points(rng)
    a, b = random_dim(rng, points, 2), random_dim(rng, points, 2)
    if b.dim != 0:
        quotient, remainder = dim.long_division(a.dim, b.dim)
        assert quotient * b.dim + remainder == a.dim
        assert dim.divide(a.dim * b.dim, b.dim) == a.dim
        top, bottom = dim.cancel(a.dim, b.dim)
        assert top * b.dim == bottom * a.dim and bottom != 0


@seeded(100)
def test_substitution(rng):
    points = random_points(rng)
    a = random_dim(rng, points)
    for at, value in samples(points, a):
        assert dim.substitute(a.dim, at.get) == value, (a.dim, at)
    replacements = {symbol: at_least(symbol.low, random_dim(rng, points, 1), points) for symbol in SYMBOLS}
    inner = [dict(zip(SYMBOLS, values)) for _, *values in samples(points, *replacements.values())]
    outer = [at for at, *_ in samples(points, *replacements.values())]
    b = random_dim(rng, inner, 2)
    replaced = dim.substitute(b.dim, lambda symbol: replacements[symbol].dim)
    for at, value in samples(outer, b):
        assert evaluate(replaced, at) == value, (b.dim, replaced, at)


def test_equal_sizes_are_one_object():
    assert (n + 1) * (n - 1) is n * n - 1
    assert (6 * n + 4) // 2 is 3 * n + 2
    assert n // 2 // 3 is n // 6
    assert (n * m * 4) // (2 * m) is 2 * n
    assert dim.minimum(n - 1, 0) is dim.minimum(n, 1) - 1
    assert dim.minimum(2 * n, 2) // 2 is dim.minimum(n, 1)
    assert dim.broadcast(dim.broadcast(n, m), n) is dim.broadcast(m, n)
    assert (4 * n) % 2 == 0 and n - n == 0


def test_proofs_that_rules_rely_on():
    assert dim.at_most(n // 2, n) and dim.at_most(n % 4, 3) and dim.at_most(n, n * p)
    assert dim.at_most(dim.minimum(n, m), dim.maximum(n, 2))
    assert not dim.at_most(n, n * m) and not dim.at_most(n, dim.broadcast(n, m))
    assert dim.broadcast(n, q) is q and dim.broadcast(n, 5) == 5


def test_a_multiple_is_never_widened_by_its_factor():
    assert dim.broadcast(n * m, m) == n * m
    assert dim.broadcast(n * n * m, n * m) == n * m
    assert dim.atom_of(dim.broadcast(n * m, n * p)) and dim.atom_of(dim.broadcast(n + m, m))


def test_a_size_divides_what_it_broadcasts_to():
    wide = dim.broadcast(p, m)
    assert wide * n // p == wide // p * n
    assert dim.atom_of(wide * n // q)


@seeded(200)
def test_sizes_that_are_one_together(rng):
    points = random_points(rng)
    a, b = (at_least(0, random_dim(rng, points, 1), points) for _ in range(2))
    same = rng.choice((operator.mul, min))
    b = combine(dim.minimum if same is min else same, same, a, b)
    for at, x, y in samples(points, a, b) if dim.are_one_together(a.dim, b.dim) else ():
        assert (x == 1) == (y == 1), (a.dim, b.dim, at)
