import numpy as np
import pytest
from helpers import Rewrite
from onnx import TensorProto
from passes.building import model

FLOATS = {"convolve_integers_as_floats": "floats"}


def conv_integer(filters, shape, attrs="", zeros=", z, o", seed=0, picks=FLOATS):
    """The helper holds integers to be equal. The second feed makes the largest sums."""
    case = model(f"uint8{shape} x, uint8 z", f"y = ConvInteger{attrs}(x, w{zeros})", w=filters, o=filters.flat[0])
    pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    feeds = [{"x": x, "z": np.array(z, np.uint8)} for x, z in ((pixels, 77), (np.full_like(pixels, 255), 0))]
    return Rewrite(case, feeds=feeds, picks=picks)


def test_conv_integer_is_a_conv_of_floats():
    filters = np.random.default_rng(0).integers(0, 256, (16, 8, 3, 3), np.uint8)
    assert "ConvInteger" not in conv_integer(filters, [1, 8, 20, 20], "<pads = [1, 1, 1, 1]>").ops


@pytest.mark.parametrize(("channels", "stays"), [(258, False), (259, True)])
def test_only_while_its_sums_are_exact(channels, stays):
    done = conv_integer(np.full((16, channels, 1, 1), 255, np.uint8), [1, channels, 20, 20], zeros=", z")
    assert ("ConvInteger" in done.ops) == stays


def test_only_the_clock_picks_floats():
    assert conv_integer(np.ones((16, 8, 3, 3), np.uint8), [1, 8, 20, 20], picks=None).result.is_unchanged


@pytest.mark.recent_runtime
@pytest.mark.parametrize("zeros", ["", ", z", ", z, o"])
def test_signed_weights_become_unsigned(zeros):
    filters = np.random.default_rng(0).permutation(np.arange(-128, 128, dtype=np.int8)).reshape(8, 8, 2, 2)
    done = conv_integer(filters, [1, 8, 9, 9], "<pads = [1, 1, 1, 1]>", zeros, picks=None)
    assert done.ops == ["ConvInteger"]
    assert {tensor.data_type for tensor in done.model.graph.initializer} == {TensorProto.UINT8}


@pytest.mark.parametrize("seed", range(8))
def test_random_convolutions(seed):
    rng, rank, group = np.random.default_rng(seed), 1 + seed % 2, [1, 4, 32][seed % 3]
    kernel, strides, dilations = (rng.integers(1, high, rank).tolist() for high in (4, 3, 3))
    attrs = f"<group = {group}, strides = {strides}, dilations = {dilations}, pads = {[1, 2] * rank}>"
    filters = rng.integers(0, 256, (32, 32 // group, *kernel), np.uint8)
    shape = [2, 32, *([900] if rank == 1 else [40, 41])]
    assert "ConvInteger" not in conv_integer(filters, shape, attrs, rng.choice(["", ", z", ", z, o"]), seed).ops
