"""Which 1-D and 3-D Convs there is memory to bring into NCHWc.

onnxruntime reorders a blocked Conv's filters while it loads the model, and the process keeps the pages of the old ones.
"""

from __future__ import annotations

from collections import defaultdict

from shapeopt.ir import dim
from shapeopt.ir.args import Conv
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import nbytes, products
from shapeopt.targets.cpu_time import is_depthwise

ROOM, SHARE_OF_WEIGHTS = 8 << 20, 0.1  # together about a tenth of a process that has loaded the model


def has_room(conv: UOp, users: Users) -> bool:
    """Those that use each weight most often come first, and like layers go together."""
    known, chosen = conv.arena.memo.get(has_room, (None, None))
    if known is not users:
        conv.arena.memo[has_room] = users, (chosen := _chosen(users))
    return conv in chosen


def weight_bytes(users: Users) -> int:
    return sum(nbytes(u) for u in users if u.op is Op.CONST)


def _chosen(users: Users) -> set[UOp]:
    convs = [u for u in users if isinstance(u.arg, Conv) and u.src[1].is_constant and u.src[1].count != 0]
    room = ROOM + SHARE_OF_WEIGHTS * weight_bytes(users)
    room -= sum({u.src[1]: _blocked_bytes(u) for u in convs if u.rank == 4}.values())
    alike: dict[tuple[bool, int, int], list[UOp]] = defaultdict(list)
    for u in convs:
        if u.rank != 4:
            size = dim.number(u.src[1].count)
            alike[is_depthwise(u), products(u) // size, -size].append(u)
    chosen: set[UOp] = set()
    for key in sorted(alike, reverse=True):
        if (room := room - sum({u.src[1]: _blocked_bytes(u) for u in alike[key]}.values())) >= 0:
            chosen.update(alike[key])
    return chosen


def _blocked_bytes(conv: UOp) -> int:
    """A 3-D Conv's filters are doubled, in steps that each leave a copy. Then it reads gathered planes."""
    return nbytes(conv.src[1]) * (6 if conv.rank == 5 else 3 if conv.src[0].op is Op.GATHER else 1)
