"""The kernels of every policy compute what onnxruntime does."""

from itertools import takewhile

import numpy as np
import pytest
from helpers import assert_agree, random_feed, run
from ir.chains import accepted, random_chain
from ir.graphs import new_input
from ir.sizes import seeded
from schedule.cases import CASES, lifted, model
from schedule.interpreter import interpret

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.schedule.policy import Fused, PerOperator

POLICIES = [PerOperator(), Fused(level=0), Fused(), Fused(level=2, most_buffers=99, ratio=0)]


def check(proto, graph, feeds):
    for feed in feeds:
        expected = run(proto, feed)
        for policy in POLICIES:
            assert_agree(expected, interpret(graph, policy, feed))


@pytest.mark.parametrize("name", CASES)
def test_static_sizes(name):
    proto = model(CASES[name], n=4, m=5)
    check(proto, lifted(proto), [random_feed(proto, {})])


@pytest.mark.parametrize("name", CASES)
def test_dynamic_sizes(name):
    proto = model(CASES[name])
    check(proto, lifted(proto), [random_feed(proto, sizes) for sizes in ({"n": 3, "m": 4}, {"n": 1, "m": 1})])


@pytest.mark.parametrize("name", ["elementwise", "views", "shifted_slices", "pad_and_concat", "gather"])
def test_empty_tensors(name):
    proto = model(CASES[name])
    check(proto, lifted(proto), [random_feed(proto, {"n": 0, "m": 2})])
    proto = model(CASES[name], n=0, m=2)
    check(proto, lifted(proto), [random_feed(proto, {})])


@pytest.mark.parametrize("name", ["views", "views_that_do_not_compose", "shifted_slices", "reductions", "matmul"])
def test_graphs_after_rewriting(name):
    proto = model(CASES[name])
    graph = pipeline.rewrite(load(proto), RewriteOptions(target="portable")).after
    check(proto, graph, [random_feed(proto, {"n": 3, "m": 4})])


def test_a_size_broadcasts_in_the_runs_where_it_is_one():
    proto = model("(float[n] x, float[m] z) => (y) { a = Exp(z)  y = Sub(x, a) }")
    check(proto, lifted(proto), [random_feed(proto, {"n": n, "m": m}) for n, m in ((3, 3), (1, 3), (3, 1), (0, 1))])


def test_both_branches():
    proto = model(CASES["branches"])
    feed = random_feed(proto, {"n": 2, "m": 3})
    check(proto, lifted(proto), [feed | {"c": np.array(taken)} for taken in (False, True)])


def test_a_reshape_to_unknown_sizes_shares_its_buffer():
    proto = model("(float[n,6] x, int64[2] to) => (y) { a = Exp(x)  b = Reshape(a, to)  y = Transpose(b) }")
    check(proto, lifted(proto), [random_feed(proto, {"n": 2}) | {"to": np.array([3, 4])}])


@seeded(100)
def test_random_views_between_computations(rng):
    links = list(takewhile(lambda link: 0 not in link.step.shape, random_chain(rng)))
    if links:
        param = u = new_input(*links[0].step.source)
        param.name = "x"
        for link in links:
            u = u.step(link.step).apply(Op.NEG)
        for _, x, expected in accepted(links):
            for policy in (PerOperator(), Fused()):
                (actual,) = interpret(Graph((param,), (u,)), policy, {"x": x})
                np.testing.assert_array_equal(actual * (-1) ** len(links), expected, strict=True)
