"""Which values are computed by a kernel of their own, and whose memory holds each one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from shapeopt.ir.args import Move, Node
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import LEAVES, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite import cost

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})


def is_alias(u: UOp) -> bool:
    """Whether `u` can be the memory of its first source under another shape."""
    if isinstance(u.arg, Node):
        return u.arg.op_type in RESHAPES and not u.arg.domain
    return u.op is Op.IDENTITY or u.is_reshape


class Storage:
    """The values that are not `dropped` are in memory. If `stepwise`, so is each step of a View."""

    def __init__(self, graph: Graph, dropped: Container[UOp] = (), *, stepwise: bool = True) -> None:
        self.launches: list[UOp] = []  # one for each kernel, in the graph's order
        self.owner: dict[UOp, UOp] = {}  # from a value in memory to the one that the memory was made for
        self.view_of: dict[UOp, UOp] = {}  # from a step to the View that it is part of
        self._picks: dict[UOp, list[UOp]] = defaultdict(list)
        for u in graph.order:
            if u.op in LEAVES:
                self.owner[u] = u
            elif u.op is Op.PICK:
                self.owner[u] = u
                self._picks[u.src[0]].append(u)
            elif stepwise and isinstance(u.arg, Move):
                self._add_steps(u, u.arg)
            elif u not in dropped:
                self._add(u, is_alias(u) and u.src[0] in self.owner)

    def _add(self, u: UOp, aliases: bool) -> None:
        if u not in self.owner:
            self.owner[u] = self.owner[u.src[0]] if aliases else u
            if not aliases or u.op is Op.NODE:  # an opaque Reshape still runs, to find its sizes
                self.launches.append(u)

    def _add_steps(self, u: UOp, move: Move) -> None:
        """Steps are interned, so Views that begin alike share those kernels, as they share the emitted nodes."""
        x = u.src[0]
        for step in move.steps:
            x = u if len(move.steps) == 1 else x.step(step)
            self.view_of.setdefault(x, u)
            self._add(x, not step.copies)
        self.owner[u] = self.owner[x]

    def results(self, launch: UOp) -> list[UOp]:
        """The values whose memory the kernel of `launch` fills."""
        return [] if self.owner[launch] is not launch else self._picks.get(launch, [launch])

    def traffic(self, launch: UOp) -> int:
        """The bytes that `launch` moves if all of its sources are in memory."""
        if self.owner[launch] is not launch:
            return 0
        return cost.traffic(launch) + sum(map(cost.traffic, self._picks.get(launch, ())))
