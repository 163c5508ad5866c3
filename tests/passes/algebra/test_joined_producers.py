import numpy as np
import pytest
from helpers import rand
from passes.building import portable

RULE = "fold_into_joined_producers"
NORM = "y = BatchNormalization(j, gamma, beta, mean, variance)"


def joined(between="j = Concat<axis = 1>(a, b)", last=NORM, widths=(5, 3), **options):
    n = sum(widths)
    weights = {"w": rand(widths[0], 6, 3, 3), "v": rand(widths[1], 6, 3, 3), "c": rand(widths[1])}
    weights |= {"gamma": rand(n), "beta": rand(n), "mean": rand(n), "variance": np.abs(rand(n)) + 0.5}
    weights |= {"each": rand(n, 1, 1), "columns": rand(6)}
    body = "a = Conv<pads = [1, 1, 1, 1]>(x, w); b = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(x, v, c)"
    return portable("float[N, 6, H, 6] x", f"{body}; {between}; {last}", weights=weights, **options)


def test_a_batch_norm_goes_into_the_convs_that_a_concat_joins():
    assert joined().ops == ["Conv", "Conv", "Concat"]


@pytest.mark.parametrize("widths", [(1, 7), (4, 4), (6, 1)])
@pytest.mark.parametrize("last", [NORM, "y = Mul(j, each)", "y = Sub(each, j)", "y = Add(j, $0.25)"])
def test_each_conv_takes_its_own_share(widths, last):
    assert joined("j = Concat<axis = -3>(a, b)", last, widths).ops == ["Conv", "Conv", "Concat"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"between": "r = Relu(b); j = Concat<axis = 1>(a, r)"},
        {"between": "j = Concat<axis = 1>(a, b); y2 = Tanh(j)"},
        {"between": "j = Concat<axis = 1>(a, b); y2 = Tanh(a)"},
        {"last": "y = Mul(j, columns)"},
        {"exact": True},
    ],
)
def test_scales_that_stay(arguments):
    assert RULE not in joined(**arguments).fired


@pytest.mark.parametrize(("part", "fires"), [("Cast<to = 1>(n)", False), ("Tanh(x)", True)])
def test_arithmetic_on_whole_numbers_stays(part, fires):
    body = f"f = {part}; a = Mul(f, $0.1); b = Mul(f, $0.3); j = Concat<axis = 1>(a, b); y = Mul(j, $[10.0, 20.0])"
    assert (RULE in portable("int64[N, 1] n, float[N, 1] x", body).fired) == fires
