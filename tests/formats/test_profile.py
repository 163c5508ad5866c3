import numpy as np
import pytest
from helpers import parse

import shapeopt
from shapeopt.formats.profile import size_profile

PICTURE = "g (float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("float[N, 3, H, W]", (1, 3, 256, 256)),
        ("uint8[N, H, W, 3]", (1, 256, 256, 3)),
        ("float[N, C, H, W]", (1, 3, 256, 256)),
        ("float[N, 1, T]", (1, 1, 16000)),
        ("float[N, 1, D, H, W]", (1, 1, 64, 64, 64)),
        ("float[N, 80, T]", (1, 80, 128)),
        ("int64[T, batch]", (1, 1)),
        ("int64[N, T]", (1, 128)),
    ],
)
def test_sizes_that_nobody_gave(declared, shape):
    graph = parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}").graph
    assert size_profile(graph, {}) == {"x": shape}


def test_a_given_size_goes_to_axes_of_the_same_name():
    graph = parse("g (int64[N, T] ids, int64[N, T] mask) => (int64[N, T] y) { y = Mul(ids, mask) }").graph
    assert size_profile(graph, {"mask": [4, 9]}) == {"ids": (4, 9), "mask": (4, 9)}


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        ({}, (1, 3, 256, 256)),
        ({"test_shapes": {"x": [2, 3, 10, 20]}}, (2, 3, 10, 20)),
        ({"input_data": [{"x": np.ones((4, 3, 5, 6), np.float32)}]}, (4, 3, 5, 6)),
    ],
)
def test_the_summary_and_bench_read_one_profile(given, shape):
    model = parse(PICTURE)
    assert shapeopt.inspect(model, **given).before.bytes_moved == 2 * 4 * np.prod(shape)
    assert tuple(shapeopt.bench(model, seconds=0, **given)[0].feed["x"]) == shape
