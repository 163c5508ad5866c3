"""The real timer decides, between alternatives so far apart that no noise can swap them."""

import json

import onnx
import pytest
from helpers import parse, rand
from shapeopt_cli.main import run as main

import shapeopt
from shapeopt.api import choices
from shapeopt.ir.ops import Op
from shapeopt.rewrite import stages
from shapeopt.rewrite.registry import RULES, Alternative
from shapeopt.rewrite.target import TARGETS, Target
from shapeopt.runtime.benchmark import Estimate
from shapeopt.tuning.trials import TrialRunner

LAYER = "g (float[N, 512] x) => (float[N, 512] y) { a = MatMul(x, w)  r = Relu(a)  n = Neg(r)  y = Tanh(n) }"
TOY = {"target": "toy", "test_shapes": {"x": (16, 512)}, "threads": 1, "tune_seconds": 600}


@pytest.fixture
def toy(monkeypatch):
    """A target whose default spelling of a product does it sixteen times over."""
    monkeypatch.setattr(stages.lower, "regional", list(stages.lower.regional))

    class Toy(Target):
        name = "toy"
        default, other = 16, 1

    def repeated(u, times):
        x, w = u.src
        product = u.arena.make(Op.MATMUL, (x.reshape((1, *x.shape)).expand((times, *x.shape)), w))
        return {u: product.reduce("Max", [0]).reshape(u.shape)}

    @stages.lower.regional_rule(Op.MATMUL, target=Toy)
    def repeat(u, users):
        """The same product, several times."""
        yield Alternative(lambda: repeated(u, Toy.default), "default")
        yield Alternative(lambda: repeated(u, Toy.other), "other", keeps_promise=False)

    yield Toy
    del RULES["repeat"], TARGETS["toy"]


@pytest.fixture
def model():
    return parse(LAYER, w=rand(512, 512))


def is_repeated(model):
    return any(node.op_type == "Expand" for node in model.graph.node)


def test_the_clock_finds_the_faster_alternative_and_its_file_replays_to_the_same_bytes(toy, model, tmp_path):
    file, steps = tmp_path / "choices.json", []
    report = shapeopt.optimize(model, tmp_path / "a.onnx", tune=True, choices=file, progress=steps.append, **TOY).report
    assert not is_repeated(onnx.load(tmp_path / "a.onnx")) and report.verification
    assert report.tuning.speedup.low > 1 and (report.tuning.changed, report.tuning.feed) == (1, {"x": [16, 512]})
    assert "do not quantize or convert" in shapeopt.as_text(report) and any("trial 2" in step for step in steps)
    ((site,), (stored,)) = report.tuning.sites, json.loads(file.read_text())["picks"].items()
    assert (site.key, site.picked) == stored and {each.name for each in site.alternatives} == {"unchanged", "other"}

    replayed = shapeopt.optimize(model, tmp_path / "b.onnx", target="toy", choices=file, verify=False).report
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert (replayed.tuning.trials, replayed.tuning.changed, replayed.hints) == (0, 1, [])
    assert replayed.tuning.machine == report.tuning.machine and "onnxruntime" in replayed.tuning.machine.runtime


def test_a_slower_alternative_is_timed_and_left(toy, model):
    toy.default, toy.other = 1, 16
    report = shapeopt.inspect(model, tune=True, **TOY)
    (site,) = report.tuning.sites
    other = next(each for each in site.alternatives if each.name == "other")
    assert other.milliseconds > 2 * other.milliseconds_without and site.picked != "other"
    assert "Sites that were timed" in shapeopt.as_text(report)


def test_with_no_time_the_result_is_the_untuned_one(toy, model):
    result = shapeopt.optimize(model, tune=True, verify=False, **TOY | {"tune_seconds": 1e-9})
    assert result.model == shapeopt.optimize(model, verify=False, **TOY).model
    assert "ran out" in shapeopt.as_text(result.report) and "quantize" not in shapeopt.as_text(result.report)


@pytest.mark.parametrize("rows", [1, 50000])
def test_a_file_without_picks_keeps_the_sizes_that_the_defaults_depend_on(tmp_path, rows):
    model, file = parse("g (float[N, 8] x) => (float[N, 8] y) { y = Elu(x) }"), tmp_path / "c.json"
    flags = {"choices": file, "verify": False}
    tuned = shapeopt.optimize(model, tune=True, tune_seconds=1e-9, test_shapes={"x": (rows, 8)}, **flags).model
    stored = json.loads(file.read_text())
    assert (stored["shapes"], stored["picks"]) == ({"x": [rows, 8]}, {})
    assert shapeopt.optimize(model, **flags).model == tuned
    assert (len(tuned.graph.node) == 1) == (rows == 1)


def test_a_model_that_does_not_run_cannot_be_tuned_unless_it_has_no_choices(toy):
    unknown = parse(LAYER.replace("Neg", "my.Unknown"), domains=["my"], w=rand(512, 512))
    with pytest.raises(shapeopt.CannotVerify, match="Unknown"):
        shapeopt.optimize(unknown, tune=True, verify=False, **TOY)
    assert shapeopt.optimize(unknown, tune=True, verify=False, skip="repeat", **TOY).report.tuning.trials == 0


def test_an_untuned_run_says_when_there_is_much_to_try(toy, model, monkeypatch):
    assert shapeopt.inspect(model, **TOY).hints == []
    monkeypatch.setattr(choices, "LARGE_COST", 0)
    toy.default = 1
    (hint,) = shapeopt.inspect(model, **TOY).hints
    assert hint.startswith("--tune has") and hint.endswith("repeat")


def choices_file(path, **changes):
    machine = {"processor": "p", "runtime": "r", "provider": "cpu", "threads": 0}
    path.write_text(json.dumps({"shapeopt_choices": 1, "machine": machine, "shapes": {}, "picks": {}} | changes))
    return path


def test_sites_that_a_file_lacks_take_their_default(toy, model, tmp_path):
    file = choices_file(tmp_path / "c.json", picks={"repeat: elsewhere": "other"}, shapes={"x": [1, 2, 3], "z": [1]})
    result = shapeopt.optimize(model, target="toy", choices=file, verify=False)
    assert is_repeated(result.model) and result.report.tuning.changed == 0
    assert "found no site" in result.report.hints[0]


@pytest.fixture
def wrong_rule(toy):
    @stages.lower.regional_rule(Op.NEG, target=toy, must_pay=False)
    def wrong(u, users):
        """Not true."""
        yield {u: u.src[0]}

    yield
    del RULES["wrong"]


def test_picks_survive_backing_off(wrong_rule, model, tmp_path):
    key = "repeat: MatMul(float32[16, 512], float32[512, 512]) -> float32[16, 512]"
    file = choices_file(tmp_path / "c.json", picks={key: "unchanged"}, shapes={"x": [16, 512]})
    result = shapeopt.optimize(model, target="toy", choices=file)
    assert [each.rule for each in result.report.left_out] == ["wrong"] and not is_repeated(result.model)


@pytest.mark.parametrize("still_gains", [True, False])
def test_after_backing_off_the_picks_must_win_again(wrong_rule, model, tmp_path, monkeypatch, still_gains):
    """Here the races are fixed."""
    verdicts = [Estimate(9, 8, 10), Estimate(3, 2, 4) if still_gains else None]
    monkeypatch.setattr(TrialRunner, "race", lambda *_: verdicts.pop(0))
    result = shapeopt.optimize(model, tune=True, choices=tmp_path / "c.json", **TOY)
    assert not verdicts and [each.rule for each in result.report.left_out] == ["wrong"]
    assert result.report.tuning.speedup == (Estimate(3, 2, 4) if still_gains else None)
    assert is_repeated(result.model) != still_gains == bool(json.loads((tmp_path / "c.json").read_text())["picks"])


@pytest.fixture
def complaint(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx")
    onnx.save(model, "n.onnx")

    def complained(flags):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert main(["optimize", "m.onnx", *flags.split()]) == 2
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return capsys.readouterr().err

    return complained


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shapeopt_choices": 2}, "has version 2"),
        ({"picks": {"a": 1}}, "is damaged"),
        ({"picks": []}, "is damaged"),
        ({"shapes": {"x": [-1, 512]}}, "is damaged"),
        ({"machine": None}, "is damaged"),
    ],
)
def test_a_bad_choices_file_is_refused(complaint, tmp_path, changes, cause):
    choices_file(tmp_path / "c.json", **changes)
    assert cause in complaint("--choices c.json")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--choices missing.json", "cannot be read"),
        ("--choices .", "is not a choices file"),
        ("--choices n.onnx", "is not a choices file"),
        ("--tune --choices m.onnx", "is not a choices file"),
        ("--tune --choices nowhere/c.json", "cannot be written"),
        ("--tune --choices m.opt.onnx", "given as --choices"),
        ("--choices c.json -o c.json", "given as --choices"),
        ("--choices c.json --report c.json", "given as --choices"),
        ("n.onnx --out-dir out --tune --choices c.json", "one model"),
    ],
)
def test_no_file_is_lost_to_a_choices_file_or_the_reverse(complaint, tmp_path, flags, cause):
    choices_file(tmp_path / "c.json")
    assert cause in complaint(flags)
