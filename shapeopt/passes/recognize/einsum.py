"""An Einsum as the views and the product that it stands for, which other rules and the runtime know better."""

from __future__ import annotations

from collections.abc import Sequence

from shapeopt.ir import dim
from shapeopt.ir.args import Node
from shapeopt.ir.equations import Labels, einsum_labels
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.match import WIDE_FLOATS
from shapeopt.rewrite.stages import recognize


@recognize.rule("Einsum", types=WIDE_FLOATS, exact=False)
def einsum_as_matmul(u: UOp) -> UOp | None:
    """An Einsum of two operands is a MatMul between views, so its weights are packed once."""
    if len(u.src) != 2 or not all(x.is_typed and 0 not in x.shape for x in (u, *u.src)):
        return None
    *terms, result = einsum_labels(u.arg_as(Node).given["equation"], [x.rank for x in u.src])
    if [len(term) for term in (*terms, result)] != [x.rank for x in (*u.src, u)]:
        return None
    if any(len(set(term)) != len(term) for term in terms) or not set(terms[0]) ^ set(terms[1]) <= set(result):
        return None  # a diagonal, or a sum over one operand alone
    (a, left), (b, right) = sorted(zip(u.src, terms), key=lambda operand: operand[0].is_constant)
    summed = [label for label in left if label not in result]
    if not summed or any(a.shape[left.index(label)] != b.shape[right.index(label)] for label in summed):
        return None  # Einsum would broadcast them
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    leading = [[label] for label in batch]
    # Without a batch the rows can keep their axes, as those of any other layer do.
    a = _arranged(a, left, [*leading, *([rows] if batch or not rows else [[label] for label in rows]), summed])
    product = (a @ _arranged(b, right, [*leading, summed, columns])).from_nodes_of(u)
    order = [*batch, *rows, *columns]
    shape = tuple(u.shape[result.index(label)] for label in order)
    if product.count != dim.product(shape):
        return None
    return product.view(View.transpose(shape, [order.index(label) for label in result]))


def _arranged(x: UOp, labels: Labels, axes: Sequence[Labels]) -> UOp:
    shape = tuple(dim.product(x.shape[labels.index(label)] for label in axis) for axis in axes)
    return x.view(View.transpose(x.shape, [labels.index(label) for axis in axes for label in axis]).reshape(shape))
