import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import mismatch, model, shapes

from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds.work import Work


@pytest.mark.parametrize(
    ("dims", "axis", "end"),
    [
        ("N, T, 8", 1, 256),
        ("N, T, 8", 0, 4),
        ("N, 8", 0, 1000),
        ("N, 3, H, W", 2, 256),
        ("N, 3, H, W", 3, 256),
        ("N, 3, 32, 32", 0, 4),
    ],
)
def test_a_model_that_drops_what_lies_beyond_a_size_is_caught(dims, axis, end):
    text = f"""g (float[{dims}] x) => (float[] y)
        <int64[1] start = {{0}}, int64[1] end = {{99999}}, int64[1] a = {{{axis}}}> {{
        y = Slice(x, start, end, a) }}"""
    assert mismatch(text, "99999", str(end)).startswith("output 'y'")


@pytest.mark.parametrize(
    ("positions", "longest"), [(2048, 1031), (512, 507), (448, 259), (256, 251), (128, 123), (77, 73)]
)
def test_a_long_feed_stays_within_the_table_of_positions(positions, longest):
    text = """g (float[B, T, 4] x) => (float[B, T, 4] y) <int64[1] start = {0}> {
        length = Shape<start = 1, end = 2>(x)  rows = Slice(table, start, length)  y = Add(x, rows) }"""
    found = shapes(parse(text, table=rand(positions, 4)))
    assert max(length for _, length, _ in found) == longest
    assert max(rows for rows, _, _ in found) == 5


def test_sound_lasts_a_second_or_more():
    text = "g (float[B, 1, T] x) => (float[B, 2, F] y) { y = Conv<strides = [160]>(x, w) }"
    assert (5, 1, 48003) in shapes(parse(text, w=rand(2, 1, 400)))


def test_a_large_picture_divides_as_it_must():
    found = shapes("g (float[B, 1, H, W] x) => (float[B, C, P, Q] y) { y = SpaceToDepth<blocksize = 32>(x) }")
    assert (5, 1, 288, 352) in found


def test_a_size_that_the_model_fixes_does_not_grow():
    assert (5, 1031, 77) in shapes(parse("g (float[B, T, K] x) => (float[] y) { y = MatMul(x, w) }", w=rand(77, 2)))


def test_a_costly_model_gets_no_large_picture():
    text = "g (float[1, 1, H, W] x) => (float[] y) { a = Conv(x, u)  b = Conv(a, w)  y = ReduceMax(b) }"
    assert max(max(shape) for shape in shapes(parse(text, u=rand(96, 1, 1, 1), w=rand(96, 96, 5, 5)))) < 256


def test_outputs_that_grow_faster_than_the_estimate_are_not_kept():
    text = """g (float[N, 1, 16] x) => (float[N, N, 16] y) { t = Transpose<perm = [1, 0, 2]>(x)  y = Sub(x, t) }"""
    assert max(shapes(text)) == (507, 1, 16)


def test_the_estimate_follows_strides_and_reshapes():
    text = """g (float[B, 3, H, W] x) => (float[] y) {
        a = Conv<strides = [4, 4]>(x, u)  r = Reshape(a, pairs)  t = Transpose(w)  m = MatMul(r, t)  y = Shape(m) }"""
    weights = {"u": rand(512, 3, 4, 4), "w": rand(2048, 1024), "pairs": np.array([-1, 1024])}
    products = 2 * 64 * 64 * (512 * 48 + 1024 * 2048 / 2)
    assert 1 < Work(Dataflow(model(parse(text, **weights))))({"x": (2, 3, 256, 256)}, 2) / products < 1.2
