import numpy as np
import pytest
from helpers import Rewrite, rand, run
from passes.building import model


def test_lrn_is_a_pool_and_roots():
    done = Rewrite(model("float[N, 16, 16, 16] x", "y = LRN<size = 5>(x)"), [{"N": 2}, {"N": 0}], tolerance=1e-6)
    assert "AveragePool" in done.ops and not {"LRN", "Pow"} & set(done.ops)


def test_a_small_lrn_stays():
    assert Rewrite(model("float[1, 8, 4, 4] x", "y = LRN<size = 5>(x)")).ops == ["LRN"]


@pytest.mark.parametrize("seed", range(8))
def test_random_lrns(seed):
    rng = np.random.default_rng(seed)
    size, alpha, beta, bias = (rng.choice(c) for c in ([1, 3, 5, 11], [1e-4, 0.5], [0.5, 0.6, 0.75], [1.0, 2.0]))
    body, shape = f"y = LRN<size = {size}, alpha = {alpha}, beta = {beta}, bias = {bias}>(x)", [2, 3 + 9 * seed, 32, 24]
    case = model(f"float{shape} x", body, int(rng.choice([9, 18, 21])))
    done = Rewrite(case, feeds=[{"x": (x := 10 * rand(*shape))}])
    # The kernel's running sum drifts, so the last bits are checked against the definition.
    squares = np.pad(x.astype(float) ** 2, [(0, 0), (size // 2, size // 2), (0, 0), (0, 0)])
    means = np.lib.stride_tricks.sliding_window_view(squares, size, 1).mean(-1)
    np.testing.assert_allclose(run(done.model, {"x": x})[0], x / (bias + alpha * means) ** beta, rtol=2e-6)
    assert "LRN" not in done.ops
