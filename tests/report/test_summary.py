"""The summary says what it assumed, and what the model was."""

import sys

import numpy as np
import pytest
from api.models import cluttered, named, plant
from helpers import parse, rand

import shapeopt
from shapeopt.ir.ops import Op
from shapeopt.report.data import AddedNodes, Figures


def test_the_assumed_sizes_are_printed():
    model = parse("g (float[N, ?, 4] x, float[N, 1, 4] z) => (float[N, ?, 4] y) { y = Add(x, z) }")
    report = shapeopt.inspect(model, test_shapes={"z": (3, 1, 4)})
    assert "assuming x[1]=128;" in shapeopt.as_text(report)
    assert report.assumed_sizes == {"N": 3, "x[1]": 128}
    assert report.before.bytes_moved == 4 * (2 * 3 * 128 * 4 + 3 * 4)


def test_before_has_the_work_that_lifting_spares():
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        a = Sin(x)  b = Sin(x)  s = Shape(a)  r = Reshape(b, s)  c = Cos(r)  y = Add(a, c) }"""
    report = shapeopt.inspect(parse(text))
    figures = [(each.all_kernels, each.kernels, each.bytes_moved) for each in (report.before, report.after)]
    assert figures == [(5, 4, 9 * 32), (3, 3, 7 * 32)]


def test_an_if_takes_the_memory_of_its_larger_branch():
    text = """g (bool c, float[N, T] x) => (float[A, B] y) {
        y = If(c) <then_branch = t () => (float[A, B] a) { a = Concat<axis = 0>(x, x) },
                   else_branch = e () => (float[A, B] b) { b = Transpose(x) }> }"""
    assert shapeopt.inspect(parse(text)).before.peak_bytes == 1 + 3 * 128 * 4


def test_more_nodes_come_with_their_gain():
    before, after = Figures(10, {}, 5, 10, 1000, 100, 10), Figures(14, {}, 5, 14, 500, 100, 14)
    report = shapeopt.Report(before=before, after=after, added_nodes=[AddedNodes("cut", 4, "It fits the cache.")])
    assert "4 nodes more, for bytes moved -50%\n  cut adds 4: It fits the cache." in shapeopt.as_text(report)


def test_the_rule_that_adds_nodes_is_named(monkeypatch):
    def in_halves(u):
        return u.src[0].apply(Op.MUL, 2).apply(Op.SIGMOID).apply(Op.MUL, 2).apply(Op.SUB, 1)

    plant(monkeypatch, in_halves)
    report = shapeopt.inspect(parse("g (float[4] x) => (float[4] y) { y = Tanh(x) }"), target="portable")
    assert [(each.rule, each.count) for each in report.added_nodes] == [("in_halves", 3)]


def test_why_names_where_sizes_were_lost():
    model = named(parse("g (float[N] x) => (int64[1, ?] y) { i = NonZero(x)  y = Neg(i) }"))
    text = shapeopt.as_text(shapeopt.inspect(model))
    assert "Sizes are lost at\n  NonZero, 1 time: int64[1, NonZero_dim1]\n    at /net/i" in text


def test_bench_weighs_each_model():
    text = "g (float[1, 1024] x) => (float[1, N] y) { y = MatMul(x, w) }"
    small, large = (parse(text, w=np.tile(rand(1024, 1), (1, n))) for n in (1, 8192))
    (found,) = shapeopt.bench(small, large, seconds=0)
    assert all(timing.load_milliseconds is not None for timing in found.timings)
    if sys.platform == "linux":
        assert found.timings[1].resident_bytes - found.timings[0].resident_bytes > 24e6
    assert "load time  resident memory" in shapeopt.as_text(found)


def test_sizes_that_a_feed_gave_are_not_called_assumed():
    model = parse("g (float[N, T] x, float[N, T] z) => (float[N, T] y) { y = Add(x, z) }")
    report = shapeopt.inspect(model, input_data={"x": rand(2, 5), "z": rand(2, 5)})
    assert (report.assumed_sizes, report.guessed_sizes) == ({"N": 2, "T": 5}, [])
    assert "assuming" not in shapeopt.as_text(report)


@pytest.mark.parametrize(
    "node",
    [
        "y = Concat<axis = 2>(past, new)",
        "y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(q, k, k, past, past, n, n)",
    ],
)
def test_a_size_that_the_model_leaves_no_choice_about_is_not_assumed(node):
    text = f"""g (float[1, 2, cached, kv_cache_dim] past, float[1, 2, 1, 16] new, float[1, 1, 64] q, float[1, 1, 32] k,
        int32[1] n) => (y) {{ {node} }}"""
    report = shapeopt.inspect(parse(text, domains=("com.microsoft",)))
    assert (report.assumed_sizes["kv_cache_dim"], report.guessed_sizes) == (16, ["cached"])


def test_bytes_are_not_printed_where_sizes_were_lost():
    text = "g (float[N] x, int64[3] s) => (float[?, ?, ?] y) { a = Identity(x)  e = Expand(a, s)  y = Sin(e) }"
    report = shapeopt.inspect(parse(text))
    assert not report.before.sizes_known
    assert not {"activation", "moved", "assuming"} & set(shapeopt.as_text(report).split("Operators that")[0].split())


def test_bytes_moved_come_only_with_the_rewrites():
    assert "bytes moved" in shapeopt.as_text(shapeopt.inspect(cluttered()))
    assert "bytes moved" not in shapeopt.as_text(shapeopt.optimize(cluttered(), verify=False).report)
