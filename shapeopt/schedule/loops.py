"""The loop nest of one stored value: all that it is computed from is inlined, down to what is in memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Dim, Shape, Symbol
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import nbytes
from shapeopt.schedule.indexers import INDEXERS, Code, Element, Indexing
from shapeopt.schedule.kernel import Buffer, Load, Number, Statement, Store, inner_ranges
from shapeopt.schedule.variables import Index, ravel


class LoopNest:
    def __init__(self, root: UOp, buffers: Mapping[UOp, Buffer]) -> None:
        self._root, self._buffers, self._code = root, buffers, Code()
        self.params = {buffers[root]: 0}
        self.values: dict[UOp, None] = {}  # those that are inlined, sources first
        self.statements = self._code.statements
        axes = [self._code.variables.ranges("i", lengths) for lengths in _loop_lengths(root)]
        self.ranges = tuple(r for _, ranges in axes for r in ranges)
        index = tuple(ravel(digits, lengths) for (digits, _), lengths in zip(axes, _loop_lengths(root)))
        self._code.add(Store(ravel(index, root.shape), self._inline((root, index))))

    def _inline(self, first: Element) -> Statement:
        """Run the indexers, each until it needs an element that no statement holds yet."""
        known: dict[Element, Statement] = {}
        stack = [(first, self._element(*first))]
        answer: Statement | None = None
        while stack:
            element, indexing = stack[-1]
            try:
                needed = next(indexing) if answer is None else indexing.send(answer)
            except StopIteration as done:
                answer = known[element] = done.value
                stack.pop()
            else:
                if (answer := known.get(needed)) is None:
                    stack.append((needed, self._element(*needed)))
        return known[first]

    def _element(self, u: UOp, place: Index | Dim) -> Indexing:
        code = self._code
        if u in self._buffers and u is not self._root:
            param = self.params.setdefault(self._buffers[u], len(self.params))
            return code.add(Load(param, ravel(place, u.shape) if isinstance(place, tuple) else place, u.dtype))
        if 0 in u.shape:  # it has no element, and its sizes cannot be divided by
            result: Statement = code.add(Number(0, u.dtype))
        else:
            index = place if isinstance(place, tuple) else code.variables.unravel(place, u.shape)
            result = yield from INDEXERS[u.op](code, u, index)
        self.values[u] = None
        return result

    @property
    def symbols(self) -> set[Symbol]:
        """The sizes that it needs."""
        dims = [*(r.length for r in self.ranges), *(d for statement in self.statements for d in statement.dims)]
        return {symbol for d in dims for symbol in dim.symbols(d) if symbol not in self._code.variables.lengths}

    @property
    def traffic(self) -> int:
        """A load touches as many elements as its variables have values, and a buffer counts at most once."""
        lengths, params = self._code.variables.lengths, list(self.params)
        points = math.prod(max(dim.typical(r.length), 0) for r in (*self.ranges, *inner_ranges(self.statements)))
        touched: Counter[UOp] = Counter()
        for load in (statement for statement in self.statements if isinstance(statement, Load)):
            addresses = math.prod(max(dim.typical(lengths.get(symbol, 1)), 0) for symbol in dim.symbols(load.address))
            touched[params[load.param].value] += min(addresses, points) * load.dtype.itemsize
        return nbytes(self._root) + sum(min(size, nbytes(u)) for u, size in touched.items())


def _loop_lengths(u: UOp) -> list[Shape]:
    """The loops of each axis. A View has one for each sub-axis, so that its address needs no division."""
    if isinstance(u.arg, Move) and 0 not in u.shape and u.arg.view.axes is not None:
        return [tuple(sub.length for sub in axis) for axis in u.arg.view.axes]
    return [(size,) for size in u.shape]
