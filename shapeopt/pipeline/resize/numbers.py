"""Sizes that an exporter has written as plain numbers, such as the count in a mean or the width that scales boxes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from shapeopt.formats.lift.call import Call
from shapeopt.ir import dim
from shapeopt.ir.ops import ELEMENTWISE, MOVES, Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.resize.sizes import Baked, Sizes

MOST_ELEMENTS, MOST_NUMBERS = 256, 4  # of a constant that may hold sizes, such as the corners of some boxes
LEAST_SIDE, LEAST_INNER_SIDE = 7, 16  # smaller numbers are everywhere
MOST_CHANNELS = 4096
BRIGHTEST_PIXEL, PIXEL_LEVELS = 255, (127, 127.5, 128, 256)
_SCALINGS = ("Mul", "Div", "Mod", "Gemm")
_SUMS = re.compile("Reduce(Sum|L1|L2|Prod|LogSum)|MatMul|Gemm|Einsum")
_POSITIONS = ("ArgMax", "ArgMin", "TopK", "NonZero", "CumSum")


class Numbers:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._growing: set[UOp] = set()  # sums over an axis that varies, positions on one, and what is made of them
        self._summed: set[int] = set()  # how many elements those sums had
        self._averaged: set[int] = set()
        self._found: list[tuple[Call, UOp, float, float]] = []  # with the other operand, and the number's precision

    def note(self, call: Call, results: Sequence[UOp]) -> None:
        op_type, growing = call.node.op_type, self._growing
        operands = [x for x in call.inputs if x.is_typed and not x.is_constant and x.dims is None]
        if not operands or not results[0].is_typed:
            return
        if (count := self._reduced(call, results[0])) and op_type == "ReduceMean":
            self._averaged |= {count, dim.typical(self._sizes.old(call.x.count // results[0].count))}
        elif count and _SUMS.match(op_type) and not any(map(_is_softmax, operands)):
            self._summed.add(count)
            growing.update(results)
        elif op_type in _POSITIONS and self._sizes.varying_axes(call.x):
            growing.update(results[-1:])
        numbers = list(_numbers(call))
        self._found += ((call, operands[0], *each) for each in numbers)
        if not growing.isdisjoint(operands) and not (op_type == "Div" and call.inputs[1] in growing):
            if op_type == "OneHot" or (numbers and op_type in _SCALINGS):
                raise Baked(call, "combines a constant with a sum or a position that depends on the size")
            growing.update(u for u in results if u.op in (*ELEMENTWISE, *MOVES, Op.REDUCE))

    def finish(self) -> None:
        """Raises Baked if a number is one of the old sizes, or is simply made of one."""
        inputs = self._sizes.inputs.values()
        inner = {old for size in self._sizes.seen if isinstance(old := self._sizes.old(size), int)}
        sides = {n for n in inputs if n >= LEAST_SIDE} | {n for n in inner if n >= LEAST_INNER_SIDE}
        sides |= {math.prod(inputs)} if sides else set()
        halves = {(n - less) / 2 for n in inputs for less in (0, 1) if n >= 2 * LEAST_INNER_SIDE}
        anywhere = {*sides, *(n - 1 for n in sides if n > LEAST_SIDE), *halves} - {BRIGHTEST_PIXEL}
        counts = (n for n in self._summed | self._averaged if n > 3)
        in_scales = {each for n in counts for each in (n - 1, n / (n - 1), math.sqrt(n / (n - 1)))}
        in_scales |= set(map(math.sqrt, self._summed))
        for call, x, number, precision in self._found:
            suspects, readings = anywhere - _innocent(x), [number]
            if call.node.op_type in _SCALINGS:
                readings.append(1 / number)
                multiples = (n * min(round(max(readings) / n), MOST_CHANNELS) for n in self._summed)
                suspects |= {*in_scales, *multiples, *(n for n in inner if n > 2 and x.dtype.kind in "iu")}
            if any(math.isclose(each, size, rel_tol=precision) for each in readings for size in suspects):
                raise Baked(call, f"computes with the number {number:.6g}, which looks as if it came from a size")

    def _reduced(self, call: Call, result: UOp) -> int | None:
        """How many of the first operand's elements along the axes that vary went into each of the result's."""
        before, after = (dim.product(filter(self._sizes.varies, u.type.shape or ())) for u in (call.inputs[0], result))
        count = dim.divide(before, after)
        old = self._sizes.old(count) if count and self._sizes.varies(count) else None
        return old if isinstance(old, int) else None


def _numbers(call: Call) -> Iterator[tuple[float, float]]:
    """The magnitudes among a node's small constants, but for 0 and 1, each with the precision of its type."""
    arrays = [np.array(call.attrs[name], np.float32) for name in ("alpha", "min", "max") if name in call.attrs]
    if call.node.op_type in (*ELEMENTWISE, "Mod"):
        small = (x for x in call.inputs if x.op is Op.CONST and dim.at_most(x.count, MOST_ELEMENTS))
        arrays += [x.values for x in small if x.dtype.kind not in "OSU"]
        arrays += [np.array(x.uniform, x.dtype) for x in call.inputs if x.op is not Op.CONST and x.uniform is not None]
    for array in arrays:
        if len(numbers := np.unique(np.abs(array.astype(np.float64)))) <= MOST_NUMBERS:
            precision = 1e-6 if array.dtype.itemsize > 2 else 1e-3
            yield from ((float(n), precision) for n in numbers if n != 1 and 1e-30 < n < 1e30)


def _is_softmax(x: UOp) -> bool:
    """Its sum is 1 at any size."""
    return x.op is Op.SOFTMAX or (x.op in (Op.VIEW, Op.CAST, Op.IDENTITY) and _is_softmax(x.src[0]))


def _innocent(x: UOp) -> set[float]:
    """The numbers that have a better explanation: the range of an input's pixels, and the scale of attention."""
    depth = (x.src[0] if x.op is Op.MATMUL else x).shape[-1:]
    is_pixels = any(x.count == each.count for each in x.arena.inputs if each.is_typed)
    return {*(PIXEL_LEVELS if is_pixels else ()), *map(math.sqrt, dim.static(depth) or ())}
