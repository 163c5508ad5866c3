import numpy as np
import pytest
from helpers import Rewrite, parse, rand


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
    assert (done.ops[0], stages(done), done.ops[-1]) == (first, ["ReduceSum"] * 2, last)


@pytest.mark.parametrize(("kind", "second"), [("Prod", "Prod"), ("LogSumExp", "LogSumExp"), ("SumSquare", "Sum")])
def test_other_kinds_split_where_they_have_few_results(kind, second):
    feeds = [{"x": 1 + rand(2, 32768) / 1000}]
    done = reduction(kind, "N, 32768", [1], feeds=feeds, tolerance=1e-3)
    assert stages(done) == [f"Reduce{kind}", f"Reduce{second}"]


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max"])
def test_a_prime_length_has_a_body_and_a_tail(kind):
    x = rand(40009, 7)
    x[-1] = 1000
    assert "Split" in reduction(kind, "40009, 7", [0], feeds=[{"x": x}]).ops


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
    assert Rewrite(parse(text.format("Conv(x, w)"), w=rand(4, 4, 3, 3))).ops == ["Conv", "GlobalAveragePool"]
    assert Rewrite(text.format("Tanh(x)")).ops == ["Tanh", "ReduceMean"]


def test_an_integer_sum_is_exact_although_its_parts_would_overflow():
    x = np.repeat(np.array([[7, 7], [1 << 29, 1], [-(1 << 29), 1], [0, 0]], np.int32), [1, 16383, 16383, 1], axis=0)
    model = parse("g (int32[32768, 2] x) => (int32[1, 2] y) { y = ReduceSum(x, axes) }", axes=np.array([0]))
    assert Rewrite(model, feeds=[{"x": x}]).ops == ["ReduceSum"]
