"""Random values for an input."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapeopt.ir.tensor import Array
from shapeopt.runtime.feeds.hints import Hint
from shapeopt.runtime.inputs import Input, Shape

# Feeds take these in turn. Roots and logarithms need the positive one; clamps and branches need the later ones.
_FLOATS = (
    lambda normal: normal,
    lambda normal: np.abs(normal) / 2 + 0.05,
    lambda normal: normal,
    lambda normal: normal * 8,
    lambda normal: -np.abs(normal) * 4,
    lambda normal: np.abs(normal) * 100,
    lambda normal: normal / 1000,
)
_POSITIVE = 1
STYLES = len(_FLOATS)
TINY = STYLES - 1  # the only style in which an epsilon counts
INTEGER_RANGES = ((0, 255), (0, 9), (0, 1), (1, 1))  # for integers with no hint: the widest that the model accepts
_ANY_WORDS = ("one", "Two", "three", "the", "é", "")


@dataclass(frozen=True)
class Draw:
    rng: np.random.Generator
    style: int
    integers: tuple[int, int]
    length: int
    """The size that a length input describes."""
    cached: int | None = None
    """The tokens in a decoder's cache, which `length` new ones follow."""

    def value(self, spec: Input, hint: Hint, shape: Shape) -> Any:
        if spec.container == "map":
            return {word: float(self.rng.standard_normal()) for word in hint.words[:64]}
        if spec.container == "sequence":
            return [self._array(spec, hint, shape) for _ in range(3)]
        return self._array(spec, hint, shape)

    def _array(self, spec: Input, hint: Hint, shape: Shape) -> Array:
        return np.asarray(self._numbers(spec, hint, shape)).astype(spec.dtype, copy=False).reshape(shape)

    def _numbers(self, spec: Input, hint: Hint, shape: Shape) -> Any:
        whole = spec.dtype.kind in "iub"
        if spec.dtype.hasobject:
            return self._strings(hint, shape)
        if self.cached is not None and self.style != _POSITIVE and whole and "position" in spec.name and not hint.mask:
            places = self.cached + np.arange(shape[-1] if shape else 1)
            return np.resize(np.clip(places, *hint.bounds or (0, None)), shape)
        if hint.bounds:
            low, high = hint.bounds
            return self._between(low, high, spec, shape) if whole else self.rng.uniform(low, high, shape)
        if hint.mask:
            return _padded_mask(shape, alone=self.style % 2 == 1)
        if hint.length:  # the first row is the longest, as in a padded batch
            return np.maximum(self.length - np.arange(math.prod(shape)), min(self.length, 1))
        if hint.count:
            return np.full(shape, hint.count(self.length, self.cached or 0))
        if hint.switches:
            return np.full(shape, hint.switches[self.style % len(hint.switches)])
        if hint.words:
            return self.rng.choice(hint.words, shape)
        if not whole and self.style == _POSITIVE and _is_picture(shape):
            return self.rng.random(shape, np.float32)
        if not whole:
            return _FLOATS[self.style % STYLES](self.rng.standard_normal(shape, np.float32))
        low, high = (0, 1) if spec.dtype.kind == "b" else self.integers
        return self._between(-high if self.style % STYLES in (3, 4) else low, high, spec, shape)

    def _between(self, low: float, high: float, spec: Input, shape: Shape) -> Array:
        least, most = spec.whole_range
        return self.rng.integers(max(math.ceil(low), least), min(math.floor(high), most), shape, endpoint=True)

    def _strings(self, hint: Hint, shape: Shape) -> Array:
        """A sentence is a run of neighbouring words, because a vocabulary lists its n-grams that way."""
        words = hint.words or _ANY_WORDS
        starts = self.rng.integers(len(words), size=(math.prod(shape), 4 if hint.sentences else 1))
        run = 3 if hint.sentences else 1
        return np.array([" ".join(w for start in row for w in words[start : start + run]) for row in starts], object)


def _is_picture(shape: Shape) -> bool:
    return len(shape) == 4 and (shape[1] in (1, 3) or shape[3] in (1, 3))


def _padded_mask(shape: Shape, alone: bool) -> Array:
    """Ones, but every row after the first ends in zeros. With `alone`, so does a row that is the only one."""
    mask = np.ones(shape, np.int8)
    if len(shape) > 1 and shape[0] > 1:
        mask[1:, ..., shape[-1] - shape[-1] // 3 :] = 0
    elif shape and alone:
        mask[..., shape[-1] - shape[-1] // 3 :] = 0
    return mask
