"""`quantize_static` gives each intermediate 8 bits over its range, so a fast spelling may have none that is wide."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from helpers import Rewrite, rand, run
from onnxruntime.quantization import QuantType, quantize_static
from passes.building import model


def cubic(mapping, operands):
    return f'b = Resize<mode = "cubic", coordinate_transformation_mode = "{mapping}">(a, , {operands})'


SPELLINGS = [
    ("mish_from_one_exp", "b = Mish(a)"),
    ("elu_from_exp", "b = Selu(a)"),
    ("prelu_in_blocks", "b = PRelu(a, slopes)"),
    ("lrn_as_pool", "b = LRN<size = 5, alpha = 0.01>(a)"),
    ("power_from_roots_and_products", "m = Abs(a); b = Pow(m, $1.5)"),
    ("square_by_multiplying", "b = Pow(a, $2.0)"),
    ("cubic_resize_as_matmuls", cubic("half_pixel", "$[1.0, 1.0, 2.0, 2.0]")),
    ("cubic_resize_as_matmuls", cubic("pytorch_half_pixel", "$[1.0, 1.0, 1.5, 1.5]")),
    ("cubic_resize_as_matmuls", cubic("align_corners", ", $[1, 16, 9, 401]")),
    ("cubic_resize_as_matmuls", cubic("asymmetric", ", $[1, 16, 9, 401]")),
]


def error(proto, feed, folder):
    onnx.save(proto, folder / "float.onnx")
    feeds = iter([feed])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(folder / "float.onnx", folder / "int8.onnx", reader, activation_type=QuantType.QUInt8)
    (want,), (got,) = run(proto, feed), run(onnx.load(folder / "int8.onnx"), feed)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.recent_runtime
@pytest.mark.parametrize(("rule", "body"), SPELLINGS)
def test_a_fast_spelling_quantizes_as_well(rule, body, tmp_path):
    weights = {"v": rand(16, 16, 3, 3) / 4, "w": rand(16, 16, 1, 1) / 4, "slopes": rand(16, 1, 1) / 8}
    layers = f"a = Conv<pads = [1, 1, 1, 1]>(x, v); {body}; y = Conv(b, w)"
    done, feed = Rewrite(model("float[1, 16, 6, 300] x", layers, **weights)), {"x": rand(1, 16, 6, 300)}
    assert rule in done.fired
    assert error(done.model, feed, tmp_path) <= 1.5 * error(done.original, feed, tmp_path)
