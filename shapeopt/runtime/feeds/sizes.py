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
    sums: Mapping[Axis, tuple[Axis, Axis]] = field(default_factory=dict)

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


@dataclass(frozen=True)
class Guess:
    tying: Tying
    sizes: Mapping[Axis, int]
    unit: int = 1
    is_forced: bool = False
    """The model asks for these sizes, so they may be larger than any that we would choose."""

    @property
    def shapes(self) -> dict[str, Shape]:
        sizes = {**self.sizes, **{group: self.sizes[a] + self.sizes[b] for group, (a, b) in self.tying.sums.items()}}
        return {
            name: tuple(dim if isinstance(dim, int) else sizes[dim] for dim in dims)
            for name, dims in self.tying.dims.items()
        }

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def length(self) -> int:
        """The size that a length input most likely describes."""
        if extents := self.tying.extents:
            return self.sizes[extents[0]]
        return next((shape[1] for shape in self.shapes.values() if len(shape) > 1), 1)

    def with_sizes(self, sizes: Mapping[Axis, int]) -> Guess:
        return replace(self, sizes={**self.sizes, **sizes})


def tyings(inputs: Sequence[Input], fixed: Mapping[str, Shape]) -> list[Tying]:
    """The likeliest first. Exporters give equal sizes different names, and unequal ones the same name."""
    found: list[Tying] = []
    for rank in (2, 4, 3, 1) if any(i.dims is None and i.name not in fixed for i in inputs) else (0,):
        ranked = [replace(i, dims=("",) * len(fixed.get(i.name, range(rank)))) if i.dims is None else i for i in inputs]
        alike = _tie(ranked, fixed, by_name=True, by_place=True)
        options = (
            _with_cache(alike, ranked),
            alike,
            _tie(ranked, fixed, by_name=True, by_place=False),
            _tie(ranked, fixed, by_name=False, by_place=True),
        )
        found += (tying for index, tying in enumerate(options) if tying not in options[:index])
    return found


def first_guesses(options: Sequence[Tying]) -> list[Guess]:
    """Small sizes that all differ, in ever coarser units; then the sizes that models are often fixed to."""
    guesses = [_spread(t, t.extents, unit, max(3, math.ceil(5 / unit)), 2) for unit in _UNITS for t in options]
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


def _with_cache(tying: Tying, inputs: Sequence[Input]) -> Tying:
    """A decoder's mask is as long as its new tokens and its cache together."""
    masks = [spec.name for spec in inputs if spec.is_mask and len(tying.dims[spec.name]) == 2]
    extents = [group for group in tying.extents if group[0] not in masks]
    new = next((group for group in extents if len(tying.dims[group[0]]) <= 3), None)
    past = next((group for group in extents if len(tying.dims[group[0]]) >= 3 and group != new), None)
    if not (masks and new and past) or isinstance(tying.dims[mask := masks[-1]][1], int):
        return tying
    return Tying({**tying.dims, mask: (tying.dims[mask][0], (mask, 1))}, tying.batch, {(mask, 1): (new, past)})
