import numpy as np
import pytest
from helpers import Rewrite, rand, run
from passes.building import model

ROW = "float[N, 4096] x"
MISH = "s = Softplus(x); t = Tanh(s); y = Mul(x, t)"
EXTREMES = [0, 1e-30, 1e-9, 1e-4, 0.5, 17, 20, 44, 45, 60, 80, 89, 200, 1e9, 3e38, np.inf, np.nan]


def assert_each_agrees(done, values, rtol=2e-6, atol=1e-36):
    """Element by element, so that a large value hides no error in a small one."""
    feed = {"x": np.resize(np.float32(values), (1, 4096))}
    np.testing.assert_allclose(run(done.model, feed, True)[0], run(done.original, feed)[0], rtol=rtol, atol=atol)


def wide(seed=0):
    rng = np.random.default_rng(seed)
    return [*EXTREMES, *np.negative(EXTREMES), *rng.standard_normal(4000) * 10 ** rng.uniform(-3, 2, 4000)]


@pytest.mark.parametrize("body", [MISH, "y = Mish(x)"])
def test_mish_needs_one_exp(body):
    done = Rewrite(model(ROW, body), sizes=[{"N": 2}, {"N": 0}])
    assert "mish_from_one_exp" in done.fired and {"Mish", "Softplus", "Tanh"}.isdisjoint(done.ops)
    assert_each_agrees(done, wide())


def test_a_gate_on_another_value_is_no_mish():
    done = Rewrite(model(ROW + ", float[N, 4096] z", "s = Softplus(z); t = Tanh(s); y = Mul(x, t)"))
    assert "mish_from_one_exp" not in done.fired


@pytest.mark.parametrize(
    "op", ["Elu", "Elu<alpha = 0.3>", "Elu<alpha = -2.0>", "Selu", "Selu<alpha = 3.0, gamma = 0.5>", "Celu"]
)
def test_elu_and_its_kin_are_made_of_an_exp(op):
    done = Rewrite(model(ROW, f"y = {op}(x)"))
    assert done.ops[:4] == ["Clip", "Exp", "Sub", "Max"]
    assert_each_agrees(done, wide(), atol=4e-7)


def test_elu_in_an_old_opset():
    assert "elu_from_exp" in Rewrite(model(ROW, "y = Elu(x)", opset=9)).fired


@pytest.mark.parametrize("op", ["Mish", "Elu"])
@pytest.mark.parametrize(
    ("x", "options"),
    [("float[2, 64] x", {}), ("float16[4096] x", {}), (ROW, {"exact": True}), (ROW, {"target": "gpu"})],
)
def test_activations_stay_where_passes_are_no_gain_or_not_allowed(op, x, options):
    assert Rewrite(model(x, f"y = {op}(x)"), **options).ops == [op]


def test_a_celu_of_another_width_stays():
    assert Rewrite(model(ROW, "y = Celu<alpha = 2.0>(x)")).ops == ["Celu"]


@pytest.mark.parametrize(
    ("exponent", "ops"),
    [(0.5, ["Sqrt"]), (4, ["Mul", "Mul"]), (-1, ["Div"]), (1.5, ["Sqrt", "Mul"]), (2, ["Mul"]), (0.3, ["Pow"])],
)
def test_a_power_is_roots_and_products(exponent, ops):
    done = Rewrite(model(ROW, f"y = Pow(x, ${float(exponent)})"), feeds=[{"x": abs(rand(2, 4096)) + 0.1}])
    assert done.ops == ops


def test_a_square_before_a_mean_stays():
    assert "Pow" in Rewrite(model(ROW, "s = Pow(x, $2.0); y = ReduceMean(s, $[-1])")).ops


@pytest.mark.parametrize("exponent", np.random.default_rng(0).choice(np.arange(-32, 33) / 4, 16, replace=False))
@pytest.mark.recent_runtime
def test_random_powers(exponent):
    positive = "a = Abs(x); b = Add(a, $1e-20);" if exponent % 1 else "b = Identity(x);"
    done = Rewrite(model(ROW, f"{positive} y = Pow(b, ${exponent})"), feeds=[])
    assert "Pow" not in done.ops or exponent in (0, 3)
    assert_each_agrees(done, wide())


@pytest.mark.parametrize("body", ["l = Log(x); y = Pow(l, $0.5)", "r = Relu(x); y = Pow(r, $-0.5)"])
def test_a_root_of_minus_infinity_or_minus_zero_stays(body):
    assert "Pow" in Rewrite(model(ROW, body), feeds=[]).ops


def prelu(slopes, before="c = Conv(x, w, b)", after="y = Conv(p, w)", **options):
    weights = {"w": rand(16, 16, 1, 1), "b": rand(16), "s": np.float32(slopes)}
    return Rewrite(model("float[N, 16, 16, W] x", f"{before}; p = PRelu(c, s); {after}", **weights), **options)


def test_prelu_between_convs_stays_in_blocks():
    assert sorted(prelu(rand(16, 1, 1) / 4).ops) == ["Add", "Conv", "Conv", "Mul", "Mul", "Relu"]


def test_a_second_run_does_not_copy_a_thin_conv_for_each_branch():
    weights = {"w": rand(64, 3, 3, 3), "b": rand(64), "s": rand(64, 1, 1) / 8}
    done = Rewrite(model("float[1, 3, 32, 32] x", "c = Conv(x, w, b); y = PRelu(c, s)", **weights))
    assert done.ops.count("Conv") == 1 and "prelu_in_blocks" in done.fired


def test_prelu_with_one_slope_is_a_leaky_relu():
    assert prelu(np.full((16, 1, 1), 0.25), target="portable").ops == ["Conv", "LeakyRelu", "Conv"]
    assert prelu(rand(16, 1, 1), target="portable").ops == ["Conv", "PRelu", "Conv"]


@pytest.mark.recent_runtime
def test_prelu_elsewhere_is_a_max():
    done = Rewrite(model(ROW, "y = PRelu(x, s)", s=np.minimum(rand(4096), 1)))
    assert done.ops == ["Mul", "Max"]
    assert_each_agrees(done, wide(), rtol=0)
    assert Rewrite(model(ROW, "y = PRelu(x, s)", s=rand(4096))).ops == ["PRelu"]


def test_prelu_keeps_huge_slopes_and_infinities():
    assert "PRelu" in prelu(rand(16, 1, 1) * 1e9).ops
    slopes = np.arange(16).reshape(16, 1, 1) / 16
    assert "PRelu" in prelu(slopes, "v = Conv(x, w, b); c = Exp(v)", tolerance=1e-3).ops


@pytest.mark.parametrize("seed", range(8))
def test_random_prelus(seed):
    rng = np.random.default_rng(seed)
    slopes = rng.uniform(-1, 1, [(16, 1, 1), (1, 16, 1, 1), (16, 1)][seed % 3]) * rng.choice([1e-9, 0.5, 4])
    done = prelu(slopes, after=rng.choice(["y = Conv(p, w)", "y = Add(p, x); y2 = Neg(c)"]), tolerance=1e-5)
    assert "PRelu" not in done.ops or (seed % 3 == 2 and slopes.max() > 1)


def masked(where, mask="bool[N, 1, 32, 32] m", scores="s = MatMul(q, k)"):
    inputs = f"float[N, 4, 32, 8] q, float[N, 4, 8, 32] k, {mask}"
    return model(inputs, f"{scores}; y = {where}")


@pytest.mark.parametrize("where", ["Where(m, s, $-inf)", "Where(m, $-3.4028235e38, s)"])
def test_masked_scores_are_capped(where):
    assert sorted(Rewrite(masked(where), tolerance=0).ops) == ["MatMul", "Min", "Where"]


@pytest.mark.parametrize(
    "case",
    [
        masked("Where(m, s, $-1e4)"),
        masked("Where(m, s, $-inf)", mask="bool[N, 4, 32, 32] m"),
        masked("Where(m, s, $-inf)", scores="l = Log(q); s = MatMul(l, k)"),
        masked("Where(m, s, $-inf)", scores="p = MatMul(q, k); s = Sqrt(p)"),
        masked("Where(m, s, $-inf)", scores="r = Sqrt(q); s = MatMul(r, k)"),
    ],
)
def test_a_mask_that_may_hide_something_stays(case):
    assert "Min" not in Rewrite(case).ops


@pytest.mark.parametrize("shape", ["$[1, 1, 1, 1, 1]", "like"])
def test_a_fill_that_broadcasts_the_scores_keeps_their_shape(shape):
    scores = f"s = MatMul(q, k); like = Shape(e); f = Expand($-inf, {shape})"
    case = masked("Where(m, s, f)", "bool[32, 32] m, float[E, 1, 1, 1] e", scores)
    assert "Where" in Rewrite(case, [{"N": 1, "E": 2}], test_shapes={"e": (1, 1, 1, 1)}).ops
