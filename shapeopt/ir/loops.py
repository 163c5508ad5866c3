"""What the wiring of a Loop says: how many turns it takes, and which carried values only count or collect."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Graph, closures, inputs_of
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import FLOAT32, FLOAT64, INT32, INT64, Op
from shapeopt.ir.uop import UOp

COUNTING = (INT32, INT64, FLOAT32, FLOAT64)  # tf2onnx compares its counters as floats


class Carried(NamedTuple):
    initial: UOp
    param: UOp
    following: UOp  # what the body hands to the next turn

    @property
    def collected(self) -> UOp | None:
        """The element, if this is a sequence that starts empty and gets one more in each turn."""
        is_appended = op_type(self.following) == "SequenceInsert" and self.following.src[:-1] == (self.param,)
        return self.following.src[1] if is_appended and op_type(self.initial) == "SequenceEmpty" else None


class Line(NamedTuple):
    """The number `slope * turn + offset`."""

    slope: int
    offset: Dim


class Loop:
    def __init__(self, inputs: Sequence[UOp], body: Graph, captured: Sequence[UOp]) -> None:
        self.body, (self.limit, self.condition) = body, inputs[:2]
        self.carried = list(map(Carried, inputs[2:], body.params[2:], body.outputs[1:]))
        unchanged = {each.param: each.initial for each in self.carried if each.following is each.param}
        self.invariants = dict(zip(body.captures, captured)) | unchanged

    @staticmethod
    def of(u: UOp) -> Loop | None:
        if op_type(u) != "Loop" or len(inputs := inputs_of(u)) < 2:
            return None
        ((body, captured),) = closures(u)
        return Loop(inputs, body.graph, captured) if len(inputs) == len(body.graph.params) else None

    @cached_property
    def counters(self) -> dict[UOp, Dim]:
        """The parameters that go up by one in each turn, and the number that each starts from."""
        counters: dict[UOp, Dim] = {self.body.params[0]: 0}
        for initial, param, following in self.carried:
            start = initial.dims if param.type in ((INT32, ()), (INT64, ())) else None
            if start and self._line(following, {param: 0}) == (1, 1):
                counters[param] = start[0]
        return counters

    @cached_property
    def count(self) -> Dim | None:
        """The number of turns, unless the data may end them."""
        gaps, bounds = self._gaps(self.condition, 0), self._gaps(self.body.outputs[0], -1)
        if gaps is None or bounds is None or (bounds and self.condition.op is Op.ABSENT):
            return None  # runtimes disagree on a body's condition where the Loop has none
        limits = [gap + 1 for gap in bounds]
        if not all(gap in limits or dim.at_most(1, gap) for gap in gaps):
            return None
        counts = [dim.maximum(limit, int(limit not in gaps)) for limit in limits]
        if self.limit.op is not Op.ABSENT:
            if not self.limit.dims:
                return None
            counts.append(dim.maximum(self.limit.dims[0], 0))
        return reduce(dim.minimum, counts) if counts else None

    def _gaps(self, condition: UOp, slope: int) -> list[Dim] | None:
        """Numbers such that `condition` holds while `slope * turn + gap` is positive for each."""
        u = self.invariants.get(condition, condition)
        if u.op is Op.ABSENT or u is self.body.params[1] or u.uniform is True:
            return []
        if op_type(u) == "And":
            left, right = (self._gaps(x, slope) for x in u.src)
            return None if left is None or right is None else left + right
        if u.op not in (Op.LESS, Op.GREATER):
            return None
        low, high = (self._line(x, self.counters) for x in (u.src if u.op is Op.LESS else u.src[::-1]))
        return [high.offset - low.offset] if low and high and high.slope - low.slope == slope else None

    def _line(self, u: UOp, counters: dict[UOp, Dim], depth: int = 4) -> Line | None:
        u = self.invariants.get(u, u)
        if u in counters:
            return Line(1, counters[u])
        if not depth or not u.is_typed or u.count != 1 or u.dtype not in COUNTING:
            return None
        if u.dims or (u.uniform is not None and u.uniform % 1 == 0):
            offset = u.dims[0] if u.dims else int(u.uniform)
            return Line(0, offset) if self.is_outer(offset) else None
        terms = [self._line(x, counters, depth - 1) for x in u.src if u.op in (Op.CAST, Op.ADD)]
        known = [term for term in terms if term]
        is_known = known and len(known) == len(terms)
        return Line(sum(term.slope for term in known), dim.total(term.offset for term in known)) if is_known else None

    def is_outer(self, size: Dim) -> bool:
        return is_outer(size, self.body)


def is_outer(size: Dim, body: Graph) -> bool:
    """Whether a size means something outside the body, and so is the same in every turn."""
    return all(dim.symbols(size).isdisjoint(dim.symbols(own)) for own in body.unknowns)
