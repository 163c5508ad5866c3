import pytest
from helpers import parse

from shapeopt.runtime.evaluate import evaluate


def test_constants_are_computed_as_onnxruntime_does():
    text = "g () => (int64[2] q, int64[2] r) <int64[2] a = {-9, 9}, int64 b = {2}> { q = Div(a, b)  r = Neg(a) }"
    assert [array.tolist() for array in evaluate(parse(text))] == [[-4, 4], [9, -9]]


@pytest.mark.parametrize(
    "text",
    [
        "g () => (float y) <float a = {1}> { y = Unknown(a) }",
        "g () => (int64 y) <int64 a = {0}> { y = Div(a, a) }",
        "g () => (seq(float) y) <float a = {1}> { y = SequenceConstruct(a) }",
        "g () => (float8e4m3fn y) <float a = {1}> { y = Cast<to = 17>(a) }",
        "g () => (float[N] y) <int64[1] s = {1000000000000}> { y = ConstantOfShape(s) }",
    ],
)
@pytest.mark.recent_runtime
def test_what_cannot_be_computed_is_none_and_silent(text, capfd):
    assert evaluate(parse(text, opset=21)) is None
    assert capfd.readouterr() == ("", "")
