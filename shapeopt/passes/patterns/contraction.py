"""A sum of products over labelled axes, and the ways to compute it from MatMuls, Muls and ReduceSums."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.equations import Labels
from shapeopt.ir.graph import toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import Sub, View, strides_of
from shapeopt.rewrite.cost import cost, nbytes

MOST_SEARCHED = 4  # factors whose every order is tried
MATRIX_START = 512  # starting one matrix of a batch takes about as long as moving this many bytes


class Factor(NamedTuple):
    """A value whose axes, but for those of length 1, each have a label."""

    x: UOp
    view: View  # of `x`, with one axis for each label
    labels: Labels

    @staticmethod
    def of(x: UOp, labels: Labels) -> Factor:
        """A label that occurs twice picks a diagonal."""
        subs: dict[str | int, Sub] = {}
        for label, size, stride in zip(labels, x.shape, strides_of(x.shape), strict=True):
            length, before = subs.get(label, (size, 0))
            if length != size:
                raise Declined("it is not known whether the diagonal is that of a square")
            subs[label] = Sub(size, before + stride)
        subs = {label: sub for label, sub in subs.items() if sub.length != 1}
        return Factor(x, View.of_axes(x.count, [[sub] for sub in subs.values()]), [*subs])

    def size(self, label: str | int) -> Dim:
        return self.view.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, axes: Sequence[Labels]) -> UOp:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for axis in axes for label in axis if label in self.labels]
        shape = tuple(dim.product(map(self.size, axis)) for axis in axes)
        if not (view := self.view.then(View.transpose(self.view.shape, order).reshape(shape))):
            raise Declined("no view arranges an operand")
        return self.x.view(view)

    def along(self, labels: Labels) -> UOp:
        return self.arranged([[label] for label in labels])

    def summed(self, kept: Collection[str | int]) -> Factor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return Factor.of(self.along(self.labels).reduce("Sum", axes), self.labels) if axes else self


def spellings(factors: Sequence[Factor], result: Labels) -> list[UOp]:
    """The product of `factors`, summed over the labels that `result` lacks. The cheapest way comes first."""
    found = []
    for whole in _contractions(factors, result):
        with suppress(Declined):
            found.append(whole.along(result))
    return sorted(dict.fromkeys(found), key=lambda u: work(u, [factor.x for factor in factors]))


def work(u: UOp, given: Collection[UOp]) -> int:
    """The cost of computing `u` from `given`. A MatMul starts each matrix anew, and reads its operands again."""

    def further(product: UOp) -> int:
        if (count := matrices(product)) == 1:
            return 0
        read = sum(dim.typical(dim.product(x.shape[-2:])) for x in product.src) * product.dtype.itemsize
        return count * (MATRIX_START + read) - sum(map(nbytes, product.src))

    known = set(toposort(given, sources=lambda x: x.src if x.op is Op.VIEW else ()))
    known |= {x.src[0] for x in known if x.op is Op.VIEW}
    return sum(cost(x) + further(x) for x in toposort([u], known))


def matrices(u: UOp) -> int:
    """How many products a MatMul takes one after another. One matrix on the right takes all rows at once."""
    if u.op is not Op.MATMUL or u.is_constant or u.src[1].rank <= 2:
        return 1
    return max(dim.typical(dim.product(u.shape[: u.rank - 1 - (u.src[0].rank > 1)])), 1)


def _contractions(factors: Sequence[Factor], result: Labels) -> Iterator[Factor]:
    if len(factors) == 1:
        yield factors[0].summed(result)
        return
    pairs = list(combinations(range(len(factors)), 2))
    is_greedy = len(factors) > MOST_SEARCHED
    for i, j in [min(pairs, key=lambda pair: _terms(*(factors[k] for k in pair)))] if is_greedy else pairs:
        rest = [factor for index, factor in enumerate(factors) if index not in (i, j)]
        kept = [*dict.fromkeys((*result, *(label for factor in rest for label in factor.labels)))]
        a, b = factors[i].summed({*kept, *factors[j].labels}), factors[j].summed({*kept, *factors[i].labels})
        for product in _products(a, b, kept)[: 1 if is_greedy else None]:
            yield from _contractions([product, *rest], result)


def _terms(a: Factor, b: Factor) -> int:
    return dim.typical(a.view.extent * dim.product(b.size(label) for label in b.labels if label not in a.labels))


def _products(a: Factor, b: Factor, kept: Labels) -> list[Factor]:
    """The ways to multiply two factors. They both have each label that is not `kept`."""
    a, b = sorted((a, b), key=lambda factor: factor.x.is_constant)
    summed = [label for label in a.labels if label not in kept]
    found = []
    if summed and all(a.size(label) == b.size(label) for label in summed):  # otherwise they may broadcast
        for left, right in ((a, b), (b, a)):
            with suppress(Declined):
                found.append(_by_matmul(left, right, summed, kept))
    if not summed or {*a.labels} == {*b.labels}:
        wide = max(a, b, key=lambda factor: len(factor.labels))
        labels = (
            wide.labels
            if {*a.labels, *b.labels} <= {*wide.labels}
            else [n for n in kept if n in (*a.labels, *b.labels)]
        )
        with suppress(Declined):
            found.append(Factor.of(a.along(labels) * b.along(labels), labels).summed(kept))
    return found


def _by_matmul(a: Factor, b: Factor, summed: Labels, kept: Labels) -> Factor:
    batch = [label for label in kept if label in a.labels and label in b.labels]
    rows, columns = ([label for label in kept if label in x.labels and label not in batch] for x in (a, b))
    leading = [[label] for label in batch]
    # Without a batch the rows can keep their axes, as those of any other layer do.
    left = a.arranged([*leading, *([rows] if batch or not rows else [[label] for label in rows]), summed])
    product = left @ b.arranged([*leading, summed, columns])
    shape = (*product.shape[: len(batch)], *map(a.size, rows), *map(b.size, columns))
    return Factor(product, View.identity(shape), [*batch, *rows, *columns])
