"""What a loop can leave to operators before and after it, which do that for all turns at once."""

from __future__ import annotations

from collections.abc import Mapping

from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.graph import Graph, toposort
from shapeopt.ir.loops import Carried
from shapeopt.ir.ops import INT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.batching import batched, corner, room
from shapeopt.passes.patterns.recurrence import Collected, Recurrence, substituted
from shapeopt.rewrite.ledger import Proposal


class Hoisting:
    """The stacks that can be computed outside a loop, and the loop that is left."""

    def __init__(self, loop: Recurrence) -> None:
        self.loop = loop
        self.body: Graph | None = None  # of the loop that is left
        self.stacks: dict[UOp, UOp] = {}
        if (count := loop.count) is not None:
            self.stacks[loop.turn] = loop.turn.arena.ramp(count)
            inside = loop.varying([*(state.following for state in loop.states), *self._elements])
            self._fits = room([*filter(self._is_slice, inside), *self._elements], count)

    @property
    def _elements(self) -> list[UOp]:
        return [each.element for each in self.loop.collected]

    def _is_slice(self, u: UOp) -> bool:
        return u.op is Op.GATHER and u.src[1] in (self.loop.turn, self.loop.turn.cast(INT32))

    def stack_of(self, u: UOp) -> UOp | None:
        """Of a value that no state goes into."""
        assert self.loop.count is not None
        if not self._extend(self.stacks, [u]):
            return u.expand((self.loop.count, *u.shape))
        return self.stacks.get(u)

    def _extend(self, stacks: dict[UOp, UOp], roots: list[UOp]) -> list[UOp]:
        """Add each stack that follows from those that are known. The answer is what varies under `roots`."""
        loop, order = self.loop, self.loop.varying(roots)
        inside = set(order)
        for u in order if loop.count is not None else ():
            src = (u.src[0], loop.turn) if self._is_slice(u) else u.src
            if u in stacks or u in loop.pinned or any(x in inside and x not in stacks for x in src):
                continue
            given = [stacks.get(x) for x in src]
            if any(given) and self._fits(u) and (stack := batched(u, given, loop.count or 0)):
                stacks[u] = stack
        return order

    def without(self, lasts: Mapping[Carried, UOp], solved: Mapping[UOp, UOp]) -> Proposal | None:
        """The loop's results, where some states have `lasts` as their last values, and `solved` has stacks."""
        loop, stacks = self.loop, self.stacks
        stacks |= solved
        conditions = [loop.condition.following] if loop.condition else []
        self._extend(stacks, [*(state.following for state in loop.states), *self._elements])
        unsolved = [each.element for each in loop.collected if each.element not in stacks]
        states, recurrent = self._needed([*conditions, *unsolved], [x for x in loop.states if x not in lasts])
        scanned, later = self._after(unsolved, set(self._left([*conditions, *(state.following for state in states)])))
        if not recurrent.isdisjoint(state.param for state in lasts):
            return None
        proposal = loop.unchanged | {
            loop.finals[x.param]: self._last(x, u) for x, u in lasts.items() if x.param in loop.finals
        }
        if states or scanned:
            self.body, results = loop.closed(states, {u: stand_in.type for u, stand_in in scanned.items()}, stacks)
            proposal |= {loop.finals[x.param]: u for x, u in zip(states, results) if x.param in loop.finals}
            made = dict(zip(scanned.values(), results[len(states) :]))
            later = dict(zip(unsolved, substituted([later[u] for u in unsolved], made, loop.outer)))
        return proposal | {each.result: self._finished(each, stacks | later, scanned) for each in loop.collected}

    def _left(self, roots: list[UOp]) -> list[UOp]:
        """What the loop itself would compute of `roots`."""
        inside = set(self.loop.varying(roots)).difference(self.stacks)
        return toposort(filter(inside.__contains__, roots), sources=lambda u: filter(inside.__contains__, u.src))

    def _needed(self, roots: list[UOp], states: list[Carried]) -> tuple[list[Carried], set[UOp]]:
        """The states that `roots` or the graph need, and all that the loop computes for them."""
        needed = [state for state in states if state.param in self.loop.finals]
        while True:
            sizes = self.loop.size_sources if roots or needed else []
            left = set(self._left([*roots, *sizes, *(state.following for state in needed)]))
            if not (more := [state for state in states if state.param in left and state not in needed]):
                return [state for state in states if state in needed], left
            needed += more

    def _after(self, elements: list[UOp], recurrent: set[UOp]) -> tuple[dict[UOp, UOp], dict[UOp, UOp]]:
        """Stand-ins for the stacks that the loop hands out, and from them the stacks of `elements`."""
        loop, later = self.loop, dict(self.stacks)
        scanned: dict[UOp, UOp] = {}
        for each in loop.collected:
            if each.element in later:
                continue
            work = [u for u in self._left([each.element]) if u not in recurrent]
            edge = [x for x in self._left([each.element]) if x in recurrent and any(x in u.src for u in work)]
            trial = (
                later
                | {x: x.arena.param(Type(x.dtype, (loop.count or 0, *x.shape))) for x in edge if self._may_leave(x)}
                | scanned
            )
            self._extend(trial, [each.element])
            if any(u.op is not Op.VIEW for u in work) and each.element in trial:
                scanned |= {x: trial[x] for x in edge}
                later = trial
            else:
                later[each.element] = scanned[each.element] = each.element.arena.param(self._stack_type(each))
        return scanned, later

    def _may_leave(self, u: UOp) -> bool:
        """After no turns, a scan output has 0 for each dynamic size."""
        loop = self.loop
        is_sized = loop.count is not None and loop.has_outer_shape(u) and (loop.runs or dim.static(u.shape) is not None)
        return is_sized and self._fits(u)

    def _stack_type(self, each: Collected) -> Type:
        if each.is_joined:
            return Type(each.element.dtype, (self.loop.count or 0, *each.element.shape))
        shape, axis = each.result.shape, each.axis
        return Type(each.element.dtype, (shape[axis], *shape[:axis], *shape[axis + 1 :]))

    def _last(self, state: Carried, last: UOp) -> UOp:
        if self.loop.runs:
            return last
        if state.initial.shape != last.shape:
            raise Declined("after no turns a state would have another shape")
        return last.arena.sizes([self.loop.count or 0], ()).apply(Op.GREATER, 0).apply(Op.WHERE, last, state.initial)

    def _finished(self, each: Collected, stacks: Mapping[UOp, UOp], scanned: Mapping[UOp, UOp]) -> UOp:
        stack = stacks[each.element]
        if not self.loop.runs and each.element not in scanned:  # after no turns, a Loop gives 0 for each dynamic size
            count, *sizes = stack.shape
            stack = corner(stack, (count, *(n if isinstance(n, int) else n * dim.minimum(count, 1) for n in sizes)))
        return each.finished(stack)
