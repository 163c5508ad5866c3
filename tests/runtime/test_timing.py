from unittest.mock import Mock

import pytest
from runtime.checking import model

from shapeopt.errors import BadInput, CannotVerify
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Profile, kernels_in
from shapeopt.runtime.timing import Effort, _samples, benchmark, estimate, operator_times

FIRST = "g (float[B, T, 8] x) => (float[B, T, 8] y) { t = Exp(x)  y = Softmax(t) }"


def timed(*texts, **settings):
    (found,) = benchmark([(model(text), None) for text in texts], VerifySettings(**settings), Effort(0, is_gate=True))
    return found


@pytest.mark.recent_runtime
def test_two_models_are_timed_in_turn():
    found = timed(FIRST, FIRST.replace("Exp", "Sin"))
    assert (found.provider, found.feed) == ("cpu", {"x": [1, 128, 8]})
    assert [set(timing.operators) for timing in found.timings] == [{"Exp", "Softmax"}, {"Sin", "Softmax"}]
    assert [(timing.runs, timing.providers) for timing in found.timings] == [(15, {"cpu": 2})] * 2
    assert found.speedup.value == pytest.approx(
        found.timings[0].milliseconds.value / found.timings[1].milliseconds.value
    )


def test_one_model_has_no_speedup():
    found = timed(FIRST, test_shapes={"x": (3, 2, 8)})
    assert (found.feed, found.speedup) == ({"x": [3, 2, 8]}, None)


def test_the_interval_is_students_on_logarithms():
    found = estimate([1, 2, 4, 8, 16])
    assert (found.low, found.value, found.high) == pytest.approx((1.026, 4, 15.59), rel=1e-3)


def test_neither_the_first_run_nor_one_stall_changes_the_time_of_an_operator():
    events = []
    for run, exp in enumerate([9000, 500, 8000, 500]):
        start = run * 100_000
        events.append({"name": "model_run", "ts": start, "dur": 50_000})
        for operator, took in [("Exp", exp), ("Add", 1000), ("Add", 1000), ("Loop", 7000)]:
            events.append({"name": "node_kernel_time", "ts": start, "dur": took, "args": {"op_name": operator}})
    assert list(operator_times(kernels_in(events)).items()) == [("Add", 2.0), ("Exp", 0.5)]


def test_models_that_cannot_be_timed_say_why():
    with pytest.raises(BadInput, match="input 'x' is gone"):
        timed(FIRST, FIRST.replace("x)", "z)"))
    with pytest.raises(CannotVerify, match="--custom-ops"):
        timed(FIRST.replace("Exp", "trt.Plugin"))


def test_a_result_with_fixed_sizes_is_timed_at_them():
    assert timed(FIRST, FIRST.replace("B, T", "2, 5")).feed == {"x": [2, 5, 8]}


@pytest.mark.parametrize(("load", "run", "sessions", "runs"), [(0.1, 0.01, 5, 5), (1.2, 0.01, 2, 6), (1, 10, 1, 3)])
def test_slow_models_get_fewer_sessions_and_runs(load, run, sessions, runs):
    stopwatch = Mock(interleaved=Mock(side_effect=lambda _, __, least_runs: [[run] * least_runs]))
    (samples,) = _samples(stopwatch, ["model"], [Profile(load, [run], [], {})], Effort(seconds=3))
    assert (stopwatch.interleaved.call_count, sum(map(len, samples))) == (sessions, runs)
