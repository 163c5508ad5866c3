"""Guesses at the free sizes of a model's inputs. Only running the model tells which are right."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from shapeopt.runtime.inputs import Input, Shape

Axis = tuple[str, int]  # an input's name and a position in its shape

# Sizes are multiples of a unit, since strides and patches must divide them. Some models take one size only.
_UNITS = (1, 2, 4, 6, 8, 16, 32, 12, 14, 64, 10, 128)
_USUAL_SIZES = (224, 256, 384, 512, 640, 1024, 2048, 16000)
_PICTURE = 96  # pixels: in fewer, the last layers of a convolutional network would see one
_SMALL_ROW = 1024  # elements


@dataclass(frozen=True)
class Tying:
    """Which axes have one size. Each group of them is known by its first axis."""

    dims: Mapping[str, tuple[int | Axis, ...]]
    batch: Axis | None
    sums: Mapping[Axis, tuple[int | Axis, int | Axis]] = field(default_factory=dict)
    tokens: tuple[int | Axis, int | Axis] | None = None
    """A decoder's new tokens, and those in its cache."""

    @property
    def extents(self) -> list[Axis]:
        groups = (dim for dims in self.dims.values() for dim in dims if not isinstance(dim, int))
        return [group for group in dict.fromkeys(groups) if group != self.batch and group not in self.sums]

    @property
    def has_picture(self) -> bool:
        """Is there an input with a free height and width, and at most three channels?"""
        extents = self.extents
        return any(
            sum(dim in extents for dim in dims) == 2 and math.prod(d for d in dims if isinstance(d, int)) <= 3
            for dims in self.dims.values()
            if len(dims) > 2
        )

    def holding(self, sizes: Mapping[Axis, int]) -> Tying:
        """With these groups no longer free."""
        dims = {
            name: tuple(d if isinstance(d, int) else sizes.get(d, d) for d in row) for name, row in self.dims.items()
        }
        return replace(self, dims=dims)


@dataclass(frozen=True)
class Guess:
    tying: Tying
    sizes: Mapping[Axis, int]
    unit: int = 1
    is_forced: bool = False
    """The model asks for these sizes, so they may be larger than any that we would choose."""

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(map(self.size, dims)) for name, dims in self.tying.dims.items()}

    def size(self, dim: int | Axis) -> int:
        if isinstance(dim, int):
            return dim
        return sum(map(self.size, self.tying.sums[dim])) if dim in self.tying.sums else self.sizes[dim]

    @property
    def rows(self) -> int:
        return self.size(self.tying.batch or 1)

    @property
    def cached(self) -> int | None:
        """The tokens in a decoder's cache."""
        return self.tying.tokens and self.size(self.tying.tokens[1])

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def length(self) -> int:
        """The size that a length input most likely describes."""
        if extents := self.tying.tokens or self.tying.extents:
            return self.size(extents[0])
        return next((shape[1] for shape in self.shapes.values() if len(shape) > 1), 1)

    def with_sizes(self, sizes: Mapping[Axis, int]) -> Guess:
        return replace(self, sizes={**self.sizes, **sizes})

    def with_rows(self, count: int) -> Guess:
        return self.with_sizes({self.tying.batch: count}) if self.tying.batch else self

    def with_tokens(self, new: int | None = None, cached: int | None = None) -> Guess:
        """For a decoder, as far as these sizes are free."""
        counts = zip(self.tying.tokens or (), (new, cached))
        return self.with_sizes({dim: n for dim, n in counts if n is not None and dim in self.sizes})  # type: ignore[misc]

    def eased(self) -> list[Guess]:
        """Itself, and for a decoder with one row or one new token: few take many of both over a filled cache."""
        guesses = [self, self.with_rows(1), self.with_tokens(new=1), self.with_rows(1).with_tokens(new=1)]
        return [g for index, g in enumerate(guesses) if g not in guesses[:index]] if self.tying.tokens else [self]


def tyings(inputs: Sequence[Input], fixed: Mapping[str, Shape]) -> list[Tying]:
    """The likeliest first. Exporters give equal sizes different names, and unequal ones the same name."""
    found: list[Tying] = []
    for rank in (2, 4, 3, 1) if any(i.dims is None and i.name not in fixed for i in inputs) else (0,):
        ranked = [replace(i, dims=("",) * len(fixed.get(i.name, range(rank)))) if i.dims is None else i for i in inputs]
        options = (
            _tie(ranked, fixed, by_name=True, by_place=True),
            _tie(ranked, fixed, by_name=True, by_place=False),
            _tie(ranked, fixed, by_name=False, by_place=True),
        )
        found += (tying for index, tying in enumerate(options) if tying not in options[:index])
    return found


def small_guess(tying: Tying, unit: int = 1) -> Guess:
    return _spread(tying, tying.extents, unit, max(3, math.ceil(5 / unit)), 2)


def first_guesses(options: Sequence[Tying]) -> list[Guess]:
    """Small sizes that all differ, in ever coarser units; then the sizes that models are often fixed to."""
    guesses = [small_guess(t, unit) for unit in _UNITS for t in options]
    guesses += (_spread(t, t.extents, size, 1, 2, step=0) for size in _USUAL_SIZES for t in options)
    distinct: dict[str, Guess] = {}
    for guess in guesses:
        distinct.setdefault(str(guess.shapes), guess)
    return list(distinct.values())


def larger_guess(tying: Tying, unit: int, least: int, batch: int) -> Guess:
    """Sizes of at least `least`, in the other order, and with other factors than the first ones."""
    if unit in _UNITS:
        count = max(4, math.ceil(max(least, _PICTURE * tying.has_picture) / unit))
    else:
        count = 2 if len(tying.extents) > 1 else 8
    return _spread(tying, tying.extents[::-1], unit, count, batch, step=3)


def _spread(tying: Tying, extents: Sequence[Axis], unit: int, count: int, batch: int, step: int = 2) -> Guess:
    sizes = {group: unit * (count + step * turn) for turn, group in enumerate(extents)}
    return Guess(tying, sizes | ({tying.batch: batch} if tying.batch else {}), unit)


def _tie(inputs: Sequence[Input], fixed: Mapping[str, Shape], *, by_name: bool, by_place: bool) -> Tying:
    groups: dict[object, int | Axis] = {}
    dims: dict[str, tuple[int | Axis, ...]] = {}
    for spec in sorted(inputs, key=lambda spec: spec.name not in fixed):  # fixed sizes spread to the other inputs
        row: list[int | Axis] = []
        for position, dim in enumerate(declared := spec.dims or ()):
            if isinstance(dim, int):
                row.append(dim)
                continue
            keys: list[object] = [dim] if by_name and any(letter.isalnum() for letter in dim) else []
            keys += [position and (len(declared), position)] if by_place else []
            group = next((groups[key] for key in keys if key in groups), (spec.name, position))
            row.append(fixed[spec.name][position] if spec.name in fixed else group)
            for key in keys:
                groups.setdefault(key, row[-1])
        dims[spec.name] = tuple(row)
    tying = Tying(dims, next((row[0] for row in dims.values() if row and not isinstance(row[0], int)), None))
    if tying.batch and not tying.extents and Guess(tying, {tying.batch: 1}).elements < _SMALL_ROW:
        return replace(tying, batch=None)  # short rows are cheap, and their count may have to divide too
    return tying
