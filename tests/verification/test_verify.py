import dataclasses
import json

import numpy as np
import onnx
import pytest
from helpers import parse, rand
from runtime.checking import mismatch, model, verify

from shapeopt.runtime import isolation
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.verifier import Verifier

SCALE = "g (float[N, 8] x) => (float[N, 8] y) <float k = {3}> { y = Mul(x, k) }"


@pytest.mark.recent_runtime
def test_the_outcome_is_plain_data():
    found = verify(SCALE, SCALE.replace("{3}", "{3.00003}"))
    assert (found.mismatch, found.providers, found.notes) == ("", {"cpu": {"cpu": 1}}, [])
    assert 5e-6 < found.largest_error < 1e-5
    assert json.loads(json.dumps(dataclasses.asdict(found)))["feeds"][0] == {"x": [5, 8]}


def test_a_mismatch_is_one_line_that_says_where():
    found = mismatch(SCALE, "{3}", "{3.01}")
    assert found.startswith("output 'y' differs in ")
    assert found.endswith("(cpu, optimizations off; x[5,8])")


def test_chosen_tolerances_replace_the_defaults():
    assert mismatch(SCALE, "{3}", "{3.01}", rtol=0.01) == ""
    assert mismatch(SCALE, "{3}", "{3.01}", atol=10) == ""
    assert mismatch(SCALE, "{3}", "{3.000001}", rtol=0)


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ("g (float[2] x) => (float[2] y) { y = Neg(x) }", "input 'z' is gone"),
        ("g (float[2] z, float[2] x) => (float[2] y) { y = Neg(x) }", "the inputs are in another order"),
        ("g (float[2] x, int32[2] z) => (float[2] y) { y = Neg(x) }", "input 'z' is int32[2], not float32[2]"),
        ("g (float[2] x, float[2] z) => (float[2] y, float[2] z) { y = Neg(x) }", "output 'z' is new"),
        ("g (float[2] x, float[2] z) => (double[2] y) { y = Cast<to = 11>(x) }", "output 'y' has another type"),
        ("g (float[2] x, float[2] z) => (float[2] y) { y = trt.Neg(x) }", "the model fails where the original runs"),
    ],
)
def test_the_interface_is_kept(candidate, message):
    assert verify("g (float[2] x, float[2] z) => (float[2] y) { y = Neg(x) }", candidate).mismatch.startswith(message)


def test_initializers_leave_the_inputs_of_an_old_model():
    old = parse("g (float[2] x, float k) => (float[2] y) <float k = {3}> { y = Mul(x, k) }", opset=8)
    old.ir_version = 3
    assert verify(old, parse("g (float[2] x) => (float[2] y) <float k = {3}> { y = Mul(x, k) }", 8)).mismatch == ""


def test_repeated_node_names_are_a_fault_only_if_they_are_new():
    plain, repeated = (parse("g (float[2] x) => (float[2] y) { t = Neg(x)  y = Exp(t) }") for _ in range(2))
    for node in repeated.graph.node:
        node.name = "same"
    assert verify(repeated).mismatch == verify(repeated, plain).mismatch == ""
    assert "same node name" in verify(plain, repeated).mismatch


def test_a_further_check_runs_only_the_candidate(monkeypatch, tmp_path):
    onnx.save(parse(SCALE), tmp_path / "a.onnx")
    verifier = Verifier(model(SCALE), VerifySettings())
    verifier.start()
    assert verifier.check(model(SCALE)).mismatch == ""
    opened, start = [], isolation.IsolatedSession.__init__
    monkeypatch.setattr(isolation.IsolatedSession, "__init__", lambda *given: opened.append(given[1]) or start(*given))
    assert verifier.check(model(SCALE), tmp_path / "a.onnx").mismatch == ""
    assert opened == [tmp_path / "a.onnx"] * 2


@pytest.mark.parametrize(
    ("kind", "tail"),
    [
        ("float", "far = Sub(u, big)  y = Sigmoid(far)"),
        ("float", "zero = Sub(big, big)  y = Mul(u, zero)"),
        ("float", "y = Add(u, big)"),
        ("int64", "y = ArgMax<axis = 1>(u)"),
    ],
)
def test_inner_tensors_are_compared_behind_a_blind_output(kind, tail):
    text = f"""g (float[N, 64] x) => ({kind}[N, M] y) <float k = {{3}}, float big = {{1e6}}> {{
        t = Mul(x, k)  u = Neg(t)  {tail} }}"""
    assert verify(text).coverage.inner_tensors >= 2
    assert mismatch(text, "{3}", "{3.01}").startswith("tensor '")


def test_a_name_that_another_tool_moved_is_not_compared():
    head = "g (float[N, 8] x) => (int64[N, 1] y) <float two = {2}, float four = {4}>"
    original = head + "{ t = Mul(x, two)  u = Mul(t, two)  y = ArgMax<axis = 1>(u) }"
    assert verify(original, head + "{ t = Mul(x, four)  y = ArgMax<axis = 1>(t) }").mismatch == ""


@pytest.mark.parametrize(
    ("kind", "decision"),
    [
        ("float", "q = QuantizeLinear(u, step)  y = DequantizeLinear(q, step)"),
        ("int64", "top, y = TopK(u, all)"),
        ("int64", "far = Div(u, step)  y = Cast<to = 7>(far)"),
        (
            "float",
            "c = Less(step, a)  y = If(c) <then_branch = p () => (float[9, 3000] r) { r = Round(u) },"
            "else_branch = q () => (float[9, 3000] r) { r = Neg(u) }>",
        ),
    ],
)
def test_a_flipped_decision_is_no_fault_but_a_wrong_operand_is(kind, decision):
    text = f"""g (float[9, 3000] x) => ({kind}[9, 3000] y)
        <float a = {{1.1}}, float b = {{1.3}}, float ab = {{1.43001}}, float step = {{0.013}},
         int64[1] all = {{3000}}> {{
        t = Mul(x, a)  u = Mul(t, b)  {decision} }}"""
    merged = text.replace("t = Mul(x, a)  u = Mul(t, b)", "u = Mul(x, ab)")
    found = verify(text, merged)
    assert found.mismatch == ""
    assert "flipped a discrete result" in found.notes[-1]
    assert verify(text, merged.replace("1.43001", "1.44")).mismatch


def test_a_wrong_operand_that_flips_no_decision_is_found():
    text = """g (float[2, 8] x) => (float[2, 8] y) <float k = {0.5}> {
        t = Sigmoid(x)  u = Mul(t, k)  steps = Floor(u)  y = Add(x, steps) }"""
    assert mismatch(text, "0.5", "0.6").startswith("tensor 'u' differs")


def test_a_decision_does_not_turn_into_noise_that_hides_a_fault():
    text = """g (float[4, 99] x, float[4, 99] mask) => (float[4, 99] y) <float k = {3}> {
        t = Mul(x, mask)  u = Div(x, x)  whole = Floor(u)  on = Floor(mask)  s = Sum(t, whole, on)  y = Mul(s, k) }"""
    assert mismatch(text, "{3}", "{3.03}")


def test_a_result_that_is_only_rounding_noise_agrees():
    text = """g (float[4, 999] x) => (float[4, 1] y) <int64[1] last = {1}> {
        mean = ReduceMean(x, last)  centred = Sub(x, mean)  y = ReduceMean(centred, last) }"""
    assert mismatch(text, "ReduceMean(centred, last)", "Sub(mean, mean)") == ""


def test_float16_has_its_own_tolerance_and_a_note():
    text = """g (float[N, 8] x) => (float[N, 8] y, float[N, 8] exact) <float k = {3}, float j = {5}> {
        t = Mul(x, k)  h = Cast<to = 10>(t)  y = Cast<to = 1>(h)  exact = Mul(x, j) }"""
    assert mismatch(text, "{3}", "{3.003}") == ""
    assert mismatch(text, "{3}", "{3.2}")
    assert mismatch(text, "{5}", "{5.005}")
    assert "float16 was checked on the CPU only" in verify(text).notes[0]


NOISE = "g (float[N, 8] x) => (float[N, 8] y) { a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"


def test_random_operators_draw_the_same_numbers():
    assert mismatch(NOISE, "a = RandomNormalLike(x)  b =", "b = RandomNormalLike(x)  a =") == ""
    assert mismatch(NOISE, "b = RandomNormalLike(x)", "b = Identity(a)")
    assert mismatch(NOISE, "b = RandomNormalLike(", "b = RandomNormalLike<scale = 1.01>(")


def test_random_operators_in_functions_draw_the_same_numbers():
    function = '<domain: "trt", opset_import: ["": 18]> Noise (v) => (w) { w = RandomNormalLike(v) }'
    assert verify(NOISE.replace("RandomNormalLike", "trt.Noise") + function, NOISE).mismatch == ""


PLUGIN = """g (float[N, 4] x) => (float[N, 4] y) <float k = {3}, float j = {5} DECLARED> {
    t = Mul(x, k)  p = trt.Plugin<mode = 1>(t)  y = Mul(p, j) }"""


@pytest.mark.parametrize("declared", ["", ", float[N, 4] p"])
def test_the_pieces_around_an_unknown_operator_are_verified(declared):
    text = PLUGIN.replace("DECLARED", declared)
    found = verify(text, text.replace("p =", "q =").replace("(p,", "(q,").replace("] p", "] q"))
    assert (found.mismatch, found.coverage.cut_operators) == ("", ["trt.Plugin"])
    assert (found.coverage.nodes, found.coverage.nodes_run) == (3, 2)
    assert mismatch(text, "{3}", "{4}")
    assert mismatch(text, "{5}", "{6}")
    assert mismatch(text, "mode = 1", "mode = 2") == "Plugin 'p' cannot be run, so it must be kept, but it changed"
    assert mismatch(text, "trt.Plugin<mode = 1>", "Identity").endswith("it is gone")


def test_an_unknown_operator_may_change_the_shape():
    text = "g (float[N, 4] x) => (float[N, 2] y) { t = Neg(x)  p = Plugin(t)  y = MatMul(p, w) }"
    original = parse(text, w=rand(77, 2))
    assert verify(original).feeds[0]["p"][1] == 77
    assert "operand 0 of Plugin 'p'" in verify(original, parse(text.replace("Neg", "Abs"), w=rand(77, 2))).mismatch
    assert verify(original, input_data=[{"x": np.ones((3, 4), np.float32)}]).mismatch == ""
