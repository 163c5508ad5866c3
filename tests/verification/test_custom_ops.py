import pytest
from helpers import parse
from runtime.checking import verify

extensions = pytest.importorskip("onnxruntime_extensions")

TEXT = """g (float[N, 4] x) => (float[N, 4] y) <float k = {3}> {
    below, above = ai.onnx.contrib.NegPos(x)  t = Mul(below, k)  y = Add(t, above) }"""


@pytest.mark.parametrize("times", [1, 2])
def test_a_library_runs_its_operators(times):
    original, wrong = (parse(text, domains=["ai.onnx.contrib"]) for text in (TEXT, TEXT.replace("{3}", "{4}")))
    libraries = [extensions.get_library_path()] * times
    found = verify(original, custom_ops=libraries)
    assert (found.mismatch, found.coverage.cut_operators, found.coverage.nodes_run) == ("", [], 3)
    assert verify(original, wrong, custom_ops=libraries).mismatch.startswith("output 'y' differs")
