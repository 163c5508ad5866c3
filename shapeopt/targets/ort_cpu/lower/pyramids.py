"""Max pools of several sizes over one image, as in spatial pyramid pooling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from shapeopt.ir.args import Ints, Pool, Window
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.maxima import require_poolable_values
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.target import AnyCpu


# One pool as a pool of rows and a pool of columns gains only in NCHWc, and loses without it.
@lower.regional_rule(Op.POOL, target=AnyCpu)
def pool_from_smaller_pool(u: UOp, users: Users) -> Iterator[Proposal]:
    """Max pools of 5, 9 and 13 over one image are three of 5 in a row, which read fewer pixels."""
    reaches = {pool: reach for pool in users[u.src[0]] if (reach := _reach(pool))}
    pools = sorted(reaches, key=reaches.__getitem__)
    if len(pools) < 2 or u is not pools[0]:
        return
    chained: Proposal = {}
    for smaller, larger in pairwise(pools):
        extra = tuple(b - a for a, b in zip(reaches[smaller], reaches[larger]))
        if min(extra) >= 0:
            pool = replace(larger.arg_as(Pool), window=_centred(extra))
            chained[larger] = u.arena.make(Op.POOL, (chained.get(smaller, smaller),), pool)
    if chained:
        require_poolable_values(u.src[0])
        yield chained


def _centred(reach: Ints) -> Window:
    return replace(Window.plain(tuple(2 * n + 1 for n in reach)), before=reach, after=reach)


def _reach(u: UOp) -> Ints | None:
    """How far a max pool looks to each side of a pixel, if it keeps the image's size."""
    if not isinstance(u.arg, Pool) or u.arg.kind != "Max":
        return None
    reach = tuple(size // 2 for size in u.arg.window.kernel)
    same = replace(Window.plain(_centred(reach).kernel), auto_pad=u.arg.window.auto_pad or "SAME_UPPER")
    return reach if u.arg.window in (_centred(reach), same) else None
