import numpy as np
import pytest
from helpers import parse, rand

import shapeopt
from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.runtime.session import Engine
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Stopwatch
from shapeopt.tuning import sizes
from shapeopt.tuning.usage import Neighbourhood, Tagged, loaded_constants

CONVS = """g (float[1, 256, H, W] x) => (float[1, 256, H, W] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, v)  r = Relu(a)  b = Conv<pads = [1, 1, 1, 1]>(r, w)  y = Relu(b) }"""


@pytest.fixture
def layout():
    return Neighbourhood(load(parse(CONVS, v=rand(256, 256, 3, 3), w=rand(256, 256, 3, 3) / 2)))


def test_a_fused_kernel_is_put_down_to_its_convolution(layout):
    tagged = Tagged(rewritten := pipeline.rewrite(layout.model, RewriteOptions()))
    feed = {"x": np.ones((1, 256, 16, 16), np.float32)}
    stopwatch = Stopwatch(Engine(optimized=True), VerifySettings(), 1, feed)
    profile = stopwatch.profile(tagged.model.to_proto().SerializeToString(), 0, 1)
    tagged.book(profile.kernels, usages := loaded_constants(rewritten))
    convolving = {place for place, usage in usages.items() if any("Conv" in kind for kind in usage.kernels)}
    assert convolving == {"node 0", "node 2"}


def test_constants_that_the_runtime_computes_as_it_loads_count_as_memory(layout):
    options = RewriteOptions(test_shapes={"x": (1, 256, 32, 32)})
    untuned = pipeline.rewrite(layout.model, options)
    picks = {key: choice.for_clock[0] for key, choice in untuned.choices.items() if choice.for_clock}
    tuned = pipeline.rewrite(layout.model, options, picks=picks)
    before, after = (sum(usage.nbytes for usage in loaded_constants(each).values()) for each in (untuned, tuned))
    assert before == 2 * 256 * 256 * 9 * 4 and after > 1.7 * before
    assert sum(weight.nbytes for weight in tuned.model.weights.values()) < 1.1 * before


@pytest.mark.parametrize(
    ("given", "most_cost", "expected"),
    [
        ({}, 1e12, {}),
        ({}, 6e8, {"x": (1, 256, 32, 32)}),
        ({}, 1, {"x": (1, 256, 16, 16)}),
        ({"x": (1, 256, 99, 99)}, 1, {}),
    ],
)
def test_only_guessed_sizes_are_halved_to_fit_the_time(layout, given, most_cost, expected):
    assert sizes.tuning_shapes(layout.model, RewriteOptions(test_shapes=given), most_cost) == expected


@pytest.mark.parametrize(
    ("cache", "given", "expected"),
    [
        ("past", {}, {"ids": (1, 1), "mask": (1, 129)}),
        ("past", {"past": (2, 2, 7, 4)}, {"past": (2, 2, 7, 4), "ids": (2, 1), "mask": (2, 8)}),
        ("past", {"ids": (1, 5)}, {}),
        ("image", {}, {}),
    ],
)
def test_a_decoder_is_tuned_on_one_new_token(cache, given, expected):
    inputs = f"int64[B, T] ids, int64[B, L] mask, float[B, 2, P, 4] {cache}"
    model = load(parse(f"g ({inputs}) => (int64[B, T] y) {{ y = Neg(ids) }}"))
    assert sizes.tuning_shapes(model, RewriteOptions(test_shapes=given), 1e12) == expected


@pytest.mark.parametrize(
    ("seconds", "given", "side"), [(1.5, {}, 128), (1e-9, {}, 16), (1e-9, {"x": (1, 4, 40, 40)}, 40)]
)
def test_bench_halves_only_guessed_sizes_of_a_slow_model(monkeypatch, seconds, given, side):
    monkeypatch.setattr(sizes, "_LONGEST_BENCH_RUN", seconds)
    model = parse("g (float[N, 4, H, W] x) => (float[N, 4, H, W] y) { y = Tanh(x) }")
    (result,) = shapeopt.bench(model, seconds=0, test_shapes=given)
    assert list(result.feed["x"]) == [1, 4, side, side]
