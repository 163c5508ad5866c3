"""Give a region of operators that do not care about layout the layout of a view at its edge."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from shapeopt.ir import dim
from shapeopt.ir.args import Attrs, Move, Pad, Reduce
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import ELEMENTWISE, FLOAT32, Op
from shapeopt.ir.relayout import Relayout
from shapeopt.ir.steps import unit_axes
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.broadcasts import is_strict
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import folded, through, without_leading_ones
from shapeopt.passes.patterns.maxima import may_hold_nan
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import layout

Rebuild = Callable[..., UOp]  # from the data sources in the new layout
Neighbours = Callable[[UOp], Sequence[UOp]]
SHORT_WALK, LONG_WALK = 8, 48  # in operators; a Reshape has less to gain than a Transpose
MATRIX_PRODUCTS = (Op.MATMUL, Op.GEMM)
ALONG_ONE_AXIS = (Op.SOFTMAX, Op.LOG_SOFTMAX, Op.CONCAT, Op.LAYER_NORM, Op.RMS_NORM)
MOVABLE = (ELEMENTWISE - {Op.IDENTITY}) | {Op.REDUCE, Op.PAD, *ALONG_ONE_AXIS, *MATRIX_PRODUCTS}


def _data(u: UOp) -> tuple[UOp, ...]:
    """The sources that are laid out as `u` is."""
    return u.src if u.op is Op.CONCAT or (u.op in ELEMENTWISE and u.op is not Op.CLIP) else u.src[:1]


def _in_layout(u: UOp, relayout: Relayout) -> Rebuild | None:
    """How to compute `u` in the new layout, if it can be."""
    if u.op not in MOVABLE or u.is_constant or (u.count == 1 and not relayout.axes):
        return None
    if relayout.view.is_reshape and any(x.op is Op.CONV for x in u.src):
        return None  # runtimes fuse it with the Conv, which is worth more than a Reshape
    for x in (u, *_data(u)):
        view = relayout.rebase(x.shape)
        if not view or (view.broadcasts and not (x.op is Op.CONST and u.op in ELEMENTWISE)):
            return None
    make, rank = u.arena.make, len(relayout.view.shape)
    if isinstance(u.arg, Reduce):
        if u.arg.kind in ("Max", "Min") and may_hold_nan(u.src[0]):
            return None
        axes = relayout.new_axes(u.arg.axes, u.rank)
        return (lambda x: x.reduce(u.arg_as(Reduce).kind, axes)) if axes and not u.arg.pooled else None
    if isinstance(pad := u.arg, Pad):
        places = {relayout.new_axis(axis, u.rank): axis for axis in pad.axes}
        before, after = ([own[places[a]] if a in places else 0 for a in range(rank)] for own in (pad.before, pad.after))
        return None if None in places else lambda x: x.pad(before, after, u.src[1], pad.mode)
    if u.op in MATRIX_PRODUCTS:
        return _product_in_layout(u, relayout)
    if u.op in ALONG_ONE_AXIS:
        axis, is_last = relayout.new_axis(u.attrs["axis"], u.rank), u.attrs["axis"] == u.rank - 1
        is_norm = u.op in (Op.LAYER_NORM, Op.RMS_NORM)
        # A Softmax along an inner axis transposes by itself.
        if axis is None or (u.op is not Op.CONCAT and (axis != rank - 1 if is_last else is_norm)):
            return None
        return lambda *data: make(u.op, (*data, *u.src[len(data) :]), Attrs(u.attrs, axis=axis))
    return lambda *data: u.redo(*data, *u.src[len(data) :])


def _product_in_layout(u: UOp, relayout: Relayout) -> Rebuild | None:
    """Channels last, it is a MatMul; channels first, a pointwise Conv."""
    linear, axis, rank = Linear.of(u), relayout.new_axis(u.rank - 1, u.rank), len(relayout.view.shape)
    if not linear or axis is None:
        return None
    if axis == rank - 1:
        if u.op is Op.MATMUL or rank == 2:
            return lambda x: replace(linear, x=x).build()
        return linear.multiply
    view = relayout.rebase(u.shape)
    if axis != 1 or rank != 4 or u.dtype != FLOAT32 or not view or view.shape[2:] == (1, 1):
        return None
    return linear.convolve if all(dim.at_most(1, size) for size in view.shape[2:]) else None


@layout.regional_rule(Op.VIEW, must_pay=True)
def move_views(u: UOp, users: Users) -> Iterator[Proposal]:
    """Transposes and Reshapes move through the operators around them, to where they cancel or cost least."""
    view, source = u.arg_as(Move).view, u.src[0]
    if not view.is_permutation or u.is_constant:
        return
    readers = [user for user in users[u] if user.op in MOVABLE]
    if readers and (relayout := Relayout.of(view.inverse(source.shape), u.shape)):
        yield from _proposals(readers, relayout, users, users.__getitem__)
    if source.op in MOVABLE and (relayout := Relayout.of(view, source.shape)):
        yield from _proposals([source], relayout, users, _data)


def _proposals(seeds: list[UOp], relayout: Relayout, users: Users, onward: Neighbours) -> Iterator[Proposal]:
    """Regions from the largest to the smallest: all that is connected, then what lies one way from the view."""
    if relayout.view.is_reshape and unit_axes(relayout.view.shape, relayout.source):
        return  # runtimes fuse less around tensors of unusual rank
    rebuild = cache(partial(_in_layout, relayout=relayout))
    seeds = [seed for seed in seeds if rebuild(seed)]

    def around(u: UOp) -> list[UOp]:
        return [*_data(u), *(user for user in users[u] if u in _data(user))]

    # A MatMul becomes a Conv only on a walk, which ends where that stops paying.
    keeps_last = relayout.new_axis(len(relayout.source) - 1, len(relayout.source)) == len(relayout.view.shape) - 1
    for excluded in ((), MATRIX_PRODUCTS) if keeps_last else (MATRIX_PRODUCTS,):
        if any((seed, relayout, excluded) not in users.tried for seed in seeds):
            region = _grow(seeds, around, lambda u: u.op not in excluded and bool(rebuild(u)), None)  # noqa: B023
            users.tried.update((u, relayout, excluded) for u in region)
            yield from _relaid(region, relayout, users, rebuild)
    walk = _grow(seeds, onward, lambda u: bool(rebuild(u)), SHORT_WALK if relayout.view.is_reshape else LONG_WALK)
    exposures = list(_exposures(walk, users))
    if exposures and min(exposures) < 0:
        yield from _relaid(walk[: exposures.index(min(exposures)) + 1], relayout, users, rebuild)


def _grow(seeds: list[UOp], near: Neighbours, joins: Callable[[UOp], bool], most: int | None) -> list[UOp]:
    region = list(filter(joins, seeds))
    seen = set(seeds)
    for u in region:
        for other in near(u):
            if other not in seen and len(region) != most:
                seen.add(other)
                if joins(other):
                    region.append(other)
    return region


def _exposures(walk: list[UOp], users: Users) -> Iterator[int]:
    """For each start of the walk, the elements to rearrange at its edge, less those that views there move now."""
    inside: set[UOp] = set()
    shares: dict[UOp, int] = {}

    def share(u: UOp) -> int:
        if u not in inside:
            return 0 if u.is_constant else -1 if u.op is Op.VIEW else 1
        if users.escapes(u):
            return 1
        outside = [user.op is Op.VIEW for user in users[u] if user not in inside]
        return 0 if not outside else -1 if all(outside) else 1

    total = 0
    for u in walk:
        inside.add(u)
        for x in (u, *_data(u)):
            before, shares[x] = shares.get(x, 0), share(x) * dim.typical(x.count)
            total += shares[x] - before
        yield total


def _relaid(
    region: list[UOp], relayout: Relayout, users: Users, rebuild: Callable[[UOp], Rebuild | None]
) -> Iterator[Proposal]:
    inside = set(region)
    if not region or (key := (frozenset(inside), relayout)) in users.tried:
        return
    users.tried.add(key)
    edge = {x for u in region for x in (*_data(u), *users[u]) if x.op is Op.VIEW}
    if len(edge) < 2 and len({x.count for u in region for x in (u, *_data(u)) if not x.is_constant}) < 2:
        return  # one view would only change places
    new: dict[UOp, UOp] = {}
    proposal: Proposal = {}

    def entering(x: UOp, user: UOp) -> UOp:
        view = relayout.rebase(x.shape)
        assert view
        if x.op is Op.CONST and user.op in ELEMENTWISE:
            if is_strict(user) and x.shape == user.shape:
                return folded(x.view(view))
            return through(x, relayout.view, relayout.source) or folded(x.view(view))
        moved = x.view(view, compose=all(reader in inside for reader in users[x]) and not users.escapes(x))
        return without_leading_ones(moved) if user.op in ELEMENTWISE and x.rank < user.rank else moved

    try:
        for u in toposort(region, sources=lambda u: [x for x in _data(u) if x in inside]):
            build, view = rebuild(u), relayout.rebase(u.shape)
            assert build and view
            new[u] = build(*(new.get(x) or entering(x, u) for x in _data(u))).from_nodes_of(u).reshape(view.shape)
            readers = [user for user in users[u] if user not in inside or u in user.src[len(_data(user)) :]]
            if readers or users.escapes(u):
                proposal |= _leaving(u, new[u], view.inverse(u.shape), readers, users)
    except Declined:
        return
    yield proposal


def _leaving(u: UOp, new: UOp, back: View, readers: list[UOp], users: Users) -> Proposal:
    proposal = {}
    for reader in readers:
        if isinstance(reader.arg, Move) and (both := back.then(reader.arg.view)):
            proposal[reader] = new.view(both)
    if len(proposal) < len(readers) or users.escapes(u):
        proposal[u] = new.view(back)
    return proposal
