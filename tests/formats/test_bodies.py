"""If, Loop and Scan."""

import numpy as np
import pytest
from helpers import Rewrite, parse, rand

YES, NO = np.array(True), np.array(False)


def either(*shapes):
    return [{"c": c, "x": rand(*shape)} for shape in shapes for c in (YES, NO)]


def trips(*shapes):
    return [{"n": np.array(n), "x": rand(*shape)} for shape in shapes for n in (0, 1, 3)]


def test_a_fact_of_one_branch_does_not_hold_outside_it():
    model = parse(
        """g (bool c, float[N, K] x) => (float[N, M] y, int64[2] s) {
            y = If(c) <then_branch = a () => (float[N, 2] p) { p = MatMul(x, w) },
                       else_branch = b () => (float[N, K] q) { q = Neg(x) }>
            s = Shape(x)
        }""",
        w=rand(3, 2),
    )
    assert "Shape" in Rewrite(model, feeds=[{"c": YES, "x": rand(2, 3)}, {"c": NO, "x": rand(2, 5)}]).ops


def test_a_size_that_both_branches_give_is_known():
    result = Rewrite(
        """g (bool c, float[N, 3] x) => (int64[1] s) {
            y = If(c) <then_branch = a () => (float[?, ?] p) { p = Concat<axis = 0>(x, x) },
                       else_branch = b () => (float[?, ?] q) { q = Neg(x) }>
            s = Shape<start = 1>(y)
        }""",
        feeds=either((2, 3)),
    )
    assert result.ops == []


def test_sizes_are_read_across_two_bodies():
    result = Rewrite(
        """g (bool c, float[N] x) => (int64[1] y) <int64[1] two = {2}> {
            found = NonZero(x)
            n = Shape<start = 1>(found)
            y = If(c) <
                then_branch = a () => (int64[1] p) {
                    r = ReduceSum<keepdims = 0>(x)  d = Cast<to = 9>(r)
                    p = If(d) <then_branch = aa () => (int64[1] u) { u = Mul(n, two) },
                               else_branch = ab () => (int64[1] v) { v = Shape(x) }> },
                else_branch = b () => (int64[1] q) { q = Add(n, two) }>
        }""",
        feeds=either((3,), (0,)),
    )
    assert result.ops.count("NonZero") == 1


def test_equal_weights_of_two_branches_are_stored_once():
    model = parse("""g (bool c, float[N, 32] x) => (float[N, 32] y) {
        y = If(c) <then_branch = a () => (float[N, 32] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[N, 32] q) { t = Relu(x)  q = MatMul(t, w) }>
    }""")
    for branch in model.graph.node[0].attribute:
        branch.g.initializer.extend(parse("g () => () {}", w=rand(32, 32)).graph.initializer)
    graph = Rewrite(model, feeds=either((2, 32))).model.graph
    assert [len(g.initializer) for g in (graph, *(a.g for a in graph.node[0].attribute))] == [1, 0, 0]


def test_a_false_shape_of_a_branch_is_corrected():
    result = Rewrite(
        """g (bool c, float[N, 3] x) => (float[N, 3] y) {
            y = If(c) <then_branch = a () => (float[1, 3] p) { p = Relu(x) },
                       else_branch = b () => (float[1, 3] q) { q = Neg(x) }>
        }""",
        feeds=either((1, 3)),
    )
    branches = result.model.graph.node[0].attribute
    assert [a.g.output[0].type.tensor_type.shape.dim[0].dim_param for a in branches] == ["N", "N"]


SQUEEZE_IF_ONE = """
    n = Shape<end = 1>(x)  is_one = Equal(n, one)
    t = If(is_one) <then_branch = a () => (float[] p) { p = Squeeze(x, zero) },
                    else_branch = b () => (float[] q) { q = Identity(x) }>"""
SMALL = {"zero": [0], "one": [1]}


def test_a_branch_whose_rank_a_later_node_rejects_is_not_taken():
    text = f"g (float[N, 2, 3] x) => (float[3, 2] y) {{ {SQUEEZE_IF_ONE} y = Transpose<perm = [1, 0]>(t) }}"
    result = Rewrite(parse(text, **SMALL), sizes=[{"N": 1}])
    assert "If" not in result.ops and "inline_constant_if" in result.fired


def test_both_ranks_stay_where_a_later_node_takes_both():
    text = f"g (float[N, 3] x) => (float[N, 2] y) {{ {SQUEEZE_IF_ONE} y = Gemm(t, w) }}"
    assert "If" in Rewrite(parse(text, w=rand(3, 2), **SMALL), sizes=[{"N": 1}, {"N": 2}]).ops


def test_a_carried_value_may_grow():
    result = Rewrite(
        """g (int64 n, float[1, 2] x) => (float[M, 2] y, int64[2] s, int64[1] width) <int64[2] zeros = {0, 0}> {
            y, s = Loop(n, , x, zeros) <body = b (int64 i, bool c, float[?, 2] v, int64[2] last) =>
                                               (bool d, float[?, 2] w, int64[2] seen) {
                d = Identity(c)  w = Concat<axis = 0>(v, x)  seen = Shape(v) }>
            width = Shape<start = 1>(y)
        }""",
        feeds=trips((1, 2)),
        flaky=True,
    )
    assert result.ops.count("Shape") == 1
    assert [firing.rule for firing in result.result.trace.firings].count("read_sizes") == 2


def test_a_change_of_shape_reaches_other_carried_values_in_later_iterations():
    Rewrite(
        """g (int64 n, float[2] x) => (int64[1] s) {
            y, z = Loop(n, , x, x) <body = b (int64 i, bool c, float[?] u, float[?] v) =>
                                              (bool d, float[?] p, float[?] q) {
                d = Identity(c)  p = Concat<axis = 0>(u, u)  q = Neg(u) }>
            s = Shape(z)
        }""",
        feeds=trips((2,)),
    )


def test_a_carried_value_may_change_its_rank():
    Rewrite(
        """g (int64 n, float[2] x) => (int64[R] s) <int64[1] zero = {0}> {
            y = Loop(n, , x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
                d = Identity(c)  w = Unsqueeze(v, zero) }>
            s = Shape(y)
        }""",
        feeds=trips((2,)),
    )


@pytest.mark.parametrize(("row", "is_known"), [("[2]", True), ("[K]", False)])
def test_stacked_results_have_the_declared_sizes_after_no_iterations(row, is_known):
    result = Rewrite(
        f"""g (int64 n, float{row} x) => (int64[1] s) {{
            y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float{row} w) {{ d = Identity(c)  w = Neg(x) }}>
            s = Shape<start = 1>(y)
        }}""",
        feeds=trips((2,)),
    )
    assert ("Loop" not in result.ops) == is_known


def test_a_body_input_may_shadow_an_outer_name():
    Rewrite(
        """g (int64 n, float[2] x) => (float[2] y) {
            alias = Identity(x)
            y = Loop(n, , x) <body = b (int64 i, bool c, float[2] x) => (bool d, float[2] w) {
                d = Identity(c)  square = Mul(x, x)  w = Sub(square, alias) }>
        }""",
        feeds=trips((2,)),
    )


def test_a_sequence_passes_through_a_body_without_an_identity():
    text = """g (int64 n, float[2] x) => (float[M] y) {
        s = SequenceConstruct(x, x)
        t = Loop(n, , s) <body = b (int64 i, bool c, seq(float[2]) v) => (bool c, seq(float[2]) v) {}>
        y = ConcatFromSequence<axis = 0>(t)
    }"""
    assert "Identity" not in Rewrite(parse(text, opset=13), feeds=trips((2,))).ops


def test_scan_follows_its_axes():
    result = Rewrite(
        """g (float[3, T] x, float[3] h) => (float[3, T] y, int64[1] s) {
            last, y = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [1],
                body = b (float[3] state, float[3] column) => (float[3] next, float[3] out) {
                    sizes = Shape(column)  same = Reshape(column, sizes)  next = Add(state, same)  out = Neg(next) }>
            s = Shape<end = 1>(y)
        }"""
    )
    assert result.ops == ["Scan", "Add", "Neg"]


def test_scan_of_opset_8_has_a_batch_axis():
    text = """g (float[1, T, 2] x, float[1, 2] h) => (float[1, 2] last) {
        last = Scan("", h, x) <num_scan_inputs = 1,
            body = b (float[2] state, float[2] row) => (float[2] next) { next = Add(state, row) }>
    }"""
    assert Rewrite(parse(text, opset=8)).ops == ["Scan", "Add"]


def test_a_branch_knows_what_its_own_operators_imply():
    model = parse(
        """g (bool c, float[N, 3] x, float[M, K] past) => (float[?, ?] y) {
            y = If(c) <then_branch = a () => (float[?, ?] p) {
                           j = Concat<axis = 1>(past, x)  n = Shape<end = 1>(x)  s = Concat<axis = 0>(n, rest)
                           p = Reshape(j, s) },
                       else_branch = b () => (float[?, ?] q) { q = Neg(past) }>
        }""",
        rest=[-1],
    )
    feeds = [{"c": c, "x": rand(2, 3), "past": rand(rows, 4)} for c, rows in ((YES, 2), (NO, 2), (NO, 5), (NO, 0))]
    assert sorted(Rewrite(model, feeds=feeds).ops) == ["Concat", "If", "Neg"]


def test_a_size_is_known_outside_though_one_branch_knows_more_of_it():
    model = parse(
        """g (bool c, float[N, K] x) => (int64[1] s) {
            y = If(c) <then_branch = a () => (float[?, ?] p) { p = MatMul(x, w) },
                       else_branch = b () => (float[?, ?] q) { q = Neg(x) }>
            s = Shape<start = 1>(y)
        }""",
        w=rand(3, 3),
    )
    assert Rewrite(model, feeds=[{"c": YES, "x": rand(2, 3)}, {"c": NO, "x": rand(2, 5)}]).ops == ["Shape"]


def test_a_branch_reads_a_size_outside_of_which_it_knows_a_bound():
    model = parse(
        """g (bool c, float[N] x, float[M] z) => (float[?, ?] y) {
            n = Shape(x)
            y = If(c) <then_branch = a () => (float[?, ?] p) { s = Concat<axis = 0>(n, rest)  p = Reshape(z, s) },
                       else_branch = b () => (float[?, ?] q) { q = Unsqueeze(x, rest) }>
        }""",
        rest=[-1],
    )
    Rewrite(model, feeds=[{"c": c, "x": rand(n), "z": rand(6)} for c, n in ((YES, 2), (YES, 1), (NO, 0), (NO, 4))])
