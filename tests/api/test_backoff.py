import itertools
import json
import shutil
from types import SimpleNamespace

import onnx
import pytest
from api.models import cluttered, layers, operators, plant, saved, wrong_third_tanh
from helpers import assert_agree, parse, rand, run

import shapeopt
from shapeopt.api import backoff
from shapeopt.api.checker import ResultChecker
from shapeopt.ir.ops import Op


def always_wrong(u):
    return u.src[0].apply(Op.SIGMOID)


def wrong_fifth_tanh(u):
    return u.src[0].apply(Op.EXP) if u.name == "x5" else None


def left_out(report):
    return [(omission.scope, omission.rule) for omission in report.left_out]


@pytest.fixture
def slow(monkeypatch):
    """Each verification takes 20 seconds. Returns a list with an entry for each."""
    checks, check = [], ResultChecker.check
    monkeypatch.setattr(ResultChecker, "check", lambda *arguments: checks.append(1) or check(*arguments))
    monkeypatch.setattr(backoff, "time", SimpleNamespace(monotonic=lambda: 20.0 * len(checks)))
    return checks


def test_one_bad_rewrite_is_left_out_and_its_rule_keeps_the_others(monkeypatch, tmp_path):
    def drop_abs(u):
        return u.src[0]

    plant(monkeypatch, drop_abs, Op.ABS)
    text = "g (float[9] x) => (float[9] y) { a = Cosh (x) b = Abs (a) c = Cos (b) d = Abs (c) y = Tanh (d) }"
    model, steps = parse(text), []
    report = shapeopt.optimize(model, tmp_path / "out.onnx", progress=steps.append).report
    written, feed = onnx.load(tmp_path / "out.onnx"), {"x": 2 * rand(9)}
    assert_agree(run(model, feed), run(written, feed))
    assert operators(written).count("Abs") == 1
    assert (report.status, report.blame, report.verification.mismatch) == ("optimized", None, "")
    assert (left_out(report), report.rules["drop_abs"]) == ([("rewrite", "drop_abs")], 1)
    assert [path.name for path in tmp_path.iterdir()] == ["out.onnx"]
    assert {step.split()[0] for step in steps} >= {"bisecting", "backing"}


def test_every_form_says_what_was_left_out(monkeypatch):
    plant(monkeypatch, wrong_third_tanh)
    report = shapeopt.optimize(layers(6)).report
    for form in (shapeopt.as_text(report), shapeopt.as_markdown(report), shapeopt.as_html([report])):
        assert "left out: one rewrite by wrong_third_tanh at /net/x3" in form.replace("\\", "")
    (omission,) = json.loads(shapeopt.as_json(models=[report]))["models"][0]["left_out"]
    assert (omission["nodes"], "output 'x6'" in omission["mismatch"]) == (["/net/x3"], True)


def test_a_rule_that_is_wrong_again_is_left_out(monkeypatch):
    plant(monkeypatch, always_wrong)
    report = shapeopt.optimize(layers(4)).report
    assert (left_out(report), report.after.operators) == ([("rule", "always_wrong")], {"Tanh": 4})


def test_two_rules_are_left_out_in_turn(monkeypatch):
    plant(monkeypatch, wrong_third_tanh)
    plant(monkeypatch, wrong_fifth_tanh)
    report = shapeopt.optimize(layers(6)).report
    assert left_out(report) == [("rule", "wrong_third_tanh"), ("rewrite", "wrong_fifth_tanh")]
    assert report.after.operators == {"Tanh": 6}


def test_a_result_that_does_not_end_is_backed_off(monkeypatch):
    def never_stop(u):
        return u.constant(True)

    plant(monkeypatch, never_stop, Op.LESS)
    text = """g (float[4] x) => (float[4] y) <bool yes = {1}, int64 last = {2}> {
        y = Loop(, yes, x) <body = l (int64 i, bool go, float[4] v) => (bool on, float[4] w) {
            on = Less(i, last)  w = Neg(v) }> }"""
    report = shapeopt.optimize(parse(text), max_run_seconds=1, blame_seconds=0).report
    (omission,) = report.left_out
    assert (report.status, report.after.operators["Less"]) == ("unchanged", 1)
    assert omission.mismatch == "it runs past --max-run-seconds 1, and the original does not"


def test_a_slow_model_goes_straight_to_exact_rules(monkeypatch, slow):
    plant(monkeypatch, wrong_third_tanh, exact=False)
    report = shapeopt.optimize(layers(6)).report
    assert (left_out(report), report.after.operators, len(slow)) == ([("inexact", None)], {"Tanh": 6}, 3)


def test_if_an_exact_rule_is_not_found_in_time_the_rewrites_that_verified_stay(monkeypatch, slow):
    plant(monkeypatch, wrong_fifth_tanh)
    report = shapeopt.optimize(layers(5)).report
    (omission,) = report.left_out
    assert (omission.scope, len(slow), report.after.operators["Tanh"]) == ("rest", 3, 5)
    assert sum(report.rules.values()) == omission.number - 1 > 0


def test_strict_says_when_it_gave_up(monkeypatch, slow):
    plant(monkeypatch, wrong_third_tanh)
    with pytest.raises(shapeopt.CheckFailed, match="not found: that would take more than --blame-seconds 60"):
        shapeopt.optimize(layers(6), strict=True)
    assert len(slow) == 2


def test_attempts_are_bounded(monkeypatch, slow):
    monkeypatch.setattr(backoff, "MOST_ATTEMPTS", 8)
    plant(monkeypatch, wrong_third_tanh, exact=False)
    plant(monkeypatch, wrong_fifth_tanh, exact=False)
    report = shapeopt.optimize(layers(6), blame_seconds=1e9).report
    assert left_out(report) == [("rule", "wrong_third_tanh"), ("inexact", None)]
    assert len(slow) <= 10


def test_a_failure_that_does_not_come_again_is_no_rule_s(monkeypatch):
    turns, check = itertools.count(), ResultChecker.check
    failure = shapeopt.Verification("onnxruntime crashed")
    monkeypatch.setattr(ResultChecker, "check", lambda *arguments: check(*arguments) if next(turns) else failure)
    report = shapeopt.try_optimize(cluttered()).report
    assert (report.exit_status, report.blame, report.left_out) == (3, None, [])
    assert "not in a rule: onnxruntime crashed" in report.error


@pytest.mark.parametrize("moment", ["verifying", "committing"])
def test_a_second_run_on_the_same_output_is_named(tmp_path, moment):
    def remove_staged(step):
        for folder in tmp_path.glob(".shapeopt-*") if step.startswith(moment) else ():
            shutil.rmtree(folder)

    with pytest.raises(shapeopt.BadInput, match="another run writes the same output"):
        shapeopt.optimize(cluttered(), tmp_path / "out.onnx", progress=remove_staged)


def test_an_input_that_is_replaced_meanwhile_is_named(monkeypatch, tmp_path):
    plant(monkeypatch, wrong_third_tanh)
    path = saved(layers(3), tmp_path / "m.onnx")

    def replace_input(step):
        if step == "rewriting":
            saved(layers(3), tmp_path / "other.onnx").replace(path)

    with pytest.raises(shapeopt.BadInput, match="has changed since the model was loaded"):
        shapeopt.optimize(path, progress=replace_input)


def test_only_a_model_that_changed_needs_a_feed(tmp_path):
    text = "g (uint32[3] x, int64 axis) => (uint32[3] y) { y = CumSum (x, axis) }"  # onnxruntime has no such kernel
    path = saved(parse(text), tmp_path / "m.onnx")
    report = shapeopt.optimize(path, tmp_path / "out.onnx").report
    assert (report.status, report.verification) == ("unchanged", None)
    assert "the original does not run" in report.hints[0]
    assert (tmp_path / "out.onnx").read_bytes() == path.read_bytes()
    with pytest.raises(shapeopt.CannotVerify):
        shapeopt.optimize(path, opset=21)
    model = onnx.load(path)
    model.graph.node[0].input[0] = "same"
    model.graph.node.insert(0, onnx.helper.make_node("Identity", ["x"], ["same"]))
    with pytest.raises(shapeopt.CannotVerify):
        shapeopt.optimize(model)
