import gc
from pathlib import Path

import numpy as np
import onnx
import pytest
from api.models import cluttered, layers, operators, plant, saved, wrong_third_tanh
from helpers import assert_agree, parse, rand, run

import shapeopt
from shapeopt import pipeline
from shapeopt.ir.ops import Op
from shapeopt.rewrite import driver


@pytest.mark.recent_runtime
def test_a_proto_is_optimized_verified_and_left_as_it_was(capfd):
    model = cluttered()
    result = shapeopt.optimize(model)
    report = result.report
    assert model == cluttered()
    assert operators(result.model) == ["MatMul", "Sin"]
    assert (report.status, report.exit_status, report.target, report.output) == ("optimized", 0, "cpu", None)
    assert report.before.operators == {"Transpose": 2, "MatMul": 1, "Sin": 1}
    assert (report.before.kernels, report.after.kernels) == (4, 2)
    assert (report.before.file_bytes, report.after.file_bytes) == (model.ByteSize(), result.model.ByteSize())
    assert report.verification.providers == {"cpu": {"cpu": 2}}
    assert report.rewrites is None
    assert capfd.readouterr() == ("", "")
    assert gc.isenabled()


def test_the_result_can_be_read_after_it_has_replaced_the_model_and_its_data(tmp_path):
    path = saved(cluttered(), tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    result = shapeopt.optimize(path, path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert result.report.before.file_bytes == size
    assert result.report.after.file_bytes == sum(file.stat().st_size for file in tmp_path.iterdir())
    feed = {"x": rand(2, 3, 20)}
    assert_agree(run(cluttered(), feed), run(result.model, feed))


def test_a_second_run_is_unchanged():
    report = shapeopt.optimize(shapeopt.optimize(cluttered(), verify=False).model, verify=False).report
    assert (report.status, report.rules, report.verification) == ("unchanged", {}, None)


def test_a_fixed_model_is_verified_against_the_fixed_original(tmp_path):
    report = shapeopt.optimize(saved(cluttered(), tmp_path / "m.onnx"), dims={"batch": 5}).report
    assert report.fixed_axes == ["x[0]=5"]
    assert {tuple(feed["x"]) for feed in report.verification.feeds} == {(5, 3, 20)}


def test_keywords_win_over_options_and_one_value_stands_for_a_list():
    options = shapeopt.Options(target="gpu", outputs="product", input_data={"x": rand(7, 3, 20)})
    result = shapeopt.optimize(cluttered(), options=options, target="portable")
    assert (result.report.target, operators(result.model)) == ("portable", ["MatMul"])
    assert result.report.verification.feeds == [{"x": [7, 3, 20]}]
    with pytest.raises(TypeError, match="tagret"):
        shapeopt.optimize(cluttered(), tagret="cpu")


def test_weights_among_the_inputs_bring_a_hint():
    model = cluttered()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [20, 20]))
    assert "--freeze-initializers" in shapeopt.inspect(model).hints[0]
    assert shapeopt.inspect(model, freeze_initializers=True).hints == []


def test_a_wrong_rule_is_named_and_nothing_is_written(monkeypatch, tmp_path):
    plant(monkeypatch, wrong_third_tanh)
    result = shapeopt.try_optimize(layers(6), tmp_path / "out.onnx", strict=True)
    blame = result.report.blame
    assert (result.report.status, result.report.exit_status) == ("failed", 1)
    assert (blame.rule, blame.nodes, blame.skip_helps) == ("wrong_third_tanh", ["/net/x3"], True)
    assert str(result.error).endswith("at /net/x3, is at fault, and --skip wrong_third_tanh avoids it")
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(shapeopt.CheckFailed):
        _ = result.model
    assert shapeopt.optimize(layers(6), skip=blame.rule).report.after.operators == {"Tanh": 6}


def test_of_two_wrong_rules_the_first_is_named(monkeypatch):
    def wrong_fifth_tanh(u):
        return u.src[0].apply(Op.EXP) if u.name == "x5" else None

    plant(monkeypatch, wrong_third_tanh)
    plant(monkeypatch, wrong_fifth_tanh)
    blame = shapeopt.try_optimize(layers(6), strict=True).report.blame
    assert (blame.rule, blame.skip_helps) == ("wrong_third_tanh", False)


def test_only_checker_errors_that_we_introduce_count(monkeypatch):
    def emit_nameless(*arguments, emit=pipeline.emit):
        model = emit(*arguments)
        model.proto.graph.name = ""
        return model

    monkeypatch.setattr(pipeline, "emit", emit_nameless)
    report = shapeopt.try_optimize(model := cluttered(), strict=True).report
    assert "onnx's checker refuses it" in report.error
    assert report.error.endswith("so no rule is at fault")
    assert (report.blame, report.left_out, report.after.nodes) == (None, [], 2)
    result = shapeopt.optimize(model)
    (omission,) = result.report.left_out
    assert (result.model, result.report.status, result.report.after.nodes) == (model, "unchanged", 4)
    assert (str(omission), omission.mismatch.endswith("no rule is at fault")) == ("every rewrite", True)
    with pytest.raises(shapeopt.CheckFailed, match="no rule is at fault"):
        shapeopt.optimize(model, opset=21)
    model.graph.name = ""
    assert shapeopt.optimize(model).report.status == "optimized"


def test_a_crash_is_put_down_to_the_model_only_if_that_is_invalid(monkeypatch):
    monkeypatch.setattr(pipeline, "rewrite", lambda *_: 1 / 0)
    invalid = parse("g (float[2, 3] x) => (float[2, 3] y) { y = MatMul (x, x) }")
    with pytest.raises(shapeopt.BadInput, match="the model: is not valid ONNX"):
        shapeopt.optimize(invalid, verify=False)
    with pytest.raises(ZeroDivisionError):
        shapeopt.optimize(cluttered(), verify=False)


def test_progress_is_told_each_step(tmp_path):
    steps = []
    shapeopt.optimize(cluttered(), str(tmp_path / "out.onnx"), verify=False, progress=steps.append)
    assert steps == ["reading", "rewriting", "writing", "committing"]


def test_verify_takes_any_two_models():
    assert shapeopt.verify(layers(2), shapeopt.optimize(layers(2), verify=False).model).largest_error == 0
    other = cluttered()
    other.graph.initializer[0].raw_data = np.ones((20, 20), np.float32).tobytes()
    with pytest.raises(shapeopt.CheckFailed, match="the models differ"):
        shapeopt.verify(cluttered(), other)


def test_every_public_name_loads_and_is_typed():
    source = Path(shapeopt.__file__).read_text().partition("else:")[0]
    for name in set(dir(shapeopt)) - {"__version__"}:
        assert f"from {getattr(shapeopt, name).__module__} import" in source
    assert not hasattr(shapeopt, "optimise")


@pytest.mark.parametrize(
    ("module", "cap", "unit"), [(driver, "MOST_SWEEPS", "sweeps"), (pipeline, "MOST_ROUNDS", "rounds")]
)
def test_the_summary_says_when_a_cap_is_reached(monkeypatch, module, cap, unit):
    assert not shapeopt.optimize(cluttered(), verify=False).report.hints
    monkeypatch.setattr(module, cap, 0)
    assert f"rewriting stopped after 0 {unit}" in shapeopt.as_text(shapeopt.optimize(cluttered(), verify=False).report)
