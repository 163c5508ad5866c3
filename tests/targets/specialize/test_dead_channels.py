import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model

RULE = "drop_dead_channels"
SIZES = [dict(zip("NHW", sizes)) for sizes in ((2, 5, 7), (1, 3, 3), (0, 3, 3))]
ACTIVATIONS = [
    "a = Relu(c)",
    "s = Sigmoid(c); a = Mul(c, s)",
    "a = HardSwish(c)",
    "e = Erf(c); s = Add(e, $1.0); a = Mul(c, s)",
]


def pruned(between="a = Relu(c)", dead=range(20), first="c = Conv(x, w, b)", last="y = Conv(a, v)", rest=0, kernel=1):
    w = rand(48, 16, 1, 1)
    w[list(dead)] *= rest
    weights = {"w": w, "b": rand(48), "v": rand(16, 48, kernel, kernel), "g": rand(48, 16, 1, 1)[::-1].copy()}
    return Rewrite(model("float[N, 16, H, W] x", f"{first}; {between}; {last}", **weights), SIZES)


def filter_counts(done):
    shapes = {tensor.name: tensor.dims for tensor in done.model.graph.initializer}
    return [shapes[node.input[1]][0] for node in done.model.graph.node if node.op_type == "Conv"]


def test_channels_with_filters_of_zeros_go():
    done = pruned()
    assert done.ops == ["Conv", "Relu", "Conv"] and filter_counts(done) == [32, 16]


@pytest.mark.parametrize("seed", range(8))
def test_random_dead_channels(seed):
    rng = np.random.default_rng(seed)
    dead = rng.permutation(48)[: rng.integers(32, 48)]
    first = "c = Conv(x, w, b)" if seed % 3 else "c = Conv(x, w)"
    assert filter_counts(pruned(ACTIVATIONS[seed % 4], dead, first, kernel=1 + 2 * (seed // 4))) == [16, 16]


@pytest.mark.parametrize(
    "arguments",
    [
        {"rest": 1e-30},
        {"dead": range(15)},
        {"dead": range(48)},
        {"kernel": 3, "last": "y = Conv<pads = [1, 1, 1, 1]>(a, v)"},
        {"between": "a = Softmax<axis = 1>(c)"},
        {"between": "d = Conv(x, g); e = Tanh(d); a = Mul(c, e)"},
        {"last": "k = Conv(a, v); y = Concat<axis = 1>(k, a)"},
        {"first": "e = Exp(x); c = Conv(e, w, b)", "between": "a = Tanh(c)"},
        {"first": "c = Conv(x, w)", "between": "a = Reciprocal(c)"},
    ],
)
def test_channels_that_stay(arguments):
    assert RULE not in pruned(**arguments).fired
