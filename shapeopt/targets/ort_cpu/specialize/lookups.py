"""Products with rows that are looked up in a small table, as attention's relative positions are."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Type
from shapeopt.ir.equations import Labels, einsum_labels
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp, opaque
from shapeopt.ir.view import Sub, View, merged
from shapeopt.passes.patterns.match import moves_rows, traced
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.ort_cpu.target import AnyCpu

LEAST_WIDTH = 16  # of a row. Looking up one product takes about as long as a narrower row's whole work
LEAST_LOOKED_UP = 1 << 14  # elements
MOST_SHARING = 16  # heads and samples that use one gathered row. More of them repay gathering it
MOST_ROWS_PER_COLUMN = 1.25
MOST_ROWS_FOR_ANY_LENGTH = 160


@specialize.rule("Einsum", Op.MATMUL, types=[FLOAT32], since=11, exact=False, target=AnyCpu)
def look_up_after_product(u: UOp) -> Alternative | None:
    """A product with rows gathered from a small table is gathered from the product with the whole table."""
    if not any(x.is_typed and traced(x)[0].op is Op.GATHER for x in u.src) or u.is_constant:
        return None
    for x, own, rows, theirs, result in _readings(u):
        lookup = _lookup(rows)
        if lookup and (found := _looked_up(u, x, own, *lookup, theirs, result)):
            return found
    return None


def _readings(u: UOp) -> Iterator[tuple[UOp, Labels, UOp, Labels, Labels]]:
    """`u` as an Einsum of two operands, each with its labels, and the result's. The second is summed along its last."""
    if u.op is Op.MATMUL:
        equation = "...md,...dr->...mr"
    elif len(u.src) == 2 and all(x.is_typed for x in u.src):
        equation = u.arg_as(Node).given["equation"]
    else:
        return
    *terms, result = einsum_labels(equation, [x.rank for x in u.src])
    if not all(len(set(term)) == len(term) == x.rank for term, x in zip((*terms, result), (*u.src, u))):
        return
    for (x, own), (rows, theirs) in permutations(zip(u.src, terms)):
        if traced(rows)[0].op is Op.GATHER:
            order = sorted(range(rows.rank), key=[label not in result for label in theirs].__getitem__)
            yield x, own, rows.transpose(order), [theirs[axis] for axis in order], result


def _lookup(rows: UOp) -> tuple[UOp, UOp] | None:
    """The constant table, and the index into it of each of `rows`."""
    gather, view = traced(rows)
    if gather.op is not Op.GATHER or gather.attrs["axis"] or (table := gather.src[0]).op is not Op.CONST:
        return None
    if table.rank != 2 or rows.shape[-1:] != table.shape[1:] or (width := dim.number(table.shape[1])) < 2:
        return None
    if not view.is_permutation or not moves_rows(view, width):
        return None
    *outer, last = view.subs
    subs = merged([*(Sub(length, stride // width) for length, stride in outer), Sub(last.length // width, 1)])
    indices = gather.src[1]
    return table, indices.view(View(indices.count, view.offset // width, subs, rows.shape[:-1]))


def _looked_up(
    u: UOp, x: UOp, own: Labels, table: UOp, indices: UOp, theirs: Labels, result: Labels
) -> Alternative | None:
    *indexed, summed = theirs
    kept = [label for label in result if label in own]
    free = [label for label in result if label not in own]
    if len(free) != 1 or set(own) != {*kept, summed} or summed in result or not set(indexed) <= set(result):
        return None
    sizes = dict(zip(result, u.shape)) | {summed: table.shape[1]}
    if x.shape != tuple(sizes[label] for label in own):
        return None
    order = [*kept, *free]
    products = x.transpose([own.index(label) for label in (*kept, summed)]) @ table.transpose((1, 0))
    aligned = indices.transpose([indexed.index(label) for label in order if label in indexed])
    aligned = aligned.reshape([indices.shape[indexed.index(label)] if label in indexed else 1 for label in order])
    shape = tuple(sizes[label] for label in order)
    picked = opaque("GatherElements", (products, aligned.expand(shape)), Type(u.dtype, shape), axis=len(kept))
    picked = picked.transpose([order.index(label) for label in result])
    return Alternative(
        {u: picked}, pays=elements(u) <= MOST_SHARING * elements(indices) and _pays(table, indices, sizes[free[0]])
    )


def _pays(table: UOp, indices: UOp, columns: dim.Dim) -> bool:
    """Each row of the other operand meets `columns` gathered rows, which must differ from one of them to the next."""
    rows, width = map(dim.number, table.shape)
    most = MOST_ROWS_PER_COLUMN * columns if isinstance(columns, int) else MOST_ROWS_FOR_ANY_LENGTH
    is_repeated = elements(indices) >= LEAST_WIDTH * dim.typical(columns)
    return width >= LEAST_WIDTH and rows <= most and is_repeated and elements(indices) * width >= LEAST_LOOKED_UP
