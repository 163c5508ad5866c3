import pytest
from helpers import Rewrite
from passes.building import model

RULE = "transpose_after_softmax"


def transposed(perm, shape="2, 16, 24, 20", rest="y = Softmax<axis = 1>(t)"):
    return Rewrite(model(f"float[{shape}] x", f"t = Transpose<perm = {perm}>(x); {rest}"))


def test_a_softmax_over_channels_runs_while_they_are_last():
    assert transposed([0, 3, 1, 2]).ops == ["Softmax", "Transpose"]


@pytest.mark.parametrize("shape", ["2, 16, 24, 20", "N, H, W, 20"])
@pytest.mark.parametrize("perm", [[0, 2, 1, 3], [0, 1, 3, 2], [1, 0, 2, 3], [0, 2, 3, 1]])
def test_nothing_is_left_for_a_second_run(perm, shape):
    assert RULE in transposed(perm, shape, "y = LogSoftmax<axis = 1>(t)").fired


@pytest.mark.parametrize("rest", ["y = Softmax<axis = 3>(t)", "y = Softmax<axis = 1>(t); y2 = Sin(t)"])
def test_transposes_that_stay(rest):
    assert RULE not in transposed([0, 3, 1, 2], rest=rest).fired
