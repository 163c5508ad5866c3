import numpy as np
import pytest
from helpers import Rewrite
from passes.building import model


def pyramid(reaches, source="Identity", extra=""):
    pools = [
        f"y{index} = MaxPool<kernel_shape = [{2 * h + 1}, {2 * w + 1}], pads = [{h}, {w}, {h}, {w}] {extra}>(s)"
        for index, (h, w) in enumerate(reaches)
    ]
    sizes = [{"H": 1, "W": 1}, {"H": 3, "W": 17}, {"H": 16, "W": 15}]
    return Rewrite(model("float[1, 16, H, W] x", ";".join([f"s = {source}(x)", *pools])), sizes, tolerance=1e-6)


def kernels(done):
    return [list(a.ints) for node in done.model.graph.node for a in node.attribute if a.name == "kernel_shape"]


def test_a_pyramid_is_a_chain_of_small_pools():
    assert kernels(pyramid([(2, 2), (4, 4), (6, 6)])) == [[5, 5]] * 3


def test_a_pyramid_after_mish_is_chained_too():
    assert kernels(pyramid([(2, 2), (4, 4)], source="Mish")) == [[5, 5]] * 2


def test_strided_pools_and_pools_of_infinities_stay():
    assert kernels(pyramid([(2, 2), (4, 4)], extra=", strides = [2, 2]")) == [[5, 5], [9, 9]]
    assert kernels(pyramid([(2, 2), (4, 4)], source="Reciprocal")) == [[5, 5], [9, 9]]


@pytest.mark.parametrize("seed", range(6))
def test_random_pyramids(seed):
    reaches = np.random.default_rng(seed).integers(1, 4, (3, 2)).cumsum(0)
    assert np.sum(kernels(pyramid(reaches[::-1]))) == 2 * reaches[-1].sum() + 6
