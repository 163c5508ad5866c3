"""A slice moves up through the operators that treat each index of its axis alone, so the rest is never computed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial, reduce

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import ELEMENTWISE, RELATIONS, Op
from shapeopt.ir.relayout import Relayout
from shapeopt.ir.steps import Cut, Gather, Slice, Step
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import is_broadcast_along
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import layout

SMALLER_BY = 4  # a slice that keeps more does not pay for the copies at the region's edge

Select = Callable[[UOp, int], UOp]
Demands = tuple[int | None, ...]  # for each source, the axis to slice it along
Region = list[tuple[UOp, Demands]]  # from the value that is sliced, upwards


@layout.regional_rule(Op.VIEW, must_pay=True)
def compute_only_what_is_read(u: UOp, users: Users) -> Iterator[Proposal]:
    """Work whose result is sliced, as a classifier's last layer is for its first token, is done on the slice alone."""
    whole, (first, *rest) = u.src[0], u.arg_as(Move).steps or (None,)
    if u.is_constant or not first or first.source != whole.shape or users.only(whole) is not u:
        return
    for axis, select, others in _selections(first):
        size, kept = whole.shape[axis], select(whole, axis).shape[axis]
        # Some kernels reject an empty tensor, so none may meet one that it did not meet before.
        if dim.typical(kept) * SMALLER_BY > dim.typical(size) or not dim.at_most(dim.minimum(size, 1), kept):
            continue
        for region in _regions(whole, axis, users):
            if not (part := _part_of(region, select)):
                continue
            part = part.step(Slice(part.shape, others)) if others else part.reshape(first.shape)
            yield {u: reduce(UOp.step, rest, part)}


def _selections(step: Step) -> Iterator[tuple[int, Select, tuple[Cut, ...]]]:
    """Each axis that `step` picks along, how to pick the same from another value, and what is then left to cut."""
    if isinstance(step, Gather) and len(step.taps) <= 1:
        taps = step.taps or ((1, 0),)
        yield step.axis, lambda x, axis: x.step(Gather(x.shape, axis, step.start, taps)), ()
    for cut in (cuts := step.cuts if isinstance(step, Slice) else ()):
        yield cut.axis, partial(_cut, cut), tuple(other for other in cuts if other is not cut)


def _cut(cut: Cut, x: UOp, axis: int) -> UOp:
    return x.step(Slice(x.shape, (cut._replace(axis=axis),)))


def _regions(whole: UOp, axis: int, users: Users) -> list[Region]:
    """The largest one, and in case that is refused, its largest part that needs only one value sliced.

    An operator joins the region once all its readers have, and all want the same axis of it.
    """
    if not (first := _demands(whole, axis)):
        return []
    region = [(whole, first)]
    wanted: dict[UOp, set[int | None]] = defaultdict(set)
    readers: Counter[UOp] = Counter()
    edge, narrow = {whole}, 0
    for count, (u, demands) in enumerate(region):
        narrow = count if len(edge) == 1 else narrow
        edge = edge - {u} | {x for x, demand in zip(u.src, demands) if demand is not None}
        for x, demand in zip(u.src, demands):
            wanted[x].add(demand)
        for x in dict.fromkeys(u.src):
            readers[x] += 1
            if readers[x] == len(users[x]) and not users.escapes(x):
                only, *more = wanted[x]
                if only is not None and not more and (further := _demands(x, only)):
                    region.append((x, further))
    return [each for each in (region, region[:narrow]) if any(u.op is not Op.VIEW for u, _ in each)]


def _part_of(region: Region, select: Select) -> UOp | None:
    new: dict[UOp, UOp] = {}
    for u, demands in reversed(region):
        src = [x if demand is None else new.get(x) or select(x, demand) for x, demand in zip(u.src, demands)]
        if not (part := _redone(u, src)):
            return None
        new[u] = part.from_nodes_of(u)
    return new[region[0][0]]


def _redone(u: UOp, src: list[UOp]) -> UOp | None:
    if not isinstance(u.arg, Move):
        return u.redo(*src)
    relayout = Relayout.of(u.arg.view, u.src[0].shape)
    view = relayout and relayout.rebase(src[0].shape)
    return src[0].view(view) if view and not view.broadcasts else None


def _demands(u: UOp, axis: int) -> Demands | None:
    """What a slice of `u` along `axis` needs of its sources. None if it needs the whole of `u`."""
    if u.op not in RELATIONS or u.is_constant:
        return None
    if u.op is Op.INSTANCE_NORM:
        return None  # onnxruntime's crashes on a copy of an empty image
    if isinstance(u.arg, Move):
        back = u.arg.view.is_permutation and Relayout.of(u.arg.view.inverse(u.src[0].shape), u.shape)
        before = back.new_axis(axis, u.rank) if back else None
        return None if before is None else (before,)
    if u.op in ELEMENTWISE and any(x.op is Op.CONV for x in u.src):
        return None  # runtimes fuse it with the Conv
    links, sizes = u.relation
    if axis in sizes or (u.op is Op.GEMM and not is_broadcast_along(u.src[2], u, [axis])):
        return None
    if u.op in (Op.LAYER_NORM, Op.RMS_NORM) and not all(is_broadcast_along(x, u, [axis]) for x in u.src[1:]):
        return None
    own = [source.index(axis) if axis in source else None for source in links]
    if any(index is not None and x.shape[index] not in (1, u.shape[axis]) for x, index in zip(u.src, own)):
        return None  # it is not known whether that source broadcasts
    return tuple(None if index is None or x.shape[index] == 1 else index for x, index in zip(u.src, own))
