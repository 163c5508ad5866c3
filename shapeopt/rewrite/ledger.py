"""Use counts, and from them what a replacement would really add and free."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shapeopt.ir import steps
from shapeopt.ir.args import Move
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Users, bodies, toposort
from shapeopt.ir.operators import written_operators
from shapeopt.ir.ops import LEAVES
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import cost
from shapeopt.rewrite.size_readings import has_misinferred, readings

Proposal = dict[UOp, UOp]


@dataclass
class Trade:
    """The effect of a proposal."""

    proposal: Proposal
    born: Sequence[UOp] = ()
    dead: Sequence[UOp] = ()
    bypassed: bool = False  # an inner value stays alive for its other users
    changes: Mapping[UOp, int] = field(default_factory=dict)  # of the use counts
    users: Users | None = None  # known for a regional rule
    adds: Collection[str] = ()  # operators that no UOp stands for

    @cached_property
    def saving(self) -> int:
        return sum(map(cost, self.dead)) - sum(map(cost, self.born))

    @property
    def changes_type(self) -> bool:
        return any(old.type.contradicts(new.type) for old, new in self.proposal.items())

    @property
    def adds_hazards(self) -> bool:
        arena = next(iter(self.proposal)).arena
        is_misread = arena.misinferred and has_misinferred(arena, self.new_sizes)
        return bool(is_misread) or not _hazards(self.born) <= _hazards(self.dead)

    @property
    def new_operators(self) -> set[str]:
        sides = self.born, self.dead
        added, removed = (Counter(name for u in side for name in written_operators(u)) for side in sides)
        return {*(added - removed), *self.adds}

    @property
    def new_rank(self) -> int:
        """The highest rank that it makes, or 0 if it removes one as high."""
        added, removed = (max(map(_rank, side), default=0) for side in (self.born, self.dead))
        return added if added > removed else 0

    @property
    def new_sizes(self) -> list[Dim]:
        """Those that it has to read while the model runs, in a way that it does not also remove."""
        removed = readings(self.dead)
        return [size for part, sizes in readings(self.born).items() if part not in removed for size in sizes]


def _with_bodies(values: list[UOp]) -> list[UOp]:
    graphs = (graph for u in values for body in bodies(u) for graph in body.graph.nested())
    return [*dict.fromkeys((*values, *(u for graph in graphs for u in graph.order)))]


def _rank(u: UOp) -> int:
    return steps.rank(u.arg.steps) if isinstance(u.arg, Move) else len(u.type.shape or ())


def _hazards(values: Iterable[UOp]) -> set[steps.Step]:
    return {step for u in values if isinstance(u.arg, Move) for step in steps.hazards(u.arg.steps, u.arena.dialect)}


class Ledger:
    """The number of uses of each live UOp. A replaced one forwards to its replacement."""

    def __init__(self, uses: dict[UOp, int]) -> None:
        self.uses = uses
        self.forwards: Proposal = {}

    def resolve(self, u: UOp, proposal: Proposal | None = None) -> UOp:
        while further := self.forwards.get(u) or (proposal and proposal.get(u)):
            u = further
        return u

    def weigh(self, proposal: Proposal, users: Users | None = None) -> Trade:
        def sources(u: UOp) -> list[UOp]:
            return [self.resolve(source, proposal) for source in u.src]

        targets = [self.resolve(new, proposal) for new in proposal.values()]
        born = toposort(targets, self.uses, sources)
        changes = Counter(source for u in born for source in sources(u))
        for old, new in zip(proposal, targets):
            changes[new] += self.uses[old]
            changes[old] -= self.uses[old]
        needed, dead, touched = set(changes), list(proposal), set()
        for u in dead:
            for source in sources(u):
                changes[source] -= 1
                touched.add(source)
                if self.uses.get(source, 0) + changes[source] == 0:
                    dead.append(source)
        gone, fresh = set(dead), set(born)
        # A Reshape of a value that is still read does no work twice.
        bypassed = any(not (u.op in LEAVES or (u.is_reshape and u.src[0] in needed)) for u in touched - gone - needed)
        if users and any(map(bodies, dead)):  # work and weights may move into a body, or out of it
            born, dead = _with_bodies(born), _with_bodies(dead)
            gone, fresh = set(dead), set(born)
        born, dead = [u for u in born if u not in gone], [u for u in dead if u not in fresh]
        return Trade(proposal, born, dead, bypassed, changes, users)

    def settle(self, trade: Trade) -> None:
        for u, change in trade.changes.items():
            if count := self.uses.get(u, 0) + change:
                self.uses[u] = count
            else:
                self.uses.pop(u, None)
