"""Which slices are written as the outputs of one Split."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shapeopt.emit.writer import Writer
from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.steps import Slice, Spelling, Step
from shapeopt.ir.uop import AsRead, UOp, origins_of
from shapeopt.rewrite.driver import Claim
from shapeopt.rewrite.stages import lower

SLICES_AS_SPLIT = lower.declare("slices_as_split", "Slices that partition one value along one axis are one Split.")
SPLIT_AS_SLICES = lower.declare("split_as_slices", "A Split whose outputs are not all read copies only those that are.")

Place = tuple[UOp, Spelling]  # a source, and the steps taken from it


class Split(NamedTuple):
    pieces: Spelling
    as_read: AsRead | None

    def write(self, writer: Writer, x: UOp) -> list[UOp]:
        types = [Type(x.dtype, piece.shape) for piece in self.pieces]
        if self.as_read:
            return writer.as_read(self.as_read, (x,), types)
        first = self.pieces[0]
        assert isinstance(first, Slice)
        axis = first.cuts[0].axis
        lengths = tuple(dim.number(piece.shape[axis]) for piece in self.pieces)
        return writer.with_list("Split", x, "split", lengths, types, axis=axis)


def find_splits(spellings: dict[UOp, Spelling], claim: Claim) -> dict[Place, Split]:
    """From each slice that is the output of a Split, to that Split."""
    takers: dict[Place, list[UOp]] = defaultdict(list)
    for u, spelling in spellings.items():
        for index, step in enumerate(spelling):
            if isinstance(step, Slice):
                takers[u.src[0], spelling[: index + 1]].append(u)
    found: dict[Place, Split] = {}
    for u in spellings:
        if (read := u.as_read) and read.pieces and (u.src[0], spellings[u]) not in found:
            places: list[Place] = [(u.src[0], (piece,)) for piece in read.pieces]
            if all(place in takers for place in places) or not claim(SPLIT_AS_SLICES, u.origins, u, ["Slice"]):
                found |= dict.fromkeys(places, Split(read.pieces, read))
    for (source, before), pieces in _partitions([place for place in takers if place not in found]):
        places = [(source, (*before, piece)) for piece in pieces]
        views = [u for place in places for u in takers[place]]
        if claim(SLICES_AS_SPLIT, origins_of(views), views[0], ["Split"]):
            found |= dict.fromkeys(places, Split(pieces, None))
    return found


def _partitions(slices: list[Place]) -> Iterator[tuple[Place, Spelling]]:
    """Each value that some of these slices cover exactly, and those slices in order."""
    siblings: dict[tuple[Place, int], dict[int, tuple[Step, int]]] = defaultdict(dict)
    for source, (*before, step) in slices:
        if isinstance(step, Slice) and len(step.cuts) == 1 and (cut := step.cuts[0]).step == 1:
            span = dim.static(cut.resolve(step.source[cut.axis]) or ())
            if span and span[1]:  # an empty one would follow itself in the chain below
                siblings[(source, tuple(before)), cut.axis][span[0]] = step, span[1]
    for (place, axis), by_start in siblings.items():
        chain: list[Step] = []
        end = 0
        while end in by_start:
            step, length = by_start[end]
            chain.append(step)
            end += length
        if len(chain) > 1 and end == chain[0].source[axis]:
            yield place, tuple(chain)
