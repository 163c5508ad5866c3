"""Means that are taken before a product in place of after it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shapeopt.ir import dim
from shapeopt.ir.args import Ints, Reduce
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import WIDE_FLOATS, either_order, is_broadcast_along
from shapeopt.rewrite.facts import Exactness, local_facts
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.rounding.constants import peak
from shapeopt.rewrite.rounding.magnifiers import MOST_CANCELLED
from shapeopt.rewrite.rounding.sums import LONGEST
from shapeopt.rewrite.stages import algebra


@algebra.regional_rule(Op.REDUCE, types=WIDE_FLOATS, exact=False, must_pay=True)
def average_before_product(u: UOp, users: Users) -> Iterator[Proposal]:
    """The mean over positions of a pointwise product, as before a classifier, is the product of the mean."""
    reduction, x = u.arg_as(Reduce), u.src[0]
    if reduction.kind != "Mean" or not all(dim.at_most(1, x.shape[a]) for a in reduction.axes):
        return
    for term, residual in ((x, None), *either_order(x, Op.ADD)):
        linear = Linear.ending_in(term, users)
        if linear and _commutes(linear, reduction.axes) and all(t.shape == x.shape for t in (term, residual or x)):
            if linear.bias and peak(linear.bias) > MOST_CANCELLED:
                raise Declined("the bias would cancel a long sum")
            length = dim.product(x.shape[axis] for axis in reduction.axes)
            if local_facts(linear.x).exactness is Exactness.ALL and not dim.at_most(length, LONGEST):
                raise Declined("the rounding of a long sum over a flat input would go through the weights")
            mean = replace(linear, x=u.redo(linear.x)).build()
            yield {u: mean + u.redo(residual) if residual else mean}


@algebra.regional_rule(Op.REDUCE, types=WIDE_FLOATS, exact=False, must_pay=True)
def attend_before_product(u: UOp, users: Users) -> Iterator[Proposal]:
    """A sum with a Softmax for weights is a mean too, so it comes before a pointwise product."""
    reduction, terms = u.arg_as(Reduce), u.src[0]
    if reduction.kind != "Sum":
        return
    for values, weights in either_order(terms, Op.MUL):
        linear = Linear.ending_in(values, users)
        if not linear or values.shape != terms.shape or not _add_up_to_one(weights, terms, reduction.axes):
            continue
        if _commutes(linear, reduction.axes) and is_broadcast_along(weights, terms, [linear.axis]):
            yield {u: replace(linear, x=u.redo(terms.redo(linear.x, weights).from_nodes_of(terms))).build()}


def _add_up_to_one(weights: UOp, terms: UOp, axes: Ints) -> bool:
    if weights.op is not Op.SOFTMAX or weights.rank != terms.rank or axes != (weights.attrs["axis"],):
        return False
    return weights.shape[axes[0]] == terms.shape[axes[0]] and dim.at_most(1, terms.shape[axes[0]])


def _commutes(linear: Linear, axes: Ints) -> bool:
    return linear.is_pointwise and linear.axis not in axes
