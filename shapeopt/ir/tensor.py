"""Constant data whose values are read or computed only when they are needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

EAGER_BYTES = 1 << 16  # a smaller result is computed at once, and kept
MOST_WORK = 32  # so is one that would take more steps than this each time it is read


class Tensor:
    """A constant, equal only to itself. `array()` is not cached, so memory does not follow the weights."""

    work = 1

    def __init__(self, dtype: DType, shape: tuple[int, ...], array: Callable[[], Array]) -> None:
        self.dtype, self.shape, self.array = dtype, shape, array
        self.size = math.prod(shape)
        self.nbytes: int = self.size * dtype.itemsize
        self._basis: Tensor | None = None

    @staticmethod
    def of(values: Array) -> Tensor:
        return Tensor(values.dtype, values.shape, lambda: values)

    @staticmethod
    def derived(
        dtype: DType, shape: tuple[int, ...], compute: Callable[..., Array], sources: Sequence[Tensor]
    ) -> Tensor:
        def array() -> Array:
            with np.errstate(all="ignore"):
                return np.asarray(compute(*(source.array() for source in sources)), dtype).reshape(shape)

        tensor = Tensor(dtype, shape, array)
        tensor.work = 1 + sum(source.work for source in sources)
        largest = max(sources, key=lambda source: source.size, default=tensor)
        tensor._basis = largest.basis if 2 * largest.size >= tensor.size else None
        return Tensor.of(array()) if tensor.nbytes <= EAGER_BYTES or tensor.work > MOST_WORK else tensor

    @property
    def basis(self) -> Tensor:
        """The stored tensor that most of this one is computed from, or else this one."""
        return self._basis or self

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the largest element. Both are NaN if any is."""
        if not self.size:
            return math.inf, -math.inf
        extremes = np.array([(part.min(), part.max()) for part in self.parts()])
        return float(extremes.min()), float(extremes.max())

    def parts(self) -> Iterator[Array]:
        """All the elements, in pieces of any shape."""
        yield self.array()

    def head(self) -> bytes:
        """Up to 64 leading bytes: enough to tell most tensors of one shape apart without reading them."""
        return self.array().reshape(-1)[:64].tobytes()[:64]


class Contents:
    """Finds the tensors that have equal bytes. One is read whole only if another starts as it does."""

    def __init__(self) -> None:
        self._alike: dict[Hashable, list[Tensor]] = {}

    def first_like(self, tensor: Tensor) -> Tensor:
        alike = self._alike.setdefault((tensor.dtype, tensor.shape, tensor.head()), [])
        for other in alike:
            if other is tensor or np.array_equal(_bytes(other), _bytes(tensor)):
                return other
        alike.append(tensor)
        return tensor


def _bytes(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.array()).view(np.uint8)
