import numpy as np
from helpers import parse, rand
from runtime.checking import verify

STEP = """g (float[1, 2, T, 2] past, float[1, 2, 3] x) => (float[1, 2, M] y, float[1, 2, ?] z)
    <int64[3] s = {1, 2, -1}, int64[4] same = {0, 0, 0, 2}> {
    kept = Reshape(past, same)  flat = Reshape(kept, s)  all = Concat<axis = 2>(flat, x)  y = MatMul(w, all)
    z = Identity(flat) }"""


def step(*changes):
    text = STEP
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return parse(text, w=rand(2, 2), kernel=rand(2, 2).reshape(2, 2, 1))


def test_a_new_window_elsewhere_does_not_excuse_a_failure_on_an_empty_cache():
    convolved = "MatMul(w, all)", "Conv(all, kernel)"
    assert verify(step(), step(convolved)).mismatch == ""
    assert "past[1,2,0,2]" in verify(step(), step(convolved, ("{0, 0, 0, 2}", "{0, 0, 0, -1}"))).mismatch


def test_a_later_window_that_the_empty_tensor_reaches_is_excused():
    pooled = "Identity(flat)", "MaxPool<kernel_shape = [1]>(flat)"
    found = verify(step(), step(("MatMul(w, all)", "Conv(all, kernel)"), pooled))
    assert found.mismatch == ""
    assert "empty tensor" in found.notes[0]


def test_a_window_in_a_branch_is_excused():
    branch = "b () => (float[1, 2, ?] r) { r = MaxPool<kernel_shape = [1]>(flat) }"
    nested = f"yes = Constant<value = bool {{1}}>()  z = If(yes) <then_branch = {branch}, else_branch = {branch}>"
    found = verify(step(), step(("z = Identity(flat)", nested)))
    assert found.mismatch == ""
    assert "empty tensor" in found.notes[0]


def test_a_window_that_takes_an_empty_tensor_must_be_right():
    text = "g (float[1, 2, T] x) => (float[1, 2, ?] y) { p = Pad(x, ends)  y = Mul(p, two) }"
    window = text.replace("p = Pad(x, ends)  y = Mul(p, two)", "y = Conv<pads = [1, 1], group = 2>(x, twos)")
    on_empty = "n = Size(x)  none = Equal(n, zero)  k = Cast<to = 1>(none)  c = Conv"
    shifted = window.replace("y = Conv", on_empty).replace("twos)", "twos)  y = Add(c, k)")
    weights = {"ends": np.int64([0, 0, 1, 0, 0, 1]), "two": np.float32(2), "twos": np.full((2, 1, 1), 2, np.float32)}
    original, right, wrong = (parse(each, zero=0, **weights) for each in (text, window, shifted))
    feeds = [{"x": rand(1, 2, length)} for length in (4, 0)]
    assert verify(original, right, input_data=feeds).mismatch == ""
    assert "x[1,2,0]" in verify(original, wrong, input_data=feeds).mismatch
