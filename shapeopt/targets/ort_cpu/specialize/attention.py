"""Attention in the form that the target runs fastest."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp, concat
from shapeopt.passes.patterns.attention import score_bytes, scores_chain
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.target import AnyCpu


# Regional, as `fuse_attention` is, so that the latter has the first turn.
@specialize.regional_rule(
    Op.MATMUL, pays=lambda u: u.rank == 4 and score_bytes(u.src[0]) > CPU.cache_bytes, target=AnyCpu
)
def attend_head_by_head(u: UOp, users: Users) -> Iterator[Proposal]:
    """On the CPU, attention whose scores would not fit in the cache is computed one head at a time."""
    heads = u.shape[1] if u.rank == 4 else 0
    if not isinstance(heads, int) or not 1 < heads <= CPU.most_heads_apart or not (chain := scores_chain(u)):
        return
    if any(x.rank >= 3 and x.shape[-3] not in (1, heads) for step in (*chain, u) for x in step.src):
        return

    def one(head: int) -> UOp:
        def part(x: UOp) -> UOp:
            return x.narrow(x.rank - 3, head, head + 1) if x.rank >= 3 and x.shape[-3] == heads else x

        done: dict[UOp, UOp] = {}
        for step in (*chain, u):
            done[step] = step.redo(*(done.get(x) or part(x) for x in step.src))
        return done[u]

    yield {u: concat(map(one, range(heads)), 1)}
