"""Write the sample models beside this file: python samples/make.py"""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

SAMPLES = {
    # Tokens and back: two Transposes and the size computations around them cancel.
    "shapes": """
        shapes (float[batch, 64, height, width] image) => (float[batch, 64, height, width] result)
        <int64[3] flat = {0, 64, -1}> {
            [flatten] pixels = Reshape(image, flat)
            [to_tokens] tokens = Transpose<perm = [0, 2, 1]>(pixels)
            [scale] scaled = Mul(tokens, gain)
            [squash] squashed = Tanh(scaled)
            [to_pixels] planes = Transpose<perm = [0, 2, 1]>(squashed)
            [measure] size = Shape(image)
            [unflatten] result = Reshape(planes, size)
        }""",
    # The centroid of a point cloud: a tall reduction, which the CPU runs far faster in two stages.
    "reduce": """
        reduce (float[batch, 65536, 3] points) => (float[batch, 3] centroid) <int64[1] axes = {1}> {
            [average] centroid = ReduceMean<keepdims = 0>(points, axes)
        }""",
    # A 2x2 max pool, spelled as the maximum of four strided slices.
    "pool": """
        pool (float[batch, 32, 56, 56] image) => (float[batch, 32, 28, 28] pooled)
        <int64[2] at00 = {0, 0}, int64[2] at01 = {0, 1}, int64[2] at10 = {1, 0}, int64[2] at11 = {1, 1},
         int64[2] ends = {56, 56}, int64[2] axes = {2, 3}, int64[2] steps = {2, 2}> {
            [top_left] a = Slice(image, at00, ends, axes, steps)
            [top_right] b = Slice(image, at01, ends, axes, steps)
            [bottom_left] c = Slice(image, at10, ends, axes, steps)
            [bottom_right] d = Slice(image, at11, ends, axes, steps)
            [top] ab = Max(a, b)
            [bottom] cd = Max(c, d)
            [both] pooled = Max(ab, cd)
        }""",
}


def sample(name: str) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {SAMPLES[name]}')
    if any("gain" in node.input for node in model.graph.node):
        model.graph.initializer.append(numpy_helper.from_array(np.arange(1, 65, dtype=np.float32) / 64, "gain"))
    return model


if __name__ == "__main__":
    for name in SAMPLES:
        onnx.save(sample(name), Path(__file__).with_name(f"{name}.onnx"))
