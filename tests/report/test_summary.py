"""The summary says what it assumed, and what the model was."""

import sys

import numpy as np
from api.models import named, plant
from helpers import parse, rand

import shapeopt
from shapeopt.ir.ops import Op
from shapeopt.report.data import AddedNodes, Figures


def test_the_assumed_sizes_are_printed():
    model = parse("g (float[N, ?, 4] x, float[N, 1, 4] z) => (float[N, ?, 4] y) { y = Add(x, z) }")
    report = shapeopt.inspect(model, test_shapes={"z": (3, 1, 4)})
    assert "assuming N=3, x[1]=128;" in shapeopt.as_text(report)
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
