import numpy as np
import pytest
from helpers import assert_agree, rand, run
from passes.building import Builder
from targets.winograd.tiled import filters

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions

CHANNELS = 32


def random_network(rng, spatial, is_dynamic):
    """Layers on any of the earlier values, which all have one shape."""
    build = Builder(int(rng.choice([11, 13, 17, 21])))
    usual = [1, CHANNELS, *[[48], [12, 16], [4, 4, 8]][spatial - 1]]
    values = [build.input(["N", CHANNELS, *"DHW"[:spatial]] if is_dynamic else usual)]

    def weights(*shape):
        return filters(*shape, seed=len(build.nodes))

    def vector():
        return rand(CHANNELS, seed=len(build.nodes))

    def conv(x, taps=3, dilation=1, inputs=CHANNELS):
        geometry = {"pads": [taps // 2 * dilation] * 2 * spatial, "dilations": [dilation] * spatial}
        return build("Conv", x, weights(CHANNELS, inputs, *[taps] * spatial), vector(), **geometry)

    def down_and_up(x, _):
        halving = {"kernel_shape": [2] * spatial, "strides": [2] * spatial}
        small = conv(build("MaxPool", x, **halving))
        return build("ConvTranspose", small, weights(CHANNELS, CHANNELS, *[2] * spatial), vector(), **halving)

    layers = [
        lambda x, _: conv(x),
        lambda x, _: build("Relu", conv(x)),
        lambda x, _: conv(x, dilation=2),
        lambda x, _: conv(x, taps=1),
        lambda x, y: conv(build("Concat", x, y, axis=1), int(rng.choice([1, 3])), inputs=2 * CHANNELS),
        lambda x, y: build("Add", x, y),
        lambda x, y: build("Mul", x, build("Sigmoid", y)),
        lambda x, y: build("Mul", x, build("Tanh", build("GlobalAveragePool", y))),
        lambda x, _: build("InstanceNormalization", conv(x), vector(), vector()),
        lambda x, _: build("Softsign", x),
        down_and_up,
    ]
    for _ in range(7):
        x, y = values[-min(int(rng.integers(1, 3)), len(values))], str(rng.choice(values))
        values.append(layers[rng.integers(len(layers))](x, y))
    return build.model(*dict.fromkeys([conv(values[-1]), str(rng.choice(values[1:]))])), usual


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.recent_runtime
def test_random_networks_with_random_picks(seed, small_layers):
    rng = np.random.default_rng(seed)
    spatial, is_dynamic = int(rng.choice([1, 2, 2, 2, 3])), seed % 3 > 0
    network, usual = random_network(rng, spatial, is_dynamic)
    options = RewriteOptions(test_shapes={"x0": usual}, max_fold_size=50000)
    choices = pipeline.rewrite(load(network), options, picks={}).choices
    picks = {key: str(rng.choice(each.alternatives)) for key, each in choices.items()}
    picks |= {key: each.alternatives[1] for key, each in choices.items() if seed % 2 and "winograd" in each.rule}
    result = pipeline.rewrite(load(network), options, picks=picks).model.to_proto()
    others = [[batch, CHANNELS, *(2 * rng.integers(2, 8, spatial))] for batch in (1, 3)]
    for shape in [usual, *others * is_dynamic]:
        feed = {"x0": rand(*shape)}
        for optimized in (False, True):
            assert_agree(run(network, feed), run(result, feed, optimized), 5e-5)
