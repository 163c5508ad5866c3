import random

import numpy as np
import pytest
from helpers import Rewrite, rand, run
from passes.building import model

GATE = "d = Div(v, $1.4142135); e = Erf(d); g = Add(e, $1.0);"
GELUS = {
    "gate": "h = Mul($0.5, g); a = Mul(v, h)",
    "input": "h = Mul(v, $0.5); a = Mul(h, g)",
    "product": "h = Mul(v, g); a = Mul(h, $0.5)",
}


def quantized(shape, body, dtype=np.uint8, opset=18, scale=0.05, sizes=None, **options):
    """`body` leads from the dequantized `t` to `a`. Without the runtime's fusions, every bit must agree."""
    text = f"""q = QuantizeLinear(x, s, z); t = DequantizeLinear(q, s, z); {body}
        r = QuantizeLinear(a, fine, z); y = DequantizeLinear(r, fine, z)"""
    weights = {"s": np.float32(scale), "fine": np.float32(1 / 128), "z": dtype(100), "bias": rand(shape[-1])}
    original = model(f"float{shape} x".replace("'", ""), text, opset, **weights)
    feeds = [{"x": 3 * rand(*(n if size == "n" else size for size in shape))} for n in sizes or (2,)]
    done = Rewrite(original, feeds=feeds, tolerance=0.05, **options)
    for feed in feeds:
        np.testing.assert_array_equal(run(done.model, feed)[0], run(original, feed)[0])
    return done


def test_a_quantized_softmax_is_flattened():
    done = quantized([2, 64, 64], "a = Softmax(t)")
    assert done.ops[1:6] == ["DequantizeLinear", "Flatten", "Softmax", "Reshape", "QuantizeLinear"]


@pytest.mark.parametrize(
    ("shape", "body", "options"),
    [
        ([2, 64, 64], "a = Softmax<axis = 1>(t)", {}),
        ([2, 64, 64], "a = Softmax(t)", {"opset": 11}),
        ([2, 64, 64], "p = Softmax(t); a = Neg(p)", {}),
        ([2, 64, 64], "a = Softmax(t)", {"target": "portable"}),
        ([2, 8, 8], "a = Softmax(t)", {}),
    ],
)
def test_other_softmaxes_stay(shape, body, options):
    assert "keep_softmax_in_floats" not in quantized(shape, body, **options).fired


def test_a_gelu_before_a_quantizer_halves_its_input():
    done = quantized([64, 64], f"v = Add(t, bias); {GATE} {GELUS['gate']}")
    assert "spell_quantized_gelu_to_fuse" in done.fired and "Sum" not in done.ops


@pytest.mark.parametrize(
    "body",
    [
        f"{GATE} {GELUS['input']}",
        f"{GATE} {GELUS['product']}",
        f"{GATE} h = Mul($0.3, g); a = Mul(v, h)",
        f"{GATE} h = Mul($0.5, g); a = Mul(t, h)",
        f"{GATE} h = Mul($0.5, g); k = Mul(v, h); a = Add(k, h)",
        f"{GATE.replace('1.4142135', '1.5')} {GELUS['gate']}",
    ],
)
def test_other_products_stay(body):
    assert "spell_quantized_gelu_to_fuse" not in quantized([64, 64], f"v = Add(t, bias); {body}").fired


@pytest.mark.parametrize("seed", range(24))
def test_random_groups_keep_every_bit(seed):
    rng = random.Random(seed)
    shape = [*rng.choice((["n", 70], ["n", 3, 33], [130], [70, "n", "n"])), rng.choice((64, 77))]
    gelu = f"{GATE} {rng.choice(list(GELUS.values()))}".replace("(v,", "(t,")
    rule, body = (
        ("spell_quantized_gelu_to_fuse", gelu) if seed % 2 else ("keep_softmax_in_floats", "a = Softmax<axis = -1>(t)")
    )
    dtype, opset, scale = rng.choice((np.uint8, np.int8)), rng.choice((14, 18, 21)), rng.choice((0.02, 0.1, 1e-9))
    assert rule in quantized(shape, body, dtype, opset, scale, sizes=(1, 3)).fired


@pytest.mark.parametrize("seed", range(8))
def test_tuning_may_dequantize_weights_as_the_model_loads(seed):
    rng = np.random.default_rng(seed)
    dtype, axis, shape = (np.int8, np.uint8)[seed % 2], int(rng.integers(-2, 2)), (256, 300)
    each = (shape[axis],) if seed & 2 else ()
    weights = {"w": rng.integers(0, 256, shape).astype(dtype), "s": rng.random(each, np.float32)}
    weights |= {"z": rng.integers(0, 256, each).astype(dtype)} if seed & 4 else {}
    body = f"d = DequantizeLinear<axis = {axis}>({', '.join(weights)}); y = MatMul(x, d)"
    original, feed = model("float[n, 256] x", body, **weights), {"x": np.eye(256, dtype=np.float32)}
    done = Rewrite(original, feeds=[feed], picks={"dequantize_weights_once": "rewritten"})
    assert done.ops == ["Cast", *["Sub"] * ("z" in weights), "Mul", "MatMul"]
    np.testing.assert_array_equal(run(done.model, feed)[0], run(original, feed)[0])
    assert Rewrite(original, feeds=[]).ops == ["DequantizeLinear", "MatMul"]
