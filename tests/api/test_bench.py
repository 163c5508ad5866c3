"""Advice and `--bench`, with a clock that the tests set."""

import onnx
import pytest
from api.models import cluttered, saved
from helpers import parse

import shapeopt
from shapeopt.api import advice
from shapeopt.api.command_lines import command_line
from shapeopt.api.source import read
from shapeopt.runtime import isolation, timing
from shapeopt.runtime.benchmark import Benchmark, Estimate, Timing
from shapeopt.runtime.session import Engine, Refused
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Stopwatch


@pytest.fixture
def advise(tmp_path, monkeypatch):
    """A run takes a second for each node, and two more if a size is free."""

    def clock(_, paths, *__):
        return [[len(onnx.load(p).graph.node) + 2 * timing.free_axes(read(p))] for p in paths]

    def steps(model, seconds=100, **options):
        path = saved(model, tmp_path / "m.onnx")
        settings = shapeopt.Options(**options)
        feed = timing.timed_feed(timing.Runnable.of(read(path), path), Engine(), settings.part(VerifySettings))
        stopwatch = Stopwatch(Engine(), VerifySettings(), 0, feed)
        found = advice.advise(read(path), "my m.onnx", settings, seconds, lambda _: None, stopwatch, path)
        return {step.name: step for step in found}

    monkeypatch.setattr(Stopwatch, "interleaved", clock)
    monkeypatch.setattr(advice._Climb, "_in_worker", lambda _, function, *arguments: function(*arguments))
    return steps


def test_each_step_builds_on_those_that_helped(advise):
    steps = advise(cluttered(), test_shapes={"x": (2, 3, 20)})
    assert steps.pop("--deploy").speedup is None
    assert {name: (step.outcome, step.speedup) for name, step in steps.items()} == {
        "optimize": ("faster", 6 / 4),
        "fixed sizes": ("faster", 6 / 2),
        "--contrib": ("no faster", None),
    }
    assert steps["fixed sizes"].command == "shapeopt optimize 'my m.onnx' --test-shape x:2,3,20 --input-shape x:2,3,20"


def test_a_cache_is_not_fixed_and_weights_among_the_inputs_are_frozen(advise):
    model = parse(
        "g (float[N, 2] past, float[2] w) => (float[N, 2] y) <float[2] w = {1, 1}> { s = Sin(past)  y = Mul(s, w) }"
    )
    steps = advise(model)
    assert "fixed sizes" not in steps
    assert (steps["optimize"].speedup, steps["--freeze-initializers"].speedup) == (None, 4 / 3)


def test_nothing_starts_once_the_time_is_up(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "call", None)
    climb = advice._Climb(None, tmp_path, {}, tmp_path, seconds=0)
    assert climb.attempt({}) == ("out of time", None)


def test_a_step_that_fails_is_not_called_slow(advise, monkeypatch):
    def refuse(*_):
        raise Refused

    monkeypatch.setattr(Stopwatch, "interleaved", refuse)
    assert advise(cluttered())["optimize"].outcome == "failed"


def test_commands_can_be_pasted():
    options = {"providers": ["CUDAExecutionProvider"], "input_data": ["a b.npz", {"x": 1}], "contrib": True}
    line = command_line("bench", ["-m.onnx"], options | {"input_ranges": {"$x": (0, 255)}})
    assert line == "shapeopt bench ./-m.onnx --provider cuda --input-data 'a b.npz' --contrib --input-range '$x:0,255'"


@pytest.mark.parametrize(
    ("options", "free_axes"),
    [({"dims": {"batch": 2}}, 1), ({"dims": {"batch": 2}, "max_slowdown": 2}, 0), ({"outputs": ["product"]}, 1)],
)
def test_bench_counts_the_gain_of_fixed_sizes_but_a_budget_does_not(monkeypatch, options, free_axes):
    def timed(models, *_):
        assert timing.free_axes(models[0][0]) == free_axes
        assert len({model.proto.graph.output[0].name for model, _ in models}) == 1
        return [Benchmark("cpu", {}, [], Estimate(0.9, 0.8, 1))]

    monkeypatch.setattr(timing, "benchmark", timed)
    report = shapeopt.optimize(cluttered(), bench=True, verify=False, **options).report
    assert shapeopt.as_text(report).endswith("speedup on cpu: 0.900x (0.800 to 1.00) at no inputs")


def test_a_model_that_cannot_be_timed_is_still_written(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { a = Identity(x)  y = trt.Plugin(a) }", domains=("trt",))
    report = shapeopt.optimize(model, tmp_path / "out.onnx", bench=True, verify=False).report
    assert report.output
    assert report.hints[0].startswith("--bench timed nothing, since the model does not run")


def test_the_summary_ends_with_the_command_that_times_it(tmp_path, monkeypatch):
    def last_line(output, **options):
        report = shapeopt.optimize(saved(cluttered(), tmp_path / "m.onnx").name, output, verify=False, **options).report
        return shapeopt.as_text(report).splitlines()[-1].removeprefix("to measure the speedup")

    monkeypatch.chdir(tmp_path)
    assert last_line("o.onnx", test_shapes={"x": (2, 3, 20)}) == ": shapeopt bench m.onnx o.onnx --test-shape x:2,3,20"
    assert last_line("m.onnx") == last_line("o.onnx", outputs=["product"]) == ", optimize with --bench"


@pytest.mark.parametrize(("given", "tokens", "guessed"), [({}, 1, ["ids", "past"]), ({"ids": (1, 5)}, 5, ["past"])])
def test_a_decoder_is_timed_at_a_step_and_guesses_are_called_so(monkeypatch, given, tokens, guessed):
    def benchmark(_, settings, *__):
        assert settings.test_shapes["ids"] == (1, tokens)
        return [Benchmark("cpu", {}, [Timing(Estimate(1, 1, 1), 9, {}, {})], None)]

    model = parse("g (int64[B, N] ids, float[B, P, 2] past) => (float[B, P, 2] y) { y = Sin(past) }")
    monkeypatch.setattr(timing, "benchmark", benchmark)
    (found,) = shapeopt.bench(model, test_shapes=given)
    assert found.guessed_inputs == guessed
    assert "These sizes are guesses" in shapeopt.as_text(found)
    assert not shapeopt.bench(model, test_shapes={"ids": (1, tokens), "past": (1, 9, 2)})[0].guessed_inputs
