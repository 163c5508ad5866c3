"""From a View back to operators: select, then arrange, then broadcast, each only if needed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from shapeopt.ir import dim, steps
from shapeopt.ir.dim import Dim, Shape, divide, generic, product, typical
from shapeopt.ir.steps import END, Cut, Dialect, Expand, Gather, Reshape, Slice, Spelling, Step, Tile, Transpose
from shapeopt.ir.view import IndexMap, Sub, View, by_stride, fits, merged, strides_of, tiling

PORTABLE_RANK = 5  # converters stop here
MOST_INDICES = 4096  # a generated Gather stores its indices
SHORTEST_BLOCK = 16  # elements; a Gather of shorter blocks is slow


@lru_cache(maxsize=4096)
def cheapest(view: View, source: Shape, dialect: Dialect, known: Spelling | None = None) -> Spelling | None:
    """The best spelling of `view`. One that is `known` stays unless another is cheaper."""
    copied = typical(product(view.shape))
    if known is not None and not view.is_reshape and _cost(known) == (copied, 1, PORTABLE_RANK):
        return known  # nothing is cheaper than one copy by one node
    if not view.covers and (direct := _best(_selected(view, source, source), dialect, known)):
        # Another frame takes a Reshape. With a computed offset, its Slice takes computed bounds too, and long proofs.
        unbeaten = copied, 1 if isinstance(view.offset, int) else 3, PORTABLE_RANK
        if _cost(direct) <= unbeaten and not steps.hazards(direct, dialect):
            return direct
    return _best(spellings(view, source), dialect, known)


def _best(found: Iterable[Spelling], dialect: Dialect, known: Spelling | None) -> Spelling | None:
    if known is None:
        return min(found, key=lambda s: (len(steps.hazards(s, dialect)), _cost(s)), default=None)
    tolerated, highest = steps.hazards(known, dialect), max(PORTABLE_RANK, steps.rank(known))
    others = (steps.without_detours(known), *found)
    allowed = (s for s in others if steps.hazards(s, dialect) <= tolerated and steps.rank(s) <= highest)
    return min((known, *allowed), key=_cost)


def _cost(spelling: Spelling) -> tuple[int, int, int]:
    work = steps.moved(spelling) + 2 * steps.moved(tuple(filter(_breaks_blocks, spelling)))
    return work, steps.node_count(spelling), max(steps.rank(spelling), PORTABLE_RANK)


def _breaks_blocks(step: Step) -> bool:
    """Whether a Gather copies long runs element by element."""
    is_last = isinstance(step, Gather) and step.axis == len(step.source) - 1
    return is_last and any(sub.stride == 1 and typical(sub.length) >= SHORTEST_BLOCK for sub in step.view.subs[-1:])


def spellings(view: View, source: Shape) -> Iterator[Spelling]:
    if view.covers:
        yield from _arrangements(view, source)
    for frame in () if view.covers else dict.fromkeys(_frames(view, source)):
        yield from _selected(view, source, frame)
    yield from shuffles(view, source)


def _selected(view: View, source: Shape, frame: Shape) -> Iterator[Spelling]:
    for selection, rest in _selections(view, frame):
        for arrangement in _arrangements(rest, selection[-1].shape):
            yield (*_reshape(source, frame), *selection, *arrangement)


def _reshape(source: Shape, target: Shape) -> Spelling:
    return () if source == target else (Reshape(source, target),)


def _fine_subs(view: View) -> tuple[Sub, ...]:
    """The sub-axes, cut wherever a result axis ends."""
    return view.subs if view.axes is None else tuple(sub for axis in view.axes for sub in axis)


def _frames(view: View, source: Shape) -> Iterator[Shape]:
    """Shapes of the source in which a Slice may pick what the view reads.

    Those cut at the view's own strides come first: views that share a source can share that Reshape.
    """
    for subs in (_fine_subs(view), merged(by_stride(view.subs))):
        strides = [sub.stride if generic(sub.stride) > 0 else -sub.stride for sub in by_stride(subs)]
        for cuts in (strides[:-1], strides):
            frame, rest = [], view.extent
            for stride in cuts:
                if stride != 1 and (size := divide(rest, stride)) is not None:
                    frame.append(size)
                    rest = stride
            yield (1,) * (len(view.shape) - len(frame) - 1) + (*frame, rest)
    yield source


def shuffles(view: View, source: Shape) -> Iterator[Spelling]:
    """One Gather does any pattern along a single axis, and does it fast if it copies whole blocks."""
    placed = view.index_map(source) if len(source) == len(view.shape) and not view.is_reshape else None
    if placed is None:
        return
    for axis in range(len(source)):
        runs = tuple(placed.on(axis))
        if len(runs) > 1 and typical(product(source[axis + 1 :])) >= SHORTEST_BLOCK:
            gather = _gather(source, axis, placed.offsets[axis], runs)
            if gather and (joined := replace(gather, joined=True)).view == view:
                yield (joined,)


def _selections(view: View, frame: Shape) -> Iterator[tuple[Spelling, View]]:
    """Steps that copy exactly what the view reads, and the view of that copy which is left."""
    placed = view.index_map(frame)
    if placed is None or (rest := _after_selection(view, placed)) is None:
        return
    runs = [merged(by_stride(placed.on(axis))) for axis in range(len(frame))]
    partial = [axis for axis, size in enumerate(frame) if placed.offsets[axis] != 0 or tiling(runs[axis], size) is None]
    overlapping = [axis for axis in partial if len(runs[axis]) > 1]
    single = [axis for axis in partial if not runs[axis]]
    for gathered in (overlapping, *([single] if len(partial) == len(single) == 1 else [])):
        cuts = [_cut(a, frame[a], placed.offsets[a], *runs[a]) for a in partial if a not in gathered]
        found = tuple(cut for cut in cuts if cut)
        selection: list[Step] = [Slice(frame, found)] if found else []
        for axis in reversed(gathered):
            if gather := _gather(selection[-1].shape if selection else frame, axis, placed.offsets[axis], runs[axis]):
                selection.append(gather)
        if len(found) == len(cuts) and 0 < len(selection) == bool(found) + len(gathered):
            yield tuple(selection), rest


def _after_selection(view: View, placed: IndexMap) -> View | None:
    """The selected elements lie in the order of their axes and strides."""
    ranges = [r for group in placed.ranges for r in group]
    moving = [index for index, r in enumerate(ranges) if r.axis is not None]
    moving.sort(key=lambda index: (ranges[index].axis, -abs(generic(ranges[index].stride))))
    lengths = tuple(ranges[index].length for index in moving)
    strides = dict(zip(moving, strides_of(lengths)))
    rest = View.of(product(lengths), 0, (Sub(r.length, strides.get(i, 0)) for i, r in enumerate(ranges)), view.shape)
    return rest if rest.covers else None


@lru_cache(maxsize=4096)
def _cut(axis: int, size: Dim, first: Dim, run: Sub = Sub(1, 1)) -> Cut | None:  # noqa: B008
    """Bounds that give this run for every size: constants if there are any."""
    if not isinstance(run.stride, int):
        return None
    stop = first + (run.length - 1) * run.stride + (1 if run.stride > 0 else -1)
    starts = [*_unclamped(first), *_unclamped(first - size)]
    ends = [
        *_unclamped(stop),
        END if run.stride > 0 else -END,
        *_unclamped(stop - size),
        first + run.length * run.stride,
    ]
    cuts = [Cut(axis, start, end, run.stride) for start in starts for end in ends]
    cuts.sort(key=lambda cut: sum(len(b.key) for b in (cut.start, cut.end) if isinstance(b, dim.Poly)))
    return next((cut for cut in cuts if cut.resolve(size) == (first, run.length)), None)


def _unclamped(bound: Dim) -> list[Dim]:
    """`bound`, and what it would be without a `min` that Slice may apply by itself."""
    clamps = [(atoms, c) for atoms, c in dim.terms(bound) if len(atoms) == 1 and atoms[0].kind == "min"]
    return [bound, *(bound - dim.polynomial([(atoms, c)]) + c * arg for atoms, c in clamps for arg in atoms[0].args)]


def _gather(source: Shape, axis: int, first: Dim, runs: tuple[Sub, ...]) -> Gather | None:
    lengths, strides = dim.static(run.length for run in runs), dim.static(run.stride for run in runs)
    if lengths is None or strides is None or not isinstance(first, int) or not fits(first, runs, source[axis]):
        return None
    return (
        Gather(source, axis, first, tuple(zip(lengths, strides))) if typical(product(lengths)) <= MOST_INDICES else None
    )


def _arrangements(view: View, source: Shape) -> Iterator[Spelling]:
    """Spell a view that reads every element."""
    if not view.broadcasts:
        yield from _permutations(view, source)
        return
    moving = [sub for sub in view.subs if sub.stride != 0]
    for narrow, widen in _broadcasts(view):
        for spelling in _permutations(View.of(view.extent, 0, moving, narrow), source):
            yield (*spelling, *widen)


def _broadcasts(view: View) -> Iterator[tuple[Shape, Spelling]]:
    """A shape for the distinct elements, and steps that repeat them."""
    if view.axes is not None:
        narrow = tuple(product(sub.length for sub in axis if sub.stride != 0) for axis in view.axes)
        if all(old in (1, new) for old, new in zip(narrow, view.shape)):
            yield from ((start, (Expand(start, view.shape),)) for start in _without_leading_ones(narrow))
            return
        if all(sub.stride != 0 for axis in view.axes for sub in axis[1:]):
            yield narrow, (Tile(narrow, tuple(a[0].length if a and a[0].stride == 0 else 1 for a in view.axes)),)
    for subs in (_fine_subs(view), view.subs):
        narrow, wide = tuple(1 if s.stride == 0 else s.length for s in subs), tuple(s.length for s in subs)
        for start in _without_leading_ones(narrow):
            yield start, (Expand(start, wide), *_reshape(wide, view.shape))


def _without_leading_ones(shape: Shape) -> list[Shape]:
    """`shape`, and all that Expand would pad to it."""
    return [shape[skipped:] for skipped in range(len(list(itertools.takewhile(lambda size: size == 1, shape))) + 1)]


def _permutations(view: View, source: Shape) -> Iterator[Spelling]:
    if view.is_reshape:
        yield _reshape(source, view.shape)
        return
    cuttings = [view.subs, _fine_subs(view)]
    for subs in cuttings[:]:
        if placed := view.index_map(source, subs):
            cuttings.append(placed.subs(strides_of(source)))
    for subs in dict.fromkeys(cuttings):
        if order := tiling(subs, view.extent):
            before, after = tuple(sub.length for sub in order), tuple(sub.length for sub in subs)
            # Axes of length 1 ride along wherever that saves a Reshape.
            start = source if _squeezed(source) == before else before
            end = view.shape if _squeezed(view.shape) == after else after
            for rank in dict.fromkeys((len(before), len(start), len(end))):
                frame, result = (
                    full if len(full) == rank else (1,) * (rank - len(bare)) + bare
                    for full, bare in ((start, before), (end, after))
                )
                position = dict(zip(order, (axis for axis, size in enumerate(frame) if size != 1)))
                moves, units = iter(subs), (axis for axis, size in enumerate(frame) if size == 1)
                perm = tuple(next(units) if size == 1 else position[next(moves)] for size in result)
                yield (*_reshape(source, frame), Transpose(frame, perm), *_reshape(result, view.shape))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
