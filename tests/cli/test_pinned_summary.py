import numpy as np
import onnx
from helpers import parse


def test_the_summary_gives_the_real_difference_beside_the_pinned_one(command):
    text = "g (float[2] x) => (float[2] y) <float k = {1}> { s = Mul(x, k)  y = Round(s) }"
    onnx.save(parse(text), "a.onnx")
    onnx.save(parse(text.replace("{1}", "{1.000001}")), "b.onnx")
    np.savez("feed.npz", x=np.float32([0.5, 8.25]))
    outcome = command("verify a.onnx b.onnx --input-data feed.npz")
    assert "e-07 with decisions pinned" in outcome.out + outcome.err
    assert "output 'y' moves by 1, where its values reach 8" in outcome.out + outcome.err
