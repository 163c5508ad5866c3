"""The driver, with toy rules: what it accepts, refuses and records."""

from functools import reduce

import numpy as np
import pytest
from ir.graphs import names, new_input

from shapeopt.ir.args import Node
from shapeopt.ir.graph import Body, Graph
from shapeopt.ir.ops import INT64, Op
from shapeopt.ir.uop import Declined, Origin
from shapeopt.rewrite import registry
from shapeopt.rewrite.context import Context
from shapeopt.rewrite.driver import Rewriter
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.target import Target


@pytest.fixture
def stage(monkeypatch):
    monkeypatch.setattr(registry, "RULES", {})  # the real registry never sees the toys
    return registry.Stage("toys")


@pytest.fixture
def x():
    return new_input(1024)


def rewrite(stage, x, *outputs, enabled=lambda rule: True, growth=0, **limits):
    rewriter = Rewriter(x.arena, Context(Target(RewriteOptions()), enabled, growth, **limits))
    return rewriter.exhaust([stage], Graph((x,), outputs)), rewriter.trace


def reasons(trace):
    return [refusal.reason for refusal in trace.refusals.values()]


def negated(x, times):
    return reduce(lambda u, _: u.apply(Op.NEG), range(times), x)


def cancel_negations(u):
    return u.src[0].src[0] if u.src[0].op is Op.NEG else None


def expand_abs(u):
    """Two operators for two, so it pays only if the Neg goes."""
    inner = u.src[0]
    return inner.src[0].apply(Op.MUL, inner.src[0]).apply(Op.SQRT) if inner.op is Op.NEG else None


def test_a_deep_chain_takes_one_sweep(stage, x):
    stage.rule(Op.NEG)(cancel_negations)
    rewriter = Rewriter(x.arena, Context(Target(RewriteOptions()), lambda rule: True))
    assert names(rewriter.run(stage, Graph((x,), (negated(x, 3001),))).order) == ["Neg"]
    assert len(rewriter.trace.firings) == 1500


def test_the_same_graph_comes_back_if_nothing_fires(stage, x):
    stage.rule(Op.NEG)(cancel_negations)
    graph = Graph((x,), (negated(x, 2),))
    assert (
        Rewriter(x.arena, Context(Target(RewriteOptions()), lambda rule: rule.name != "cancel_negations")).run(
            stage, graph
        )
        is graph
    )


def test_firings_stop_at_the_limit(stage, x):
    stage.rule(Op.NEG)(cancel_negations)
    assert [len(names(rewrite(stage, x, negated(x, 6), firings=n)[0].order)) for n in range(5)] == [6, 4, 2, 0, 0]


def test_work_that_becomes_equal_is_merged(stage, x):
    stage.rule(Op.NEG)(cancel_negations)
    graph, _ = rewrite(stage, x, negated(x, 2).apply(Op.EXP), x.apply(Op.EXP))
    assert graph.outputs == (x.apply(Op.EXP),) * 2


def test_names_and_origins_pass_to_the_replacement(stage, x):
    stage.rule(Op.ABS)(expand_abs)
    inner, outer = x.apply(Op.NEG), x.apply(Op.NEG).apply(Op.ABS)
    inner.origins, outer.origins, outer.name = (Origin("a", "Neg"),), (Origin("b", "Abs"),), "y"
    graph, trace = rewrite(stage, x, outer)
    (firing,) = trace.firings
    assert (firing.rule, names(firing.removed), names(firing.added)) == ("expand_abs", ["Neg", "Abs"], ["Mul", "Sqrt"])
    assert graph.outputs[0].name == "y" and graph.outputs[0].origins == firing.origins == inner.origins + outer.origins


def test_work_is_not_added_beside_a_value_that_stays(stage, x):
    stage.rule(Op.ABS)(expand_abs)
    graph, trace = rewrite(stage, x, x.apply(Op.NEG).apply(Op.ABS), x.apply(Op.NEG))
    assert names(graph.order) == ["Neg", "Abs"] and reasons(trace) == ["an inner value is used elsewhere"]


def test_a_rule_that_must_pay_does_not_fire_for_nothing(stage, x):
    stage.rule(Op.ABS, must_pay=True)(expand_abs)
    assert rewrite(stage, x, x.apply(Op.NEG).apply(Op.ABS))[1].firings == []


def test_a_stated_refusal_is_recorded_once(stage, x):
    stage.rule(Op.NEG)(cancel_negations)

    @stage.rule(Op.EXP)
    def hesitate(u):
        raise Declined("not today")

    assert reasons(rewrite(stage, x, x.apply(Op.EXP), negated(x, 2))[1]) == ["not today"]


def test_forbidden_operators_and_ranks(stage, x):
    stage.rule(Op.EXP)(lambda u: u.src[0].reshape((2, 2, 256)).apply(Op.TANH).reshape(u.shape))
    y = x.apply(Op.EXP)
    assert reasons(rewrite(stage, x, y, forbidden=frozenset({"Tanh"}))[1]) == ["Tanh is forbidden"]
    assert reasons(rewrite(stage, x, y, rank=2)[1]) == ["it needs rank 3"]
    assert names(rewrite(stage, x, y, rank=3)[0].order) == ["Reshape", "Tanh", "Reshape"]


@pytest.mark.parametrize(("room", "written"), [(9000, ["Add", "Add"]), (6000, ["Exp", "Log"])])
def test_a_rule_gets_room_for_all_its_constants_or_for_none(stage, x, room, written):
    stage.rule(Op.EXP, Op.LOG)(lambda u: u.src[0].apply(Op.ADD, u.constant(np.ones(1024))))
    graph, trace = rewrite(stage, x, x.apply(Op.EXP).apply(Op.LOG), growth=room)
    assert names(graph.order) == written and len(trace.firings) == written.count("Add")
    assert set(reasons(trace)) == (set() if trace.firings else {"the file would grow by 4,096 bytes"})


def test_steps_that_the_opset_lacks_are_refused(stage):
    x = new_input(1, opset=7)
    stage.rule(Op.CONCAT)(lambda u: x.expand((2,)))
    graph, trace = rewrite(stage, x, x.apply(Op.CONCAT, x, axis=0))
    assert names(graph.order) == ["Concat"] and "for every size" in reasons(trace)[0]


def test_an_outermost_rule_waits_for_the_root(stage, x):
    seen = []
    stage.rule(Op.NEG, outermost=True)(lambda u: seen.append(u))
    rewrite(stage, x, negated(x, 3))
    assert seen == [negated(x, 3)]


def test_a_region_is_replaced_at_once_where_no_part_would_pay(stage, x):
    @stage.regional_rule(Op.NEG)
    def sink_negation(u, users):
        yield {user: u.src[0].apply(Op.ADD, user.src[1]) for user in users[u] if user.op is Op.SUB}

    a, b, minus = x.apply(Op.EXP), x.apply(Op.LOG), x.apply(Op.NEG)
    graph, trace = rewrite(stage, x, minus.apply(Op.SUB, a), minus.apply(Op.SUB, b).apply(Op.ABS))
    assert graph.outputs == (x.apply(Op.ADD, a), x.apply(Op.ADD, b).apply(Op.ABS)) and len(trace.firings) == 1


def test_bodies_are_swept_and_lose_the_captures_that_they_do_not_need(stage, x):
    stage.rule(Op.MAX)(lambda u: u.src[0])
    kept, unread, constant = (x.arena.param(x.type) for _ in range(3))
    body = Graph((), (kept.apply(Op.MAX, unread).apply(Op.ADD, constant),), (kept, unread, constant))
    ones = x.constant(np.ones(1024))
    holder = x.arena.node(Node("Run", (x.type,), bodies=(Body("body", body),)), (x, x.apply(Op.EXP), ones))
    (result,) = rewrite(stage, x, *holder)[0].outputs
    swept = result.arg.bodies[0].graph
    assert (result.src, swept.captures, swept.outputs) == ((x,), (kept,), (kept.apply(Op.ADD, ones),))


def test_a_rule_gets_only_its_types_and_opsets(stage, x):
    for flags, fires in [({"types": [x.dtype], "since": 1}, True), ({"types": [INT64]}, False), ({"since": 99}, False)]:
        stage.local.clear()
        stage.rule(Op.NEG, **flags)(cancel_negations)
        assert bool(rewrite(stage, x, negated(x, 2))[1].firings) == fires


def test_an_eager_rule_meets_the_same_conditions(stage, x):
    stage.rule(Op.ABS)(expand_abs)
    for forbidden, result in [(set(), Op.SQRT), ({"Mul"}, Op.ABS)]:
        rewriter = Rewriter(x.arena, Context(Target(RewriteOptions()), lambda rule: True, forbidden=forbidden))
        assert rewriter.eagerly(stage, abs(-x)).op is result


def test_a_local_rule_that_loses_zeros_is_kept_from_a_log(stage, x):
    stage.rule(Op.NEG, keeps_zeros=False)(cancel_negations)
    assert rewrite(stage, x, negated(x, 2))[1].firings and not rewrite(stage, x, negated(x, 2).log())[1].firings
