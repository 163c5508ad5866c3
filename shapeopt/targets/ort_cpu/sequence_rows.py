"""A sequence as an image. The threads of a blocked Conv share out rows, so a long sequence is cut into several."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Arena, UOp
from shapeopt.targets.ort_cpu.nchwc import CHANNELS_FIRST, CHANNELS_LAST

MOST_ROWS = 16
LEAST_OVERLAP = 8  # that the number of rows is reckoned with, so that no row is short
# The length, in overlaps, for each pair of rows, and for the first pair where one row would leave a thread idle.
PAIR, FIRST_PAIR = 64, 8


class Halo(NamedTuple):
    """How far a result looks back and ahead."""

    before: int = 0
    after: int = 0


class OneRow:
    def enter(self, sequence: UOp) -> UOp:
        return sequence.reshape((*sequence.shape[:2], 1, sequence.shape[2]))

    def leave(self, image: UOp) -> UOp:
        return image.reshape((*image.shape[:2], image.shape[3]))


@dataclass(frozen=True)
class HaloRows:
    """Rows that overlap by a halo, in which the padding at a row's ends makes wrong results that nothing reads.

    The first row starts with the sequence and the last one ends with it, so there the padding is the sequence's own.
    """

    arena: Arena
    length: Dim
    halo: Halo
    is_narrow: bool  # there are too few filters for two threads

    @cached_property
    def count(self) -> Dim:
        overlap = max(sum(self.halo), LEAST_OVERLAP)
        pairs = (self.length + self.is_narrow * (PAIR - FIRST_PAIR) * overlap) // (PAIR * overlap)
        return dim.maximum(dim.minimum(2 * pairs, MOST_ROWS), 1)

    @cached_property
    def step(self) -> Dim:
        return dim.maximum(self.length - sum(self.halo) - 1, 0) // self.count + 1

    @cached_property
    def width(self) -> Dim:
        return dim.minimum(self.step + sum(self.halo), self.length)

    def _number(self, size: Dim) -> UOp:
        return self.arena.sizes([size])

    def _starts(self) -> UOp:
        evenly = self.arena.ramp(self.count) * self._number(self.step)
        return evenly.apply(Op.MIN, self._number(self.length - self.width))

    def enter(self, sequence: UOp) -> UOp:
        places = self._starts().reshape((self.count, 1)) + self.arena.ramp(self.width)
        return sequence.transpose((0, 2, 1)).gather(places, axis=1).transpose(CHANNELS_FIRST)

    def leave(self, image: UOp) -> UOp:
        times = self.arena.ramp(self.length)
        rows = (times - self.halo.before).apply(Op.MAX, 0) if self.halo.before else times
        rows = (rows / self._number(self.step)).apply(Op.MIN, self._number(self.count - 1))
        shifts = self.arena.ramp(self.count) * self._number(self.width) - self._starts()
        pixels = image.transpose(CHANNELS_LAST).reshape((image.shape[0], self.count * self.width, image.shape[1]))
        places = times + shifts.gather(rows, axis=0)
        return pixels.gather(places, axis=1).transpose((0, 2, 1))
