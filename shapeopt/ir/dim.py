"""Sizes: an int, or a canonical polynomial over atoms that are never negative.

Polynomials are interned, so `a == b` means "provably equal" and `a != b` means only "not proven equal".
`max` and `mod` are written with `min` and `//`, which makes divisibility visible in the coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

Kind = Literal["symbol", "floordiv", "min", "broadcast"]

LARGEST = 2**62
LONGEST_KEY = 400
PROOF_DEPTH = 4
PROOF_TERMS = 12  # the search grows as a power of this
_memo = lru_cache(maxsize=1 << 16)


class Symbol(NamedTuple):
    """The length of one axis that only the running model knows."""

    serial: int
    name: str
    low: int = 0
    typical: int = 128  # a guess that weighs costs, and never decides what is legal


class Atom:
    """A factor that arithmetic does not look into."""

    __slots__ = ("__weakref__", "args", "high", "key", "kind", "low", "symbol", "symbols", "typical")

    def __init__(self, kind: Kind, args: Shape, symbol: Symbol | None) -> None:
        self.kind, self.args, self.symbol = kind, args, symbol
        self.symbols: frozenset[Symbol] = frozenset([symbol] if symbol else (s for a in args for s in symbols(a)))
        self.key: str = f"s{symbol.serial:06}" if symbol else f"{kind}({','.join(map(_key, args))})"
        lows, highs = [max(low(a), 0) for a in args], [high(a) for a in args]
        guesses = [typical(a) for a in args]
        if symbol:
            bounds = symbol.low, LARGEST, max(symbol.low, symbol.typical)
        elif kind == "floordiv":
            bounds = lows[0] // max(highs[1], 1), highs[0] // max(lows[1], 1), guesses[0] // max(guesses[1], 1)
        elif kind == "min":
            bounds = min(lows), min(highs), min(guesses)
        else:
            bounds = min(lows) and max(lows), max(highs), max(guesses)
        self.low: int = bounds[0]
        self.high: int = bounds[1]
        self.typical: int = bounds[2]

    def __str__(self) -> str:
        if self.symbol:
            return self.symbol.name
        if self.kind == "floordiv":
            return "({}//{})".format(*(a if isinstance(a, int) or a.atom else f"({a})" for a in self.args))
        return f"{self.kind}({', '.join(map(str, self.args))})"


class Poly:
    """A sum of integer multiples of products of atoms, the leading term first. Never a constant."""

    __slots__ = ("__weakref__", "atom", "high", "key", "low", "symbols", "terms", "typical")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.atom = terms[0][0][0] if len(terms) == 1 and terms[0][1] == 1 and len(terms[0][0]) == 1 else None
        self.symbols: frozenset[Symbol] = frozenset(s for atoms, _ in terms for a in atoms for s in a.symbols)
        self.key: str = "".join(f"{'*'.join(a.key for a in atoms)}*{c:+};" for atoms, c in terms)
        ranges = [(c * math.prod(a.low for a in atoms), c * math.prod(a.high for a in atoms)) for atoms, c in terms]
        self.low: int = sum(map(min, ranges))
        self.high: int = sum(map(max, ranges))
        self.typical: int = sum(c * math.prod(a.typical for a in atoms) for atoms, c in terms)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        def term(atoms: Monomial, c: int) -> str:
            return "*".join([str(abs(c))] * (abs(c) != 1 or not atoms) + [str(a) for a in reversed(atoms)])

        return "".join(f"{'-' if c < 0 else '+'}{term(atoms, c)}" for atoms, c in self.terms).removeprefix("+")


Dim = int | Poly
Shape = tuple[Dim, ...]
Monomial = tuple[Atom, ...]

_ATOMS: WeakValueDictionary[object, Atom] = WeakValueDictionary()
_POLYS: WeakValueDictionary[object, Poly] = WeakValueDictionary()


def _atom(kind: Kind, args: Shape = (), of: Symbol | None = None) -> Dim:
    atom = _ATOMS.get(key := (kind, args, of)) or _ATOMS.setdefault(key, Atom(*key))
    return polynomial([((atom,), 1)])


def symbol(of: Symbol) -> Dim:
    return _atom("symbol", of=of)


def polynomial(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for atoms, c in parts:
        sums[atoms] = sums.get(atoms, 0) + c
    kept = [term for term in sums.items() if term[1]]
    if not any(atoms for atoms, _ in kept):
        return sums.get((), 0)
    key = tuple(sorted(kept, key=lambda term: (len(term[0]), [a.key for a in term[0]]), reverse=True))
    return _POLYS.get(key) or _POLYS.setdefault(key, Poly(key))


def terms(d: Dim) -> tuple[tuple[Monomial, int], ...]:
    return d.terms if isinstance(d, Poly) else (((), d),) if d else ()


def symbols(d: Dim) -> frozenset[Symbol]:
    return d.symbols if isinstance(d, Poly) else frozenset()


def atom_of(d: Dim) -> Atom | None:
    return d.atom if isinstance(d, Poly) else None


def low(d: Dim) -> int:
    return d if isinstance(d, int) else d.low


def high(d: Dim) -> int:
    return d if isinstance(d, int) else d.high


def typical(d: Dim) -> int:
    return d if isinstance(d, int) else d.typical


def _key(d: Dim) -> str:
    return str(d) if isinstance(d, int) else d.key


def is_tangled(d: Dim) -> bool:
    """Whether `d` is better read from its tensor than followed any further."""
    return isinstance(d, Poly) and len(d.key) > LONGEST_KEY


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for d in dims:
        result = result * d
    return result


def total(dims: Iterable[Dim]) -> Dim:
    return polynomial(term for d in dims for term in terms(d))


def static(dims: Iterable[Dim]) -> tuple[int, ...] | None:
    """The sizes as ints, if they all are."""
    dims = tuple(dims)
    ints = tuple(d for d in dims if isinstance(d, int))
    return ints if len(ints) == len(dims) else None


@_memo
def _add(a: Dim, b: Dim) -> Dim:
    return total((a, b))


@_memo
def _multiply(a: Dim, b: Dim) -> Dim:
    return polynomial(
        (tuple(sorted(x + y, key=lambda atom: atom.key, reverse=True)), c * d) for x, c in terms(a) for y, d in terms(b)
    )


def _without(atoms: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(atoms)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


@_memo
def long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`(q, r)` with `a == q * b + r`. Nothing is promised about the range of a symbolic `r`."""
    lead, scale = terms(b)[0]
    quotient: Dim = 0
    remainder: Dim = 0
    while a != 0:
        atoms, c = terms(a)[0]
        if (rest := _without(atoms, lead)) is not None and c // scale:
            step = polynomial([(rest, c // scale)])
            quotient, a = quotient + step, a - step * b
        else:
            step = polynomial([(atoms, c)])
            remainder, a = remainder + step, a - step
    return quotient, remainder


def divide(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if `b` divides `a` whatever the sizes are."""
    if b == 0:
        return None
    quotient, remainder = divmod(a, b) if isinstance(a, int) and isinstance(b, int) else long_division(a, b)
    return quotient if remainder == 0 else None


def cancel(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """The fraction `a / b` without the factors that all terms share."""
    both = terms(a) + terms(b)
    shared: Monomial = ()
    for atom in both[0][0]:
        if all(_without(atoms, (*shared, atom)) is not None for atoms, _ in both):
            shared += (atom,)
    factor = polynomial([(shared, math.gcd(*(c for _, c in both)))])
    return long_division(a, factor)[0], long_division(b, factor)[0]


@_memo
def _floordiv(a: Dim, b: Dim) -> Dim:
    """`b` is positive; if it is symbolic, `a` is not negative."""
    if (exact := divide(a, b)) is not None:
        return exact
    a, b = cancel(a, b)
    if isinstance(b, Poly):
        return _atom("floordiv", (a, b))
    if isinstance(a, int):
        return a // b
    if all(c < 0 for atoms, c in a.terms if atoms):
        return -((b - 1 - a) // b)
    whole, rest = long_division(a, b)
    if high(rest) < b:
        return whole
    if (shared := math.gcd(b, *(c for atoms, c in terms(rest) if atoms))) > 1:
        return whole + long_division(rest, shared)[0] // (b // shared)
    for atoms, c in terms(rest):
        if c == 1 and len(atoms) == 1 and atoms[0].kind == "floordiv" and isinstance(inner := atoms[0].args[1], int):
            return whole + (atoms[0].args[0] + inner * (rest - polynomial([(atoms, 1)]))) // (inner * b)
    return whole + _atom("floordiv", (rest, b))


def ceildiv(a: Dim, b: int) -> Dim:
    return (a + b - 1) // b


@_memo
def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    for nested, other in ((a, b), (b, a)):
        if (atom := atom_of(nested)) and atom.kind == "min":
            for kept, dropped in (atom.args, atom.args[::-1]):
                if at_most(other, dropped):
                    return minimum(kept, other)
    # What both sides share moves out, so that min(n - 1, 0) and min(n, 1) - 1 are one polynomial.
    above = polynomial(term for term in terms(a - b) if term[1] > 0)
    sides = above, above - a + b
    factor = math.gcd(*(c for side in sides for _, c in terms(side)))
    return a - above + factor * _atom("min", tuple(sorted((side // factor for side in sides), key=_key)))


def maximum(a: Dim, b: Dim) -> Dim:
    return a + b - minimum(a, b)


def _broadcast_members(d: Dim) -> Shape:
    atom = atom_of(d)
    return atom.args if atom and atom.kind == "broadcast" else (d,)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two axes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    members = sorted({*_broadcast_members(a), *_broadcast_members(b)}, key=lambda d: (isinstance(d, Poly), _key(d)))
    if never_one := [d for d in members if d == 0 or low(d) > 1]:
        return never_one[0]
    members = [d for d in members if not _is_clamped(d, members)]
    return members[0] if len(members) == 1 else _atom("broadcast", tuple(members))


def broadcast_partner(size: Dim, own: Dim) -> Dim:
    """The simplest size that `own` broadcasts with to what it gives with `size`."""
    others = [member for member in _broadcast_members(size) if member not in _broadcast_members(own)]
    return reduce(broadcast, [1, *others])


def _is_clamped(d: Dim, sizes: list[Dim]) -> bool:
    """min(n, 512) is 1 only when n is, so beside n it decides nothing."""
    atom = atom_of(d)
    return bool(atom and atom.kind == "min" and any(n in sizes and low(c) > 1 for n, c in (atom.args, atom.args[::-1])))


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proven."""
    return _never_negative(b - a, PROOF_DEPTH)


@_memo
def _never_negative(d: Dim, depth: int) -> bool:
    """Replace one atom after another by a bound on it, until intervals decide."""
    if low(d) >= 0:
        return True
    if typical(d) < 0 or not depth or len(terms(d)) > PROOF_TERMS:
        return False
    for atoms, c in terms(d):
        for index, atom in enumerate(atoms):
            factor = polynomial([(atoms[:index] + atoms[index + 1 :], c)])
            rest = d - polynomial([(atoms, c)])
            proofs = (_never_negative(rest + factor * arg, depth - 1) for arg in atom.args)
            if atom.kind == "min" and (all(proofs) if c > 0 else any(proofs)):
                return True
            if atom.kind == "broadcast" and (atom.low > 0 and any(proofs) if c > 0 else all(proofs)):
                return True
            if atom.kind == "floordiv" and isinstance(by := atom.args[1], int):
                scaled = by * rest + factor * (atom.args[0] - (by - 1 if c > 0 else 0))
                if _never_negative(scaled + by - 1, depth - 1):
                    return True
            if c > 0 and atom.low and len(atoms) > 1 and _never_negative(rest + factor * atom.low, depth - 1):
                return True
    return False


def substitute(d: Dim, value: Callable[[Symbol], Dim]) -> Dim:
    """`d` with every symbol replaced."""

    def rebuild(atom: Atom) -> Dim:
        if atom.symbol:
            return value(atom.symbol)
        first, *rest = (substitute(arg, value) for arg in atom.args)
        for arg in rest:
            if atom.kind == "floordiv":
                first = first // (arg or 1)  # a division by zero has stopped the model before
            else:
                first = minimum(first, arg) if atom.kind == "min" else broadcast(first, arg)
        return first

    return total(c * product(map(rebuild, atoms)) for atoms, c in terms(d))
