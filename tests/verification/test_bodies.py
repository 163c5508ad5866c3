import pytest
from runtime.checking import mismatch, model, verify

from shapeopt.errors import BadInput, CannotVerify
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.timing import Effort, benchmark

HEAD = "g (float[N, 4] x, bool c) => (float[N, 4] y) <float k = {3}, float j = {5}, int64 n = {3}>"
PIECE = "t = Mul(v, k)  p = trt.Plugin<mode = 1>(v, t)  r = Mul(p, j)"
IF = """If(c) <then_branch = a () => (float[N, 4] r) { BODY },
    else_branch = b () => (float[N, 4] r) { p = trt.Plugin<mode = 7>(v)  r = Neg(p) }>""".replace("BODY", PIECE)
LOOP = """Loop(n, , x) <body = l (int64 i, bool go, float[N, 4] v) => (bool on, float[N, 4] w, int64 turn) {
    on = Identity(go)  turn = Identity(i)  BODY }>"""
FUNCTION = '<domain: "trt", opset_import: ["": 18, "trt": 1]> Block (v, k, j) => (r) { BODY }'
PLACES = {
    "if": f"{HEAD} {{ v = Identity(x)  y = {IF} }}",
    "loop": f"{HEAD} {{ y, turns = {LOOP.replace('BODY', PIECE + '  w = Identity(r)')} }}",
    "if in loop": f"{HEAD} {{ y, turns = {LOOP.replace('BODY', 'w = ' + IF)} }}",
    "function": f"{HEAD} {{ u = trt.Block(x, k, j)  y = trt.Block(u, k, j) }} {FUNCTION.replace('BODY', PIECE)}",
}


@pytest.mark.parametrize("text", PLACES.values(), ids=PLACES.keys())
def test_an_unknown_operator_is_cut_wherever_it_is(text):
    found = verify(text)
    assert (found.mismatch, found.notes, found.coverage.cut_operators) == ("", [], ["trt.Plugin"])
    assert found.coverage.nodes - found.coverage.nodes_run == (1 if text == PLACES["loop"] else 2)
    assert mismatch(text, "{3}, float j", "{4}, float j").startswith("operand 1 of Plugin 'p")
    assert mismatch(text, "{5}", "{6}").startswith("output 'y'")
    assert mismatch(text, "mode = 1", "mode = 2").endswith("must be kept, but it changed")
    assert mismatch(text, "t = Mul(v, k)", "s = Mul(v, k)  t = Flatten<axis = 0>(s)").startswith(
        ("the shape", "operand 1")
    )
    assert mismatch(text, "trt.Plugin<mode = 1>(v, t)", "Identity(v)")


def test_an_unknown_operator_in_a_body_may_change_the_shape():
    text = """g (float[2, 4] x, bool c) => (float[2, 3] y) { y = If(c) <
        then_branch = a () => (float[2, 3] r) { r = trt.Plugin(x) },
        else_branch = b () => (float[2, 3] r) { t = Neg(x)  r = trt.Plugin(t) }> }"""
    assert verify(text).mismatch == ""
    assert mismatch(text, "Neg", "Abs").startswith("operand 0 of Plugin 'r#")


def test_an_unknown_operator_may_go_with_its_dead_branch():
    text = PLACES["if"].replace(", bool c", "").replace("<float k", "<bool c = {1}, float k")
    flat = text[: text.index("y = If")] + PIECE + "  y = Identity(r) }"
    found = verify(text, flat)
    assert (found.mismatch, found.coverage.nodes, found.coverage.nodes_run) == ("", 7, 4)
    assert verify(text.replace("c = {1}", "c = {0}"), flat).mismatch


def test_an_unknown_operator_in_a_scan_cannot_be_verified():
    text = """g (float[3, 4] x) => (float[3, 4] y) {
        y = Scan<num_scan_inputs = 1, body = s (float[4] v) => (float[4] r) { r = trt.Plugin(v) }>(x) }"""
    with pytest.raises(CannotVerify, match="--custom-ops"):
        verify(text)


def test_a_stand_in_that_does_not_fit_is_named():
    text = "g (string[N] x) => (int64 y) <int64 i = {0}> { n = trt.Lengths(x)  y = SequenceAt(n, i) }"
    with pytest.raises(CannotVerify, match=r"stand-ins for trt.Lengths \(see --custom-ops\)"):
        verify(text)


NESTED = """g (float[4] x, bool c, int64 mode) => (float[4] y) <int64 k = {7}> { y = If(c) <
    then_branch = a () => (float[4] r) { r = Neg(x) },
    else_branch = b () => (float[4] r) { d = Equal(mode, k)  r = If(d) <
        then_branch = e () => (float[4] s) { s = Abs(x) },
        else_branch = f () => (float[4] s) { s = Sin(x) }> }> }"""


@pytest.mark.parametrize("branch", ["Neg", "Abs", "Sin"])
@pytest.mark.parametrize("test", ["d = Equal(mode, k)", "d = Cast<to = 9>(mode)"])
def test_nested_branches_are_reached(test, branch):
    assert mismatch(NESTED.replace("d = Equal(mode, k)", test), branch, "Exp").startswith("output 'y'")


def test_a_nested_branch_that_is_not_reached_is_reported():
    found = verify(NESTED.replace("Equal(mode, k)", "Less(k, k)"))
    assert found.notes == ["no feed reached the then_branch of If 'r'"]
    assert (found.coverage.nodes, found.coverage.nodes_run) == (6, 5)


ENDLESS = """g (float[4] x) => (float[4] y) <bool yes = {1}> {
    y = Loop(, yes, x) <body = l (int64 i, bool go, float[4] v) => (bool on, float[4] w) {
        on = Identity(go)  w = Neg(v) }> }"""
ENDING = ENDLESS.replace("Identity(go)", "Not(go)")


@pytest.mark.parametrize("original", [ENDLESS, ENDING], ids=["original", "candidate"])
def test_an_endless_loop_is_stopped(original):
    with pytest.raises(CannotVerify, match=r"stopped after 0\.3 seconds: allow more with --max-run-seconds"):
        verify(original, ENDLESS, max_run_seconds=0.3)
    assert verify(ENDING).mismatch == ""


def test_an_endless_loop_is_not_timed():
    with pytest.raises(CannotVerify, match="stopped after"):
        benchmark([(model(ENDING), None), (model(ENDLESS), None)], VerifySettings(max_run_seconds=0.3), Effort())


def test_the_time_limit_is_positive():
    with pytest.raises(BadInput, match="--max-run-seconds: 0 is not a positive number"):
        verify(ENDING, max_run_seconds=0)
