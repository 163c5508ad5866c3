"""However a window is spelled, it is recognized and gives what onnxruntime gave."""

import random

import pytest
from helpers import Rewrite
from passes.building import Unbound
from passes.recognize import spellings
from passes.recognize.spellings import Image

KINDS = ("Max", "Min", "Mean", "Sum")
STATIC = ("blocks", "unfold", "im2col", "fold", "stack", "unfold_and_fold")
DYNAMIC = ("blocks", "fold", "stack")


def rewritten(image, result):
    tolerance = 0 if image.kind in ("Max", "Min") else 1e-5
    # A second run learns from the pool that the image is not empty, and may then compute sizes more simply.
    return Rewrite(image.op.model(result), image.sizes, tolerance=tolerance, target=Unbound.name)


def assert_pooled(seed, spelling, dynamic):
    rng, kind = random.Random(f"{spelling}{seed}"), KINDS[seed % 4]
    image = Image(rng, kind, tiled=spelling == "blocks", dynamic=dynamic)
    result = rewritten(image, getattr(spellings, spelling)(image))
    computing = [op for op in result.ops if op.startswith("Reduce") or op in ("Max", "Min", "Sum") or "Pool" in op]
    pool = "MaxPool" if kind in ("Max", "Min") else "AveragePool"
    # Blocks along one axis that is not an image's are a plain reduction, and as fast as a pool.
    is_plain = len(image.slides) == 1 and (image.slides[0].stride, 1) == image.slides[0][1:4:2]
    # Blocks along three dynamic axes may fit with a size of 0 too, which then copies the input's.
    is_doubtful = dynamic and spelling == "blocks" and len(image.slides) == 3
    assert computing == [pool] or ((is_plain or is_doubtful) and computing == [f"Reduce{kind}"]), result.refusals


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("spelling", STATIC)
def test_windows_become_one_pool(seed, spelling):
    assert_pooled(seed, spelling, dynamic=False)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("spelling", DYNAMIC)
def test_windows_over_dynamic_images_become_one_pool(seed, spelling):
    assert_pooled(seed, spelling, dynamic=True)


@pytest.mark.parametrize("seed", range(24))
def test_windows_into_a_product_become_a_conv(seed):
    image = Image(random.Random(seed), "Sum", product=True)
    ops = rewritten(image, spellings.product(image)).ops
    assert ops.count("Conv") == 1 and not {"MatMul", "Pad"} & set(ops)


@pytest.mark.parametrize("seed", range(16))
def test_near_misses_are_left_alone(seed):
    image = Image(random.Random(seed), KINDS[seed % 4])
    if len(lanes := list(image.lanes())) < 5:
        image.kind, lanes, reason = "Sum", [*lanes, lanes[0]], "a lane is repeated"
    else:
        lanes, reason = lanes[:1] + lanes[2:], "a lane is missing"
    result = rewritten(image, image.fold(lanes))
    assert not any("Pool" in op for op in result.ops)
    assert reason in result.refusals.values()
