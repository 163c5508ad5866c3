"""Each row of the table of limits holds back a rewrite. Where its runtime is installed, that shows the harm."""

import numpy as np
import other_runtimes
import pytest
from helpers import Rewrite, rand, random_feed, rewrite, run
from passes.building import model

from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.target import TARGETS
from shapeopt.targets import limits

ROWS = {row.reason: row for group in vars(limits).values() if isinstance(group, tuple) for row in group}
MATRIX, SIZES = rand(64, 64), {"L": 9}
HALVES = "a, b = Split<axis = {}, num_outputs = 2>(x); y = Max(a, b)"
WINDOWS = "r = Reshape(x, ${}); y = Reduce{}<keepdims = 0>(r, ${})"
NORM = "m = ReduceMean(c, $[2]); d = Sub(c, m); s = Mul(d, d); v = ReduceMean(s, $[2]); e = Add(v, $1e-5); r = Sqrt(e)"

# By the row's reason: a target that has it, and a model.
CASES = {
    "once quantized, a Conv is far slower than a MatMul": (
        "cpu",
        "float[1, 64, 9, 9] x",
        "t = Transpose<perm = [0, 2, 3, 1]>(x); m = MatMul(t, w); y = Transpose<perm = [0, 3, 1, 2]>(m)",
        {"w": MATRIX},
    ),
    "a GRU's or an RNN's weights are not quantized": (
        "cpu",
        "float[2, 64] a, float[2, 64] b, float[2, 64] c, float[2, 64] h",
        "; ".join(
            f"p{x} = MatMul({x}, w); q{x} = MatMul({h}, r); s{x} = Add(p{x}, q{x}); {new} = Tanh(s{x})"
            for x, h, new in ("ahi", "bij", "cjy")
        ),
        {"w": MATRIX, "r": rand(64, 64, seed=1)},
    ),
    "the int4 quantizer takes a MatMul and not a Gemm": (
        "cpu",
        "float[2, 64] x",
        "m = MatMul(x, w); y = Add(m, b)",
        {"w": MATRIX, "b": rand(64)},
    ),
    "the weights would lose accuracy in int8": (
        "cpu",
        "float[2, 64] x",
        "m = MatMul(x, w); y = Mul(m, s)",
        {"w": MATRIX, "s": np.exp(2 * rand(64))},
    ),
    "OpenCV takes an InstanceNormalization after a Conv only in 2-D": (
        "portable",
        "float[1, 4, L] x",
        f"c = Conv(x, w); {NORM}; n = Div(d, r); y = Mul(n, s4)",
        {"w": rand(4, 4, 3), "s4": rand(4, 1)},
    ),
    "OpenCV takes any product with this HardSigmoid for a HardSwish": (
        "portable",
        "float[1, 8, 4, 4] x, float[1, 8, 1, 1] g",
        "a = Add(g, $3.0); c = Clip(a, $0.0, $6.0); h = Div(c, $6.0); y = Mul(x, h)",
        {},
    ),
    "OpenVINO's ThresholdedRelu keeps a NaN": (
        "cpu",
        "float[16, 2] x, bool[16, 2] mask",
        "m = Where(mask, $0.0, $-inf); a = Add(x, m); p = Softmax(a); n = IsNaN(p); y = Where(n, $0.0, p)",
        {},
    ),
    "converters take no tensor of a rank above 5": (
        "portable",
        "float[2, 4, 3, 3, 3] x",
        "s = ReduceSum(x, $[4]); r = Reshape(s, $[2, 2, 2, 3, 3]); y = ReduceSum(r, $[2])",
        {},
    ),
    "it would take more kernels than the Einsum": (
        "gpu",
        "float[2, 3, 4] a, float[4, 2, 5] b",
        'y = Einsum<equation = "bij,jbk->kib">(a, b)',
        {},
    ),
    "CUDA refuses an AveragePool of so large a batch": (
        "gpu",
        "float[65536, 1, 4, 4] x",
        WINDOWS.format([65536, 1, 2, 2, 2, 2], "Mean", [3, 5]),
        {},
    ),
    "CoreML takes only 2-D pools": (
        "gpu",
        "float[2, 4, 6, 6, 6] x",
        WINDOWS.format([2, 4, 3, 2, 3, 2, 3, 2], "Max", [3, 5, 7]),
        {},
    ),
    "TensorRT and CoreML refuse a dilated pool": ("gpu", "float[2, 8, 6, 6] x", HALVES.format(3), {}),
    "it would run a Conv twice, and store its weights twice": (
        "cpu",
        "float[1, 1, 32, 32] x",
        "y = Conv(x, w); y2 = Mul(y, s)",
        {"w": rand(8, 1, 1, 1), "s": rand(8, 1, 1)},
    ),
    "on the CPU a pool would be no faster": ("cpu", "float[2, 8, 64, 64] x", HALVES.format(2), {}),
    "OpenVINO takes tokens of rank 4 for an image, and reorders them for each MatMul": (
        "portable",
        "float[2, 4, 4, 8] x",
        "r = Reshape(x, $[2, 16, 8]); m = MatMul(r, w); y = Reshape(m, $[2, 4, 4, 8])",
        {"w": rand(8, 8)},
    ),
    "onnxruntime fuses the model's own HardSigmoid": (
        "portable",
        "float[2, 4] x",
        "h = HardSigmoid<alpha = 0.16666667>(x); y = Mul(x, h)",
        {"opset": 13},
    ),
    "on a CPU one Transpose of so many axes would be slower": (
        "portable",
        "float[32, 32, 32] x",
        """t = Transpose<perm = [1, 2, 0]>(x); r = Reshape(t, $[4, 8, 4, 8, -1]);
        y = Transpose<perm = [1, 3, 0, 2, 4]>(r)""",
        {},
    ),
    "on a CPU a pool would be slower": (
        "portable",
        "float[2, 8, 64, 64] x",
        WINDOWS.format([2, 8, 64, 4, 16], "Max", [4]),
        {},
    ),
}


def test_each_row_has_a_case():
    assert ROWS.keys() == CASES.keys()


@pytest.mark.recent_runtime
@pytest.mark.parametrize("reason", CASES)
def test_a_row_holds_back_a_rewrite(reason, monkeypatch):
    target, inputs, body, arguments = CASES[reason]
    original = model(inputs, body, **arguments)
    held = Rewrite(original, [SIZES], target=target)
    assert reason in [refusal.reason for refusal in held.result.trace.refusals.values()], held.refusals

    monkeypatch.setattr(TARGETS[target], "limits", [row for row in TARGETS[target].limits if row.reason != reason])
    freed = rewrite(load(original), RewriteOptions(target=target)).model.to_proto()
    assert freed != held.model
    runtime = {"OpenCV": "cv2", "OpenVINO": "openvino"}.get(ROWS[reason].runtime.split()[0])
    if runtime in other_runtimes.RUNTIMES and ROWS[reason] not in limits.OTHER_RUNTIMES_SPEED:
        feed = random_feed(original, SIZES)
        assert other_runtimes.fault(runtime, original, freed, feed, run(original, feed), 1e-3)
