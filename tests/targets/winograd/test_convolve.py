import itertools

import numpy as np
import pytest
from helpers import Rewrite, assert_agree, rand, run
from passes.building import Builder, model
from targets.winograd.tiled import LARGE, RULE, SAME, SMALL, filters, tuned

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.winograd.matrices import POINTS, transforms


def layer():
    return model("float[1, 192, 32, 32] x", f"y = {SAME}(x, w, b)", w=filters(192, 192, 3, 3), b=rand(192))


@pytest.mark.parametrize("pick", [LARGE, SMALL])
def test_a_wide_conv_becomes_three_products_and_the_file_does_not_grow(pick):
    done = tuned(layer(), pick)
    assert "Conv" not in done.ops and done.ops.count("MatMul") == 4  # one is for the weights
    assert done.model.ByteSize() < 1.02 * done.original.ByteSize()


def test_the_products_may_be_one_conv_in_groups(small_layers):
    wide = model("float[N, 16, H, W] x", f"y = {SAME}(x, w, b)", w=filters(48, 16, 3, 3), b=rand(48))
    sizes = [{"N": batch, "H": 9, "W": 30} for batch in (0, 1, 2)]
    done = tuned(wide, f"{LARGE} in groups", test_shapes={"x": (1, 16, 32, 32)}, sizes=sizes, max_fold_size=4000)
    assert (36 * 48, 16, 1, 1) in {u.type.shape for u in done.result.after.order}


def test_each_axis_may_have_a_pass_of_its_own():
    assert tuned(layer(), f"{LARGE} by axis").ops.count("MatMul") == 6


@pytest.mark.parametrize(("target", "is_by_axis"), [("web", True), ("cpu", False)])
def test_deploy_transforms_by_axis_only_where_multiplying_is_slow(target, is_by_axis):
    (choice,) = pipeline.rewrite(load(layer()), RewriteOptions(target=target), picks={}).choices.values()
    assert choice.for_clock[0].endswith("by axis") == is_by_axis


def test_rewriting_the_result_again_does_not_fold_the_weights():
    once = tuned(layer()).model
    once.ClearField("metadata_props")
    assert Rewrite(once, feeds=[], stable=False).model.ByteSize() < 1.03 * once.ByteSize()


def test_the_default_leaves_it():
    done = Rewrite(layer())
    assert done.ops == ["Conv"]
    (choice,) = done.result.choices.values()
    assert LARGE in choice.for_clock


@pytest.mark.parametrize(
    ("shape", "conv", "weight"),
    [
        ("1, 16, 64, 64", SAME, (16, 16, 3, 3)),
        ("1, 128, 3, 3", SAME, (128, 128, 3, 3)),
        ("1, 128, 32, 32", "Conv", (128, 128, 1, 1)),
        ("1, 128, 32, 32", "Conv<strides = [2, 2]>", (128, 128, 3, 3)),
        ("1, 256, 32, 32", "Conv<group = 2>", (256, 128, 3, 3)),
    ],
)
def test_nothing_is_offered_where_it_cannot_win(shape, conv, weight):
    done = Rewrite(model(f"float[{shape}] x", f"y = {conv}(x, w)", w=filters(*weight)))
    assert RULE not in {each.rule for each in done.result.choices.values()}


@pytest.mark.parametrize("options", [{"exact": True}, {"target": "portable"}, {"forbid_ops": ["Gather"]}])
def test_options_keep_it_out(options):
    assert tuned(layer(), **options).ops == ["Conv"]


def test_float16_stays():
    half = model("float16[1, 128, 32, 32] x", f"y = {SAME}(x, w)", w=filters(128, 128, 3, 3).astype(np.float16))
    assert tuned(half, tolerance=1e-3).ops == ["Conv"]


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_automatic_pads(mode, small_layers):
    even = model("float[1, 128, 9, 10] x", f'y = Conv<auto_pad = "{mode}">(x, w)', w=filters(128, 128, 2, 3))
    assert RULE in tuned(even, "F(4,2)xF(4,3)").fired


@pytest.mark.parametrize("size", sorted(POINTS))
def test_the_matrices_convolve(size):
    for outputs in range(1, size + 1):
        inputs, weights, back = transforms(outputs, size + 1 - outputs)
        tile, taps = rand(size), rand(size + 1 - outputs)
        np.testing.assert_allclose(back @ ((weights @ taps) * (inputs @ tile)), np.correlate(tile, taps), atol=1e-5)


def reference(x, weight, bias, pads, dilations):
    spatial = x.ndim - 2
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:spatial], pads[spatial:])])
    sizes = [size - (taps - 1) * d for size, taps, d in zip(x.shape[2:], weight.shape[2:], dilations)]
    total = bias.reshape(-1, *[1] * spatial).astype(np.float64)
    for tap in itertools.product(*map(range, weight.shape[2:])):
        window = x[:, :, *(slice(t * d, t * d + size) for t, d, size in zip(tap, dilations, sizes))]
        total = total + np.einsum("nc...,kc->nk...", window, weight[:, :, *tap])
    return total.astype(np.float32)


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions_against_float64(seed, small_layers, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(CPU, "strip_tiles", int(rng.choice([4, 30, 1000])))
    monkeypatch.setattr(CPU, "block", 1)  # so that the products may be in groups
    spatial = int(rng.choice([1, 2, 2, 2, 3]))
    kernel = [int(rng.choice([1, 2, 3, 3, 3, 4, 5])) for _ in range(spatial - 1)]
    kernel.append(int(rng.integers(2, 14 if spatial == 1 else 6)))
    dilations, pads = rng.choice([1, 1, 1, 2, 3], spatial).tolist(), rng.integers(0, 4, 2 * spatial).tolist()
    is_dynamic = seed % 4 > 0
    if is_dynamic:  # with more padding, the image might be empty
        pads = np.minimum(pads, [(k - 1) * d // 2 for k, d in zip(kernel, dilations)] * 2).tolist()
    least = [max((k - 1) * d + 1 - a - b, 1) for k, d, a, b in zip(kernel, dilations, pads, pads[spatial:])]
    weight, bias = filters(5, 6, *kernel, seed=seed), rand(5)

    def shape(batch, most):
        return [batch, 6, *(size + int(rng.integers(most)) for size in least)]

    usual = shape(int(rng.integers(1, 4)), 20)
    build = Builder(int(rng.choice([11, 13, 14, 18, 21])))
    x = build.input(["N", 6, *"DHW"[:spatial]] if is_dynamic else usual)
    conv = build.model(build("Conv", x, weight, bias, pads=pads, dilations=dilations))
    options = {"test_shapes": {x: usual}, "skip": ["specialize"], "max_fold_size": 10000}
    choices = pipeline.rewrite(load(conv), RewriteOptions(**options), picks={}).choices.values()
    (offered,) = (each for each in choices if each.rule == RULE)
    done = tuned(conv, str(rng.choice(offered.alternatives[1:])), feeds=[], **options)
    assert RULE in done.fired, done.refusals
    for each in [usual, shape(0, 9), shape(1, 1), shape(1, 6), shape(2, 30)] if is_dynamic else [usual]:
        values = rand(*each)
        for optimized in (False, True):
            assert_agree(
                [reference(values, weight, bias, pads, dilations)], run(done.model, {x: values}, optimized), 1e-5
            )
