import numpy as np
import onnx
import pytest
from helpers import rand
from onnx import numpy_helper
from runtime.checking import mismatch, verify

from shapeopt.errors import BadInput, CannotVerify

MODEL = "g (float[N, 2] x, int64[1] i) => (float[1, 2] y) { y = Gather(x, i) }"
FEED = {"x": rand(9, 2), "i": np.array([8])}


def test_feeds_come_from_archives_folders_and_mappings(tmp_path):
    np.savez(tmp_path / "feed.npz", **FEED)
    for index, value in enumerate([rand(4, 2), np.array([3])]):
        onnx.save_tensor(numpy_helper.from_array(value), tmp_path / f"input_{index}.pb")
    found = verify(MODEL, input_data=[tmp_path / "feed.npz", str(tmp_path), FEED | {"x": rand(11, 2)}])
    assert [feed["x"] for feed in found.feeds] == [[9, 2], [4, 2], [11, 2]]


def test_strings_are_read_from_an_archive(tmp_path):
    np.savez(tmp_path / "feed.npz", x=np.array(["é", "b"]))
    text = "g (string[N] x) => (string[M] y) { y = Concat<axis = 0>(x, x) }"
    assert "string[2], not string[4]" in mismatch(text, "(x, x)", "(x)", input_data=[tmp_path / "feed.npz"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_data": [{"x": FEED["x"]}]}, "has no value for input 'i', which is int64[1]"),
        ({"input_data": [FEED | {"z": 0}]}, "the model has no input 'z'; its inputs are x, i"),
        ({"input_data": [FEED | {"x": np.ones((9, 2))}]}, "input 'x' is float32[N, 2], not float64[9, 2]"),
        ({"input_data": [FEED | {"x": rand(9, 3)}]}, "input 'x' is float32[N, 2], not float32[9, 3]"),
        ({"input_data": ["absent.npz"]}, "absent.npz: cannot be read: No such file"),
        ({"input_data": [__file__]}, "is not an .npz file"),
        ({"test_shapes": {"x": (4,)}}, "--test-shape: input 'x' is float32[N, 2], and cannot have the shape [4]"),
        ({"test_shapes": {"x": (-1, 2)}}, "cannot have the shape [-1, 2]"),
        ({"test_shapes": {"z": (4,)}}, "--test-shape: the model has no input 'z'"),
        ({"input_ranges": {"x": (1, 0)}}, "cannot range from 1 to 0"),
        ({"input_ranges": {"i": (0.2, 0.8)}}, "cannot range from 0.2 to 0.8"),
        ({"rtol": -1}, "--rtol: -1"),
        ({"custom_ops": ["absent.so"]}, "absent.so: no such file"),
    ],
)
def test_wrong_settings_are_bad_input(settings, message):
    with pytest.raises(BadInput) as caught:
        verify(MODEL, **settings)
    assert message in str(caught.value)


def test_a_feed_that_the_original_refuses_verifies_nothing():
    with pytest.raises(CannotVerify, match=r"out of data bounds.*--input-data"):
        verify(MODEL, input_data=[FEED | {"i": np.array([9])}])
