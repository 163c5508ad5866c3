"""Against float64, a result is off by at most 16 times the original's error plus one rounding."""

import pytest
from rewrite.rounding.chains import fault

from shapeopt.passes.algebra import producers
from shapeopt.passes.patterns import guards
from shapeopt.rewrite import decision
from shapeopt.rewrite.rounding import sensitivity

SEEDS = range(1000)
GUARDS = {
    "offsets": (guards, "require_small_offset", lambda *_: None),
    "absorption": (guards, "require_unabsorbed", lambda *_: None),
    "responses": (guards, "require_small_response", lambda *_: None),
    "distribution": (producers, "_distributes", lambda *_: True),
    "long sums": (decision, "lengthens_sum", lambda _: False),
    "magnifiers": (sensitivity, "magnified", lambda _: ()),
    "stencils": (sensitivity, "is_stencil", lambda _: False),
    "cancelled biases": (sensitivity.Sensitivity, "_shifted", set()),
    "gains": (sensitivity.Sensitivity, "_gain", lambda *_: 1),
}


@pytest.mark.parametrize("part", range(4))
def test_no_chain_rounds_much_worse(part):
    assert list(filter(None, map(fault, SEEDS[part::4]))) == []


@pytest.mark.parametrize("guard", GUARDS)
def test_some_chain_needs_each_guard(guard, monkeypatch):
    monkeypatch.setattr(*GUARDS[guard])
    assert any(map(fault, SEEDS))
