"""A target can be added from outside the package: here one whose Div is slow."""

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
from shapeopt.rewrite.target import TARGETS, Limit, Target

HALVED = "g (float[N] x) => (float[N] y) <float half = {0.5}> { a = Div(x, half)  t = Tanh(a)  y = Div(t, half) }"


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(stages.lower, "regional", list(stages.lower.regional))

    class Toy(Target):
        name = "toy"
        may_add = adding_pays = True

    @stages.lower.regional_rule(Op.DIV, target=Toy)
    def double(u, users, target):
        """x / 0.5 is x + x, and x * 2."""
        x = u.src[0]
        if u.src[1].uniform == 0.5:
            yield Alternative({u: x + x}, "add", keeps_promise=target.may_add, pays=target.adding_pays)
            yield Alternative(lambda: {u: x * 2}, "multiply")

    yield Toy
    del RULES["double"], TARGETS["toy"]


def operators(model):
    return " ".join(node.op_type for node in model.graph.node)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "Add Tanh Add"),
        ({"adding_pays": False}, "Mul Tanh Mul"),
        ({"limits": [Limit("toy 1", "no Add", {Op.ADD}, bool)]}, "Mul Tanh Mul"),
        ({"limits": [Limit("toy 1", "only a Div", {Op.ADD, Op.MUL}, bool)]}, "Div Tanh Div"),
    ],
)
def test_the_first_alternative_that_pays_and_hits_no_limit_is_taken(toy, changes, expected):
    for name, value in changes.items():
        setattr(toy, name, value)
    assert operators(shapeopt.optimize(parse(HALVED), target="toy", strict=True).model) == expected


def test_no_other_target_gets_its_rule(toy):
    assert "double" not in shapeopt.optimize(parse(HALVED), verify=False).report.rules


@pytest.mark.parametrize("doubt", ["may_add", "adding_pays"])
def test_what_breaks_the_promise_or_may_lose_is_taken_only_when_it_is_picked(toy, doubt):
    setattr(toy, doubt, False)
    model, options = load(parse(HALVED)), RewriteOptions(target="toy")
    ((key, choice),) = pipeline.rewrite(model, options, picks={}).choices.items()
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
    @stages.lower.regional_rule(Op.TANH, target=toy)
    def retype(u, users):
        yield {u: wrong(u.src[0])}

    try:
        result = pipeline.rewrite(
            load(parse("g (float[4] x) => (float[4] y) { y = Tanh(x) }")), RewriteOptions(target="toy")
        )
    finally:
        del RULES["retype"]
    assert operators(result.model.proto) == "Tanh"
    assert [refusal.reason for refusal in result.trace.refusals.values()] == ["the replacement has another type"]
