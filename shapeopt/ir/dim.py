"""Sizes: an int, or a canonical polynomial over atoms that are never negative.

Polynomials are interned, so `a == b` means "provably equal" and `a != b` means only "not proven equal".
`max` and `mod` are written with `min` and `//`, which makes divisibility visible in the coefficients.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, reduce
from typing import Literal, NamedTuple, cast
from weakref import WeakValueDictionary

Kind = Literal["symbol", "floordiv", "min", "broadcast"]

LARGEST = 2**62
GENERIC = 128
LONGEST_KEY = 400
MOST_TERMS = 128  # of the element count of a shape that is followed
PROOF_DEPTH = 4
PROOF_TERMS = 12  # in a longer sum, an atom is bounded only in all its terms at once
PROOF_EFFORT = 2000  # the terms that one proof may look at, in all its steps
_memo = lru_cache(maxsize=1 << 16)


class Symbol(NamedTuple):
    """The length of one axis that only the running model knows."""

    serial: int
    name: str
    low: int = 0
    typical: int = 128  # a guess that weighs costs, and never decides what is legal
    one_with: frozenset[int] = frozenset()  # the serials of other symbols that are 1 whenever this one is


class Atom:
    """A factor that arithmetic does not look into."""

    __slots__ = ("__weakref__", "args", "high", "key", "kind", "low", "smallest", "symbol", "symbols", "typical")

    def __init__(self, kind: Kind, args: Shape, symbol: Symbol | None) -> None:
        self.kind, self.args, self.symbol = kind, args, symbol
        self.symbols: frozenset[Symbol] = frozenset([symbol] if symbol else (s for a in args for s in symbols(a)))
        self.key: str = f"s{symbol.serial:06}" if symbol else f"{kind}({','.join(map(_key, args))})"
        lows, highs = [max(low(a), 0) for a in args], [high(a) for a in args]
        guesses = [typical(a) for a in args]
        if symbol:
            bounds = symbol.low, LARGEST, max(symbol.low, symbol.typical)
        elif kind == "floordiv":
            bounds = _value(kind, [lows[0], highs[1]]), _value(kind, [highs[0], lows[1]]), _value(kind, guesses)
            if is_broadcast_of(*args):
                bounds = min(lows[0], 1), *bounds[1:]
        elif kind == "min":
            bounds = min(lows), min(highs), min(guesses)
        else:
            bounds = _value(kind, lows), max(highs), max(guesses)
        self.low: int = bounds[0]
        self.high: int = bounds[1]
        self.typical: int = bounds[2]
        self.smallest: int = symbol.low if symbol else _value(kind, [max(_smallest(a), 0) for a in args])

    def __str__(self) -> str:
        if self.symbol:
            return self.symbol.name
        if self.kind == "floordiv":
            return "({}//{})".format(*(a if isinstance(a, int) or a.atom else f"({a})" for a in self.args))
        return f"{self.kind}({', '.join(map(str, self.args))})"


def _value(kind: Kind, args: list[int]) -> int:
    if kind == "floordiv":
        return args[0] // max(args[1], 1)
    return min(args) if kind == "min" else min(args) and max(args)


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
    return atom.low if atom.low == atom.high else polynomial([((atom,), 1)])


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


def _factors(d: Dim) -> Shape:
    """Its atoms, if it has only one term."""
    return tuple(polynomial([((atom,), 1)]) for atom in terms(d)[0][0]) if len(terms(d)) == 1 else ()


def symbols(d: Dim) -> frozenset[Symbol]:
    return d.symbols if isinstance(d, Poly) else frozenset()


def atom_of(d: Dim) -> Atom | None:
    return d.atom if isinstance(d, Poly) else None


def low(d: Dim) -> int:
    return d if isinstance(d, int) else d.low


def high(d: Dim) -> int:
    return d if isinstance(d, int) else d.high


def typical(d: Dim) -> int:
    """Its value in the size profile. That weighs costs, and never decides what is right."""
    return d if isinstance(d, int) else d.typical


def number(d: Dim) -> int:
    """A size that is known to be static, such as one of a weight."""
    assert isinstance(d, int)
    return d


def generic(d: Dim) -> int:
    """Its value where no symbol is small, whatever the profile says. Strides and offsets sort by it."""
    return d if isinstance(d, int) else number(substitute(d, lambda symbol: max(symbol.low, GENERIC)))


def _smallest(d: Dim) -> int:
    """The value of `d` where every symbol is as small as it can be. That need not be its least."""
    return sum(c * math.prod(atom.smallest for atom in atoms) for atoms, c in terms(d))


def _key(d: Dim) -> str:
    return str(d) if isinstance(d, int) else d.key


def is_tangled(d: Dim) -> bool:
    """Whether `d` is better read from its tensor than followed any further."""
    return isinstance(d, Poly) and len(d.key) > LONGEST_KEY


@_memo
def tangled_axes(shape: Shape) -> tuple[int, ...]:
    """The axes whose sizes are too long to follow, alone or multiplied out with the others."""
    lengths = {axis: len(size.terms) for axis, size in enumerate(shape) if isinstance(size, Poly)}
    tangled = []
    for axis in sorted(lengths, key=lambda axis: (is_tangled(shape[axis]), lengths[axis]), reverse=True):
        if not is_tangled(shape[axis]) and math.prod(lengths.values()) <= MOST_TERMS:
            break
        tangled.append(axis)
        del lengths[axis]
    return tuple(tangled)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def total(dims: Iterable[Dim]) -> Dim:
    dims = tuple(dims)
    return polynomial(term for d in dims for term in terms(d)) if (ints := static(dims)) is None else sum(ints)


def static(dims: Iterable[Dim]) -> tuple[int, ...] | None:
    """The sizes as ints, if they all are."""
    dims = tuple(dims)
    return None if Poly in map(type, dims) else cast("tuple[int, ...]", dims)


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
        for wide in _factors(a):
            if is_broadcast_of(wide, b):  # then `b` is `wide` or 1, and divides it
                return long_division(a, wide)[0] * _atom("floordiv", (wide, b))
        return _atom("floordiv", (a, b))
    if isinstance(a, int):
        return a // b
    if floored := _as_maximum(a):
        return maximum(floored[0] // b, floored[1] // b)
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


def _as_maximum(d: Dim) -> tuple[Dim, int] | None:
    """`x` and `c` where `d` is `max(x, c)`. That names `x` twice, so nests of them must collapse or they double."""
    for atoms, c in terms(d):
        if c < 0 and len(atoms) == 1 and atoms[0].kind == "min":
            rest = d - polynomial([(atoms, c)])
            for number, size in (atoms[0].args, atoms[0].args[::-1]):
                if isinstance(number, int) and isinstance(floor := rest + c * size, int):
                    return rest + c * number, floor
    return None


def bracketed(d: Dim) -> Dim:
    """`d`, which is not negative, as one factor that products do not multiply out. Its equality to `d` is lost."""
    if isinstance(d, int) or (d.atom and (d.low > 0 or not at_most(1, d))):
        return d
    atom = _ATOMS.get(key := ("floordiv", (d, 1), None)) or _ATOMS.setdefault(key, Atom("floordiv", (d, 1), None))
    atom.low = max(atom.low, int(at_most(1, d)))
    return polynomial([((atom,), 1)])


def ceildiv(a: Dim, b: int) -> Dim:
    return (a + b - 1) // b


def truncdiv(a: Dim, b: int) -> Dim:
    """`a / b`, rounded towards zero."""
    if (exact := divide(a, b)) is not None:
        return exact
    return maximum(a, 0) // b - (0 if at_most(1 - b, a) else maximum(-a, 0) // b)


@_memo
def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    for nested, other in ((a, b), (b, a)):
        if isinstance(other, int) and (floored := _as_maximum(nested)) and floored[1] <= other:
            return minimum(floored[0], other) - minimum(floored[0], floored[1]) + floored[1]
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
    for d in sorted(members, key=lambda d: -len(_key(d))):
        if any(other != d and _ones(d) <= _ones(other) for other in members):  # it cannot widen `other`
            members.remove(d)
    return members[0] if len(members) == 1 else _atom("broadcast", tuple(members))


def broadcast_partner(size: Dim, own: Dim) -> Dim:
    """The simplest size that `own` broadcasts with to what it gives with `size`."""
    others = [member for member in _broadcast_members(size) if member not in _broadcast_members(own)]
    return reduce(broadcast, [1, *others])


def is_broadcast_of(wide: Dim, size: Dim) -> bool:
    """Whether `wide` is what `size` and further sizes broadcast to."""
    return wide != size and size in _broadcast_members(wide)


def are_one_together(a: Dim, b: Dim) -> bool:
    """Whether either size is 1 only if the other is. If two such sizes broadcast, they are equal."""
    return _ones(a) == _ones(b)


@_memo
def _ones(d: Dim) -> frozenset[int | str]:
    """The serials of symbols and the keys of other sizes, such that `d` is 1 just when they all are."""
    atom = atom_of(d)
    if atom and atom.symbol:
        return atom.symbol.one_with | {atom.symbol.serial}
    parts: Shape
    if atom and atom.kind == "broadcast":
        parts = atom.args
    elif atom and atom.kind == "min" and max(map(low, atom.args)) > 1:
        parts = (min(atom.args, key=low),)
    elif not atom and [c for _, c in terms(d)] == [1]:
        parts = _factors(d)
    else:
        return frozenset([_key(d)])
    return frozenset().union(*map(_ones, parts))


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proven."""
    gap = b - a
    return low(gap) >= 0 or _never_negative(gap)


@_memo
def _never_negative(d: Dim) -> bool:
    """Short proofs are tried first, so that the effort is not spent on one long dead end."""
    proof = _Proof()
    return any(proof.holds(d, depth) for depth in range(1, PROOF_DEPTH + 1))


class _Proof:
    """One search, which replaces one atom after another by a bound on it until intervals decide.

    It shares nothing with other searches, so where its effort runs out does not depend on what was asked before.
    """

    def __init__(self) -> None:
        self.effort = PROOF_EFFORT
        self.goals: dict[tuple[Dim, int], bool] = {}

    def holds(self, d: Dim, depth: int) -> bool:
        """Whether `d >= 0` follows in `depth` steps."""
        if (found := self.goals.get((d, depth))) is None:
            is_open = low(d) < 0 <= typical(d) and depth > 0 and _smallest(d) >= 0
            found = self.goals[d, depth] = any(self._steps(d, depth - 1)) if is_open else low(d) >= 0
        return found

    def _steps(self, d: Dim, depth: int) -> Iterator[bool]:
        for atom, rest, factor in _linear_parts(d):
            if self.effort <= 0:
                return
            self.effort -= len(terms(d))
            if low(factor) >= 0 or self.holds(factor, depth):
                yield self._bounded(atom, rest, factor, depth, rises=True)
            elif high(factor) <= 0 or self.holds(-factor, depth):
                yield self._bounded(atom, rest, factor, depth, rises=False)

    def _bounded(self, atom: Atom, rest: Dim, factor: Dim, depth: int, *, rises: bool) -> bool:
        """Whether `rest + factor * atom >= 0`. It `rises` with the atom, or else falls."""
        proofs = (self.holds(rest + factor * arg, depth) for arg in atom.args)
        if atom.kind == "min" and (all(proofs) if rises else any(proofs)):
            return True
        if atom.kind == "broadcast" and (atom.low > 0 and any(proofs) if rises else all(proofs)):
            return True
        if atom.kind == "floordiv" and isinstance(by := atom.args[1], int):
            scaled = by * rest + factor * (atom.args[0] - (by - 1 if rises else 0))
            if self.holds(scaled + by - 1, depth):
                return True
        return rises and atom.low > 0 and isinstance(factor, Poly) and self.holds(rest + factor * atom.low, depth)


def _linear_parts(d: Dim) -> Iterator[tuple[Atom, Dim, Dim]]:
    """Ways to write `d` as `rest + factor * atom`: with all the terms that have an atom, and then with each alone."""
    having: dict[Atom, list[tuple[Monomial, int]]] = {}
    for atoms, c in terms(d):
        for atom in dict.fromkeys(atoms):
            if atom.args or (atom.low and len(atoms) > 1):
                having.setdefault(atom, []).append((atoms, c))
    # A product of clamped sizes comes apart at its clamps.
    together = sorted(having.items(), key=lambda item: item[0].kind != "min")
    alone = ((atom, [term]) for atom, group in having.items() if len(group) > 1 for term in group)
    for atom, group in itertools.chain(together, alone if len(terms(d)) <= PROOF_TERMS else ()):
        factor = polynomial((_without(atoms, (atom,)) or (), c) for atoms, c in group)
        yield atom, d - polynomial(group), factor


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
