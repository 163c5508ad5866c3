"""Sums of products that a model spells in a costly way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shapeopt.ir import dim
from shapeopt.ir.equations import Labels
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns.contraction import MOST_SEARCHED, Factor, matrices, spellings, work
from shapeopt.passes.patterns.match import WIDE_FLOATS, reduced, traced
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import algebra

MANY_MATRICES = 32
LARGEST_REPEATED = 256  # elements. Larger matrices are those of attention, which has its own rules
MOST_WORK_LEFT = 0.7  # as a share of the model's own spelling, because the estimate is rough


@algebra.rule(Op.MATMUL, types=WIDE_FLOATS)
def stack_small_products(u: UOp) -> UOp | None:
    """Where one matrix is broadcast over many small ones, as a rotation is over points, they are rows of one."""
    a, b = u.src
    if matrices(u) < MANY_MATRICES or a.rank < 2 or a.shape[-1] != b.shape[-2]:
        return None
    if (split := _with_repeats_apart(u)) and (stacked := stack_small_products(split)):
        return stacked.reshape(u.shape)
    factors = [Factor.of(x, [*range(2 - x.rank, 0), *labels]) for x, labels in ((a, "ik"), (b, "kj"))]
    for spelling in _cheaper(u, factors, [*range(2 - u.rank, 0), *"ij"]):
        products = [x for x in toposort([spelling], sources=lambda x: x.src * (x.op is Op.VIEW)) if x.op is Op.MATMUL]
        if products and matrices(products[0]) < matrices(u):
            return spelling
    return None


@algebra.regional_rule(Op.REDUCE, types=WIDE_FLOATS, exact=False)
def sum_products_by_matmul(u: UOp, users: Users) -> Iterator[Proposal]:
    """The sum of a product that broadcasts, as a weighted sum of rows is, is a MatMul and never stores the product."""
    if not (found := reduced(u, "Sum")) or u.is_constant:
        return
    (product, axes), operands = found, _factors(found[0], users)
    # A MatMul by a constant would be taken for a layer, and quantized.
    if 1 < len(operands) <= MOST_SEARCHED and not any(x.is_constant for x in operands):
        factors = [Factor.of(x, range(product.rank - x.rank, product.rank)) for x in operands]
        result: Labels = ["summed" if axis in axes else axis for axis in range(u.rank)]
        yield from ({u: spelling} for spelling in _cheaper(u, factors, result)[:1])


def _with_repeats_apart(u: UOp) -> UOp | None:
    """The product with the repeats of a small matrix on axes of their own, where a Reshape had merged them."""
    for side, x in enumerate(u.src):
        (source, view), other = traced(x), u.src[1 - side]
        is_small = dim.at_most(dim.product(x.shape[-2:]), LARGEST_REPEATED)
        if is_small and view.axes and other.rank > 2 and other.shape[:-2] == x.shape[:-2]:
            subs = [sub for axis in view.axes[:-2] for sub in axis]
            if any(len(axis) > 1 and any(sub.stride == 0 for sub in axis) for axis in view.axes[:-2]):
                axes = *((sub,) if sub.stride != 0 else () for sub in subs), *view.axes[-2:]
                once = source.view(View.of_axes(view.extent, axes, view.offset))
                apart = other.reshape((*(sub.length for sub in subs), *other.shape[-2:]))
                return (apart @ once if side else once @ apart).from_nodes_of(u)
    return None


def _factors(u: UOp, users: Users, depth: int = MOST_SEARCHED) -> list[UOp]:
    is_inner = depth and u.op is Op.MUL and users.only(u)
    return [factor for x in u.src for factor in _factors(x, users, depth - 1)] if is_inner else [u]


def _cheaper(u: UOp, factors: Sequence[Factor], result: Labels) -> list[UOp]:
    given = [factor.x for factor in factors]
    most = MOST_WORK_LEFT * work(u, given)
    return [each for each in spellings(factors, result) if work(each, given) < most]
