"""Local response normalization, whose kernel calls `pow` for each element."""

from __future__ import annotations

from dataclasses import replace

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Pool, Window
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu import repays_passes
from shapeopt.targets.ort_cpu.target import AnyCpu


@specialize.rule("LRN", types=[FLOAT32], since=8, pays=repays_passes, exact=False, target=AnyCpu)
def lrn_as_pool(u: UOp) -> UOp | None:
    """The CPU's LRN is scalar. It divides by a power of an average pool of the squares, along the channels."""
    if u.rank != 4:
        return None
    x, given = u.src[0], u.arg_as(Node).given
    size, alpha, beta, bias = given["size"], given.get("alpha", 1e-4), given.get("beta", 0.75), given.get("bias", 1.0)
    if not size % 2 or min(alpha, beta, bias) <= 0 or min(map(dim.low, x.shape[1:])) < 1:
        return None
    squares = (x * x).reshape((x.shape[0], 1, *x.shape[1:]))
    window = replace(Window.plain((size, 1, 1)), before=(size // 2, 0, 0), after=(size // 2, 0, 0))
    means = u.arena.make(Op.POOL, (squares,), Pool("Mean", window, counts_pads=True)).reshape(x.shape)
    return x / (means * float(alpha) + float(bias)) ** float(beta)
