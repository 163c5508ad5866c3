"""Constant data whose values are read or computed only when they are needed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]


class Tensor:
    """A constant, equal only to itself. `array()` is not cached, so memory does not follow the weights."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], array: Callable[[], Array]) -> None:
        self.dtype, self.shape, self.array = dtype, shape, array

    @staticmethod
    def of(values: Array) -> Tensor:
        return Tensor(values.dtype, values.shape, lambda: values)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def head(self) -> bytes:
        """Up to 64 leading bytes: enough to tell most tensors of one shape apart without reading them."""
        return self.array().reshape(-1)[:64].tobytes()[:64]
