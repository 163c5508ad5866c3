"""What a replacement really adds and frees."""

from collections import Counter

from ir.graphs import new_input
from ir.sizes import seeded

from shapeopt.ir.graph import toposort
from shapeopt.ir.ops import Op
from shapeopt.rewrite.cost import cost
from shapeopt.rewrite.ledger import Ledger


def use_counts(roots, resolve=lambda u: u):
    roots = [resolve(root) for root in roots]
    order = toposort(roots, sources=lambda u: map(resolve, u.src))
    return dict(Counter([*roots, *(resolve(source) for u in order for source in u.src)]))


def test_a_value_dies_with_its_last_user():
    x = new_input(8)
    inner = x.apply(Op.NEG)
    outer, short = inner.apply(Op.ABS), x.apply(Op.ABS)
    trade = Ledger(use_counts([outer])).weigh({outer: short})
    assert (trade.born, trade.dead, trade.bypassed, trade.saving) == ([short], [outer, inner], False, cost(inner))
    assert trade.new_operators == set()


def test_a_value_with_another_user_is_bypassed():
    x = new_input(8)
    inner = x.apply(Op.NEG)
    outer, short = inner.apply(Op.ABS), x.apply(Op.RELU)
    trade = Ledger(use_counts([outer, inner])).weigh({outer: short})
    assert (trade.dead, trade.bypassed, trade.saving, trade.new_operators) == ([outer], True, 0, {"Relu"})


def test_work_that_exists_is_free():
    x = new_input(8)
    old, existing = x.apply(Op.NEG).apply(Op.ABS), x.apply(Op.ABS)
    ledger = Ledger(use_counts([old, existing]))
    trade = ledger.weigh({old: existing})
    ledger.settle(trade)
    assert trade.born == [] and ledger.uses == {x: 1, existing: 2}


def test_only_a_higher_rank_is_new():
    x = new_input(4, 4)
    old = x.apply(Op.NEG)
    ledger = Ledger(use_counts([old]))
    assert ledger.weigh({old: x.reshape((2, 2, 4)).apply(Op.NEG).reshape((4, 4))}).new_rank == 3
    assert ledger.weigh({old: x.apply(Op.ABS)}).new_rank == 0


@seeded(150)
def test_counts_stay_true_through_replacements(rng):
    """Each replacement is built from values that come before the one that it replaces."""
    values = [new_input(4)]
    for _ in range(10):
        values.append(rng.choice(values).apply(Op.ADD, rng.choice(values)))
    roots = rng.sample(values, 3)
    ledger = Ledger(use_counts(roots))
    for op in (Op.MUL, Op.SUB, Op.DIV):
        live = toposort(map(ledger.resolve, roots), sources=lambda u: map(ledger.resolve, u.src))
        proposal = {}
        for position in rng.sample(range(1, len(live)), min(2, len(live) - 1)):
            a, b = rng.choices([u for u in live[:position] if u not in proposal], k=2)
            proposal[live[position]] = a.apply(op, b) if rng.randrange(3) else a
        trade = ledger.weigh(proposal)
        ledger.settle(trade)
        ledger.forwards |= proposal
        assert ledger.uses == use_counts(roots, ledger.resolve)
        assert set(trade.dead) == set(live) - set(ledger.uses) and len(set(trade.dead)) == len(trade.dead)
        assert set(trade.born) == set(ledger.uses) - set(live)
