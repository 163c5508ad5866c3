"""Where each policy puts its buffers."""

import pytest
from schedule.cases import CASES, graph_of, long_chain

from shapeopt.ir.graph import Graph
from shapeopt.ir.ops import Op
from shapeopt.ir.view import View
from shapeopt.schedule.build import schedule
from shapeopt.schedule.listing import kernel_listing
from shapeopt.schedule.policy import Fused, PerOperator


def kernels(graph, policy):
    return [" ".join(kernel.operators) for kernel in kernel_listing(graph, policy)]


def test_each_copying_step_of_a_view_is_a_kernel_and_views_share_those_they_begin_with():
    (x,) = graph_of("(float[4,6] x) => (y) { y = Neg(x) }").params
    half = x.narrow(1, 0, 3)
    outputs = half.view(View.transpose((4, 3), (1, 0)), compose=True), half.view(View.expand((4, 3), (2, 4, 3)))
    assert [u.src for u in outputs[:1]] == [(x,)]
    assert kernels(Graph((x,), outputs), PerOperator()) == ["Slice", "Transpose", "Expand"]
    assert kernels(Graph((x,), outputs), Fused()) == ["Slice Transpose", "Slice Expand"]


def test_level_0_fuses_only_movement():
    graph = graph_of("(float[4,6] x) => (y) { a = Transpose(x)  b = Exp(a)  c = Transpose(b)  y = Neg(c) }")
    assert kernels(graph, Fused(level=0)) == ["Transpose Exp", "Transpose Neg"]
    assert kernels(graph, Fused()) == ["Transpose Exp Transpose Neg"]


@pytest.mark.parametrize(("most", "expected"), [(3, ["Add Mul Sub", "Mul Exp"]), (4, ["Add Mul Sub Mul Exp"])])
def test_a_value_that_too_many_buffers_feed_keeps_its_own(most, expected):
    graph = graph_of("""(float[6] a, float[6] b, float[6] c, float[6] d) => (y) {
        e = Add(a, b)  f = Mul(e, c)  g = Sub(f, d)  h = Mul(g, two)  y = Exp(h) }""")
    assert kernels(graph, Fused(most_buffers=most)) == expected


def test_a_shared_value_is_stored_only_if_that_moves_less():
    readers = "y = Neg(s)  z = Abs(s)  v = Tanh(s) }"
    cheap = graph_of("(float[64] a) => (y, z, v) { s = Exp(a) " + readers)
    assert kernels(cheap, Fused()) == ["Exp Neg", "Exp Abs", "Exp Tanh"]
    wide = graph_of("(float[64] a, float[64] b, float[64] c) => (y, z, v) { s = Max(a, b, c) " + readers)
    assert kernels(wide, Fused()) == ["Max", "Neg", "Abs", "Tanh"]


def test_a_reduction_takes_its_epilogue_but_is_never_repeated():
    graph = graph_of("(float[4,6] x) => (y) { a = ReduceSum(x, second)  b = Sqrt(a)  y = Div(x, b) }")
    assert kernels(graph, Fused()) == ["ReduceSum Sqrt", "Div"]


def test_the_stages_of_a_split_reduction_stay_apart():
    graph = graph_of("(float[4,6] x) => (y) { a = ReduceSum<keepdims=0>(x, second)  y = ReduceSum(a, first) }")
    assert kernels(graph, Fused(level=2)) == ["ReduceSum", "Squeeze ReduceSum"]


def test_level_2_repeats_a_reduction_whose_result_dwarfs_its_inputs():
    graph = graph_of("(float[64,2] a, float[2,64] b) => (y) { c = MatMul(a, b)  y = ReduceMax(c, second) }")
    assert kernels(graph, Fused(level=2)) == kernels(graph, Fused(level=2, ratio=16)) == ["MatMul ReduceMax"]
    assert kernels(graph, Fused()) == kernels(graph, Fused(level=2, ratio=17)) == ["MatMul", "ReduceMax"]


def test_only_operators_that_stay_whole_are_opaque():
    listed = [kernel for text in CASES.values() for kernel in kernel_listing(graph_of(text, n=4, m=5))]
    opaque = {kernel.operators[0] for kernel in listed if not kernel.code[-1].startswith("p0[")}
    assert opaque == {"Softmax", "LayerNormalization", "TopK", "NonZero", "If"}


def test_a_fused_kernel_reads_only_what_it_touches():
    graph = graph_of("(float[4,6] x) => (y) { a = Exp(x)  b = Slice(a, first, second, first)  y = Tile(b, twice) }")
    assert [kernel.bytes for kernel in kernel_listing(graph, Fused())] == [4 * (6 + 2 * 12)]


def test_a_deep_chain_is_one_kernel():
    (kernel,) = schedule(long_chain(3000, lambda u: u.apply(Op.NEG)), Fused()).kernels
    assert (len(kernel.values), kernel.bytes_moved) == (3000, 2 * 96)


def test_forks_do_not_multiply_the_statements():
    """Each link reads the last at two places, so that inlining all would double the kernel at every link."""

    def link(u):
        return u.apply(Op.ADD, u.transpose((1, 0)).reshape(u.shape))

    scheduled = schedule(long_chain(100, link), Fused())
    assert sum(len(kernel.statements) for kernel in scheduled.kernels) < 100 * 32
