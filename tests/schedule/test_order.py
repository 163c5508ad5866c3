"""Kernels run in the order in which nodes are emitted."""

from dataclasses import replace

import pytest
from schedule.cases import CASES, graph_of, model

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.schedule.build import schedule
from shapeopt.schedule.listing import kernel_listing
from shapeopt.schedule.order import CycleError, in_dependency_order
from shapeopt.schedule.policy import PerOperator

CHAIN = "(float[4,6] x) => (y) { a = Exp(x)  b = Neg(a)  y = Add(a, b) }"


@pytest.mark.parametrize("name", ["views", "reductions", "matmul", "pools", "pad_and_concat", "opaque"])
def test_kernels_follow_the_emitted_nodes(name):
    result = pipeline.rewrite(load(model(CASES[name], n=4, m=5)), RewriteOptions())
    emitted = [node.op_type for node in result.model.proto.graph.node]
    copying = [name for name in emitted if name not in ("Reshape", "Squeeze", "Unsqueeze", "Flatten")]
    assert [name for kernel in kernel_listing(result.after) for name in kernel.operators] == copying


def test_a_kernel_waits_for_the_one_that_finds_its_size():
    graph = graph_of("""(float[4,6] x) => (y) {
        b = NonZero(x)  s = Shape(b)  k = Gather(s, one)  y = Range(zero, k, one) }""")
    finder, reader = kernel_listing(graph)
    assert (finder.operators, reader.operators, reader.reads) == (["NonZero"], ["Range"], [])
    assert [(size.tensor, size.axis) for size in reader.sizes] == [("b", 1)]


def test_writers_are_pulled_before_their_readers():
    kernels = schedule(graph_of(CHAIN), PerOperator()).kernels
    assert in_dependency_order(kernels[::-1]) == kernels


def test_a_cycle_is_refused():
    first, *rest = schedule(graph_of(CHAIN), PerOperator()).kernels
    with pytest.raises(CycleError, match="b and a wait for each other"):
        in_dependency_order([replace(first, reads=rest[0].writes), *rest])
