import random

import numpy as np
import pytest
from helpers import Rewrite, parse, rand, run
from passes.building import model as text_model


def reduction(kind, shape, axes, dtype="float", **options):
    model = parse(
        f"g ({dtype}[{shape}] x) => ({dtype}[{', '.join('?' for _ in shape.split(','))}] y)"
        f"{{ y = Reduce{kind}(x, axes) }}",
        axes=np.array(axes),
    )
    return Rewrite(model, **options)


def stages(done):
    return [op for op in done.ops if op.startswith("Reduce")]


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min"])
@pytest.mark.parametrize(("shape", "axes"), [("16384, 3", [0]), ("N, 1024, 64", [1]), ("1, 128, 16, 16", [1])])
def test_a_tall_reduction_has_two_stages(kind, shape, axes):
    assert stages(reduction(kind, shape, axes, sizes=[{"N": 2}, {"N": 1}, {"N": 0}])) == [f"Reduce{kind}"] * 2


@pytest.mark.parametrize(("kind", "first", "last"), [("L1", "Abs", "Reshape"), ("L2", "Mul", "Sqrt")])
def test_a_norm_along_an_outer_axis_is_spelled_with_sums(kind, first, last):
    done = reduction(kind, "4096, 8, 8", [0])
    assert (done.ops[0], stages(done)) == (first, ["ReduceSum"] * 2) and last in done.ops


@pytest.mark.parametrize(("kind", "first"), [("L1", "L1"), ("L2", "SumSquare"), ("SumSquare", "SumSquare")])
def test_a_norm_of_long_rows_starts_with_short_pieces(kind, first):
    assert stages(reduction(kind, "256, 512", [1])) == [f"Reduce{first}", "ReduceSum"]
    assert reduction(kind, "4096, 32", [1]).ops == [f"Reduce{kind}"]


def test_a_log_sum_exp_keeps_its_infinities():
    x = 50 * rand(64, 1024)
    x[0], x[1, 1:], x[2, 7], x[3] = -np.inf, -np.inf, np.inf, np.finfo(np.float32).min
    done = reduction("LogSumExp", "64, 1024", [1], feeds=[{"x": x}])
    assert done.ops == ["ReduceMax", "Clip", "Sub", "Exp", "ReduceSum", "Log", "Add"]
    np.testing.assert_allclose(run(done.model, {"x": x})[0], run(done.original, {"x": x})[0], rtol=1e-6)


def test_only_a_product_of_fractions_is_split():
    x = np.full((4, 32768), 2, np.float32)
    x[:, 0] = 0
    assert reduction("Prod", "4, 32768", [1], feeds=[{"x": x}]).ops == ["ReduceProd"]
    for curve, count in (("Sigmoid", 2), ("Tanh", 1)):
        body = f"p = {curve}(x); q = Sub($1.0, p); y = ReduceProd(q, $[1])"
        done = Rewrite(text_model("float[512, 256] x", body), feeds=[{"x": rand(512, 256) / 10 - 6 * (count - 1)}])
        assert len(stages(done)) == count


def random_scalar_reduction(seed):
    rng = random.Random(seed)
    kind = ("L1", "L2", "SumSquare", "LogSumExp")[seed % 4]
    shape = rng.sample([rng.choice((128, 130, 257, 600)), rng.choice((48, 97, 192)), rng.choice((12, 16)), 1], 4)
    axes = sorted(rng.sample(range(1, 5), rng.randint(1, 3)))
    feeds = [{"x": rand(n, *shape) * rng.choice((1e-9, 1, 1e9))} for n in (0, 1, 2)]
    return reduction(kind, ", ".join(map(str, ["N", *shape])), axes, feeds=feeds)


@pytest.mark.parametrize("kind", range(4))
def test_random_scalar_reductions(kind):
    assert sum(bool(random_scalar_reduction(seed).fired) for seed in range(kind, 32, 4)) >= 6


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max"])
def test_a_prime_length_has_a_body_and_a_tail(kind):
    x = rand(40009, 7)
    x[-1] = 1000
    assert "Split" in reduction(kind, "40009, 7", [0], feeds=[{"x": x}]).ops


@pytest.mark.parametrize("kind", ["L1", "L2", "SumSquare"])
def test_a_norm_over_the_channels_of_a_dynamic_image(kind):
    assert "split_reduction" in reduction(kind, "1, 128, H, W", [1], sizes=[{"H": 2, "W": 3}, {"H": 1, "W": 0}]).fired


def test_separate_axes_are_reduced_one_after_the_other():
    assert len(stages(reduction("Sum", "4, 32, 20, 32", [1, 3]))) == 2


def test_an_axis_of_length_one_does_not_hide_a_whole_reduction():
    done = reduction("Sum", "65536, 1", [0])
    assert done.ops == ["ReduceSum"] and "split_reduction" in done.fired


@pytest.mark.parametrize(
    ("shape", "axes", "options"),
    [
        ("64, 3", [0], {}),
        ("256, 1024", [1], {}),
        ("64, 32, 64", [1], {}),
        ("N, 3", [0], {}),
        ("16384, 3", [0], {"target": "portable"}),
        ("16384, 3", [0], {"exact": True}),
        ("16384, 3", [0], {"split_ratio": 20000}),
        ("65536, 3", [0], {"target": "gpu"}),
    ],
)
def test_what_is_small_fast_dynamic_or_not_wanted_is_left(shape, axes, options):
    assert reduction("Sum", shape, axes, **options).ops == ["ReduceSum"]


@pytest.mark.parametrize(("kind", "dtype"), [("Mean", "int64"), ("Sum", "float16"), ("Mean", "float16")])
def test_partial_results_that_could_round_or_overflow_are_not_made(kind, dtype):
    done = reduction(kind, "16384, 3", [0], dtype)
    assert done.ops == [f"Reduce{kind}"] and "could overflow or round" in done.refusals["split_reduction"]


def test_the_gpu_splits_by_the_classic_rule_where_cuda_has_no_kernel():
    done = reduction("Max", "65536, 3", [0], target="gpu")
    assert stages(done) == ["ReduceMax"] * 2
    assert [1 for v in done.model.graph.value_info if v.type.tensor_type.shape.dim[0].dim_value == 256]
    assert reduction("Max", "16384, 3", [0], target="gpu").ops == ["ReduceMax"]


def test_the_mean_of_a_convolved_image_is_a_global_pool():
    text = "g (float[N, 4, 6, 6] x) => (float[N, 4, 1, 1] y) <int64[2] a = {{2, 3}}> {{ c = {}  y = ReduceMean(c, a) }}"
    convolved, picks = parse(text.format("Conv(x, w)"), w=rand(4, 4, 3, 3)), {"mean_as_global_pool": "rewritten"}
    assert Rewrite(convolved).ops == ["Conv", "ReduceMean"]
    assert Rewrite(convolved, picks=picks).ops == ["Conv", "GlobalAveragePool"]
    assert Rewrite(text.format("Tanh(x)"), picks=picks).ops == ["Tanh", "ReduceMean"]


def test_an_integer_sum_is_exact_although_its_parts_would_overflow():
    x = np.repeat(np.array([[7, 7], [1 << 29, 1], [-(1 << 29), 1], [0, 0]], np.int32), [1, 16383, 16383, 1], axis=0)
    model = parse("g (int32[32768, 2] x) => (int32[1, 2] y) { y = ReduceSum(x, axes) }", axes=np.array([0]))
    assert Rewrite(model, feeds=[{"x": x}]).ops == ["ReduceSum"]


@pytest.mark.parametrize(
    ("kind", "shape", "axes"),
    [("Sum", [32, 6000, 11], [0, 1, 2]), ("Mean", [664, 2, 256], [0, 1]), ("L2", [16, 9, 512], [1, 2])],
)
def test_stages_that_drop_their_axes_are_left_by_a_second_run(kind, shape, axes):
    done = Rewrite(text_model(f"float{shape} x", f"y = Reduce{kind}<keepdims = 0>(x, ${axes})"), tolerance=1e-3)
    assert len(stages(done)) == 2


@pytest.mark.parametrize(("opset", "expected"), [(18, ["AveragePool"]), (20, ["ReduceMean"])])
def test_a_mean_of_blocks_with_channels_last_is_a_pool_only_where_that_is_vectorized(opset, expected):
    body = "t = Reshape(x, $[-1, 48, 2, 32, 3, 32]); y = ReduceMean<keepdims = 0>(t, $[2, 4])"
    done = Rewrite(text_model("float[N, 96, 96, 32] x", body, opset))
    assert [op for op in done.ops if op.startswith(("Reduce", "Average"))] == expected


def test_an_axis_of_length_one_between_reduced_axes_stays_reduced():
    assert not reduction("Max", "4, 64, 1, 32", [1, 2, 3]).fired
