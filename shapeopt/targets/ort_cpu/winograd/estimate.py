"""What a fast convolution saves, in time, and costs, in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Pool
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import ELEMENTWISE, INT64, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements, nbytes, products
from shapeopt.targets.cpu_time import WinogradWork
from shapeopt.targets.ort_cpu.winograd.chains import MOST_POINTWISE
from shapeopt.targets.ort_cpu.winograd.convolve import Method
from shapeopt.targets.ort_cpu.winograd.links import MOST_POOLED, is_image, usual_tiling

# Roughly the links of a chain. Matching those themselves may read weights.
LINKS = {*ELEMENTWISE, Op.VIEW, Op.CONCAT, Op.POOL, Op.PAD, Op.BATCH_NORM, Op.INSTANCE_NORM, Op.CONV_TRANSPOSE}


def work_of(conv: UOp, method: Method) -> WinogradWork:
    """Inside a chain, at the size profile."""
    outputs, inputs = map(dim.number, conv.src[1].shape[:2])
    tiling, points, widened = method.tiling(conv), method.points, inputs * method.segments
    blocks, area = tiling.strips * tiling.blocks, math.prod(tiling.tile)
    tiles, weights = blocks * dim.typical(tiling.batch * tiling.length), points * widened * outputs
    spectra, rows = tiles * points * (widened + outputs), tiles * points * method.segments
    work = WinogradWork(
        strips=tiling.strips,
        products=tiles * weights,
        weights=tiling.strips * weights,
        transforms=tiles * points * (points * widened + area * outputs),
        spectra=spectra,
        rows=rows,
        indices=0 if dim.static(conv.shape) else rows,
    )
    if method.is_by_axis:
        side, width = math.sqrt(points), math.sqrt(area)  # of a square tile, before and after
        forward, backward = tiles * points * widened, tiles * side * width * outputs
        work = work._replace(transforms=2 * side * forward + (side + width) * backward, between=forward + backward)
    return work._replace(reordered=spectra) if method.is_grouped else work._replace(packed=blocks * weights)


def extra_bytes(conv: UOp, method: Method) -> int:
    """The transformed weights for the old, and the tables of a layer whose sizes are static."""
    work = work_of(conv, method)
    tables = INT64.itemsize * (work.rows - work.indices)
    return round(conv.dtype.itemsize * work.weights / work.strips + tables) - nbytes(conv.src[1])


def kept_shares(savings: Mapping[UOp, float], users: Users, rates: WinogradWork) -> dict[UOp, float]:
    """For each Conv, the share of its chain's `savings` that its links and the ways in and out leave."""
    in_rows = _in_rows(savings, users)
    chains = {u: [u] for u in in_rows}
    for u in in_rows:
        for source in (x for x in u.src if x in in_rows and chains[x] is not chains[u]):
            shorter, longer = sorted((chains[u], chains[source]), key=len)
            longer += shorter
            chains |= dict.fromkeys(shorter, longer)
    shares: dict[UOp, float] = {}
    for chain in (chain for u, chain in chains.items() if chain[0] is u):
        entries = {x for u in chain for x in u.src if x not in in_rows and not x.is_constant and x.is_typed}
        ways = WinogradWork(entered=sum(map(elements, entries)), left=sum(map(elements, users.exits(chain, in_rows))))
        spent = ways.time(rates) + sum(_link_work(u).time(rates) for u in chain if u not in savings)
        convs = [u for u in chain if u in savings]
        shares |= dict.fromkeys(convs, 1 - spent / sum(savings[u] for u in convs) if convs else 0)
    return shares


def _link_work(u: UOp) -> WinogradWork:
    """What a link does on rows, beyond what it does on an image. It also works where the tiles overhang."""
    if u.op not in (Op.POOL, Op.CONV, Op.CONCAT) or not is_image(u):
        return WinogradWork()
    tiling = usual_tiling(u)
    covered = math.prod(tiling.tile) * dim.typical(tiling.tiles) / max(dim.typical(dim.product(u.shape[2:])), 1)
    if u.op is Op.CONV:  # its bias and activation are no longer fused
        return WinogradWork(products=(covered - 1) * products(u), copied=covered * elements(u))
    copies = 2 * min(math.prod(u.arg.window.kernel), MOST_POOLED) if isinstance(u.arg, Pool) else 1
    return WinogradWork(copied=copies * covered * elements(u))


def _in_rows(fast: Mapping[UOp, float], users: Users) -> dict[UOp, None]:
    """The `fast` Convs, and the links that lead from one to another."""
    pointwise: dict[UOp, int] = {}  # the fewest pointwise Convs since a fast one
    for u in users:
        is_pointwise = u.op is Op.CONV and set(u.arg_as(Conv).window.kernel) == {1}
        if u in fast:
            pointwise[u] = 0
        elif (is_pointwise or u.op in LINKS) and (ways := [pointwise[x] for x in u.src if x in pointwise]):
            count = min(ways) + is_pointwise
            pointwise |= {u: count} if count <= MOST_POINTWISE else {}
    kept: dict[UOp, None] = {}
    for u in reversed(pointwise):
        if u in fast or any(reader in kept for reader in users[u]):
            kept[u] = None
    return kept
