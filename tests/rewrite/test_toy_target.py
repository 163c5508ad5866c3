"""A target can be added from outside the package: here one whose Mul or whose Add is slow."""

import pytest
from helpers import parse

import shapeopt
from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.ir.ops import Op
from shapeopt.rewrite import stages
from shapeopt.rewrite.choices import UNCHANGED
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.registry import RULES, Alternative
from shapeopt.rewrite.target import TARGETS, Target

HALVED = "g (float[N] x) => (float[N] y) <float half = {0.5}> { a = Div(x, half)  t = Tanh(a)  y = Div(t, half) }"


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(stages.lower, "regional", list(stages.lower.regional))

    class Toy(Target):
        name = "toy"
        may_add = True

        def cost(self, u):
            return self.times.get(u.op, 0)

    @stages.lower.choice(Op.DIV, target=Toy)
    def double(u, users):
        """x / 0.5 is x + x, and x * 2."""
        x = u.src[0]
        if u.src[1].uniform == 0.5:
            yield Alternative("add", lambda: {u: x.apply(Op.ADD, x)}, keeps_promise=Toy.may_add)
            yield Alternative("multiply", lambda: {u: x.apply(Op.MUL, 2)})

    Toy.times = {Op.DIV: 9, Op.ADD: 1, Op.MUL: 2}
    yield Toy
    del RULES["double"], TARGETS["toy"]


def operators(model):
    return " ".join(node.op_type for node in model.graph.node)


@pytest.mark.parametrize(
    ("times", "expected"),
    [({}, "Add Tanh Add"), ({Op.ADD: 3}, "Mul Tanh Mul"), ({Op.DIV: 0}, "Div Tanh Div")],
)
def test_the_targets_cost_picks(toy, times, expected):
    toy.times |= times
    assert operators(shapeopt.optimize(parse(HALVED), target="toy", strict=True).model) == expected


def test_no_other_target_gets_its_rule(toy):
    assert "double" not in shapeopt.optimize(parse(HALVED), verify=False).report.rules


def test_what_breaks_the_promise_is_taken_only_when_it_is_picked(toy):
    toy.may_add = False
    model, options = load(parse(HALVED)), RewriteOptions(target="toy")
    ((key, choice),) = pipeline.rewrite(model, options).choices.items()
    assert (choice.picked, choice.alternatives, len(choice.roots)) == ("multiply", [UNCHANGED, "add", "multiply"], 2)
    assert operators(pipeline.rewrite(model, options, picks={key: "add"}).model.proto) == "Add Tanh Add"


def test_a_cap_on_rounds_is_reported(monkeypatch):
    monkeypatch.setattr(pipeline, "MOST_ROUNDS", 1)
    text = "g (float[N] x) => (float[N] y) { a = Neg(x)  b = Neg(a)  y = Abs(b) }"
    assert any("stopped after 1 rounds" in hint for hint in shapeopt.optimize(parse(text), verify=False).report.hints)


@pytest.mark.parametrize(
    "wrong", [lambda x: x.narrow(0, 0, 1), lambda x: x.reshape((1, 4)), lambda x: x.apply(Op.IS_NAN)]
)
def test_a_replacement_of_another_type_is_refused(toy, wrong):
    @stages.lower.choice(Op.TANH, target=toy)
    def retype(u, users):
        yield Alternative("wrong", lambda: {u: wrong(u.src[0])}, is_measured=True)

    try:
        result = pipeline.rewrite(
            load(parse("g (float[4] x) => (float[4] y) { y = Tanh(x) }")), RewriteOptions(target="toy")
        )
    finally:
        del RULES["retype"]
    assert operators(result.model.proto) == "Tanh"
    assert [refusal.reason for refusal in result.trace.refusals.values()] == ["the replacement has another type"]
