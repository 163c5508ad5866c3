import numpy as np
import pytest

from shapeopt.verification.comparing.compare import compare
from shapeopt.verification.comparing.tolerance import Tolerance

TOLERANCE = Tolerance(rtol=1e-4, atol=0, most_noise=0.1)


def fault(expected, actual, noisy=()):
    return compare(expected, actual, TOLERANCE, noisy).fault


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_tolerance_follows_the_scale(scale):
    values = np.float32([1, -2, 0, 3]) * np.float32(scale)
    assert fault(values, values + np.float32(1e-4 * scale)) == ""
    assert fault(values, values + np.float32(1e-3 * scale))


def test_a_mask_does_not_hide_the_values_beside_it():
    masked = np.float32([-1e9, -1e9, -3e38, 1, 2])
    assert fault(masked, masked + np.float32([0, 0, 0, 0, 0.01])) == "differs in 1 of 5 values: 2.01 for 2.0 at [4]"


@pytest.mark.parametrize("other", [[1, np.inf, 2], [np.nan, -np.inf, 2], [np.nan, 3e38, 2], [np.nan, np.inf, np.nan]])
def test_nan_and_infinity_agree_by_position(other):
    values = np.float32([np.nan, np.inf, 2])
    assert fault(values, values * np.float32(1.00001)) == ""
    assert "1 of 3 values" in fault(values, np.float32(other))


def test_integers_strings_shapes_and_types_are_exact():
    assert fault(np.array(2**60), np.array(2**60 + 1))
    assert fault(np.array(["a"], object), np.array(["b"], object)) == "differs in 1 of 1 values: 'b' for 'a' at [0]"
    assert fault(np.ones((1, 2)), np.ones(2)) == "is float64[2], not float64[1, 2]"
    assert fault(np.ones(2), np.ones(2, np.float32)) == "is float32[2], not float64[2]"


def test_sequences_and_maps_are_compared_item_by_item():
    maps = [{"a": 0.5, "b": 0.25}]
    assert fault(maps, [{"b": 0.25, "a": 0.500001}]) == ""
    assert fault(maps, [{"a": 0.5, "b": 0.3}]).startswith("item 0 values differs")
    assert fault(maps, [{"a": 0.5, "c": 0.25}]).startswith("item 0 keys differs")
    assert fault(maps, maps * 2)
    assert fault(None, None) == ""
    assert fault(None, np.ones(1))


def test_noise_excuses_an_error_of_its_own_size_but_not_any_error():
    values = np.float32([1, 2])
    assert fault(values, values + 0.01, [values - 0.005]) == ""
    assert fault(values, values + 0.1, [values - 0.005])
    assert fault(values, values + 1, [values + 5])
