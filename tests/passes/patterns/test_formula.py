"""A formula matches the values that it would build, and no look-alike."""

import numpy as np
import pytest
from ir.graphs import new_input

from shapeopt.ir.ops import Op
from shapeopt.passes.patterns.formula import match, matches


@pytest.fixture
def x():
    return new_input(2, 4)


@pytest.fixture
def z(x):
    return x.arena.param(x.type)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a / (2 / (b * (b + 2)) + 1),
        lambda a, b: (1 - a.exp()) ** 2 - abs(-b).sqrt().log(),
        lambda a, b: a.map("Elu", alpha=0.5).relu().apply(Op.CLIP, 0, b),
    ],
)
def test_a_formula_matches_what_it_builds(formula, x, z):
    assert match(formula(x, z), formula) == (x, z)
    assert match(formula(x, z).relu(), formula) is None


def test_only_commuting_operands_change_places(x, z):
    assert list(matches(x * z, lambda a, b: a * b)) == [(x, z), (z, x)]
    assert list(matches(x * x, lambda a, b: a * b)) == [(x, x)]
    assert match(x.constant(3) + x, lambda a: a + 3) == (x,)
    assert list(matches(x - z, lambda a, b: a - b)) == [(x, z)]
    assert match(3 / x, lambda a: a / 3) is None


def test_a_variable_is_one_value_throughout(x, z):
    assert match(x.exp() * x, lambda a: a * a.exp()) == (x,)
    assert match(x * z.exp(), lambda a: a * a.exp()) is None
    assert match((x + z) * z, lambda a, b: (a + b) * a) == (z, x)  # the first binding of the sum is given up


def test_a_number_is_exact_and_everywhere_the_same(x):
    assert match(x * x.constant([2, 2, 2, 2]), lambda a: a * 2) == (x,)
    assert match(x * 0, lambda a: a * 0) == (x,)
    assert match(x * x.constant([2, 2, 2, 3]), lambda a: a * 2) is None
    assert match(x * 2.000001, lambda a: a * 2) is None


def test_a_number_must_not_widen_the_result(x):
    assert match(x + x.constant(np.ones((3, 1, 1))), lambda a: a + 1) is None


def test_only_the_named_attributes_count(x):
    elu = x.map("Elu", alpha=0.5)
    assert match(elu, lambda a: a.map("Elu")) == (x,)
    assert match(elu, lambda a: a.map("Elu", alpha=1.0)) is None
    assert match(elu, lambda a: a.map("Selu")) is None


def test_all_operands_count(x, z):
    assert match(x.apply(Op.MAX, z, x), lambda a, b: a.apply(Op.MAX, b)) is None


def test_a_formula_cannot_use_a_variable_from_outside(x):
    """Its pattern is built once, and would keep the first value."""
    factor = 2
    with pytest.raises(AssertionError):
        match(x * 2, lambda a: a * factor)
