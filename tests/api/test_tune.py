"""Timing is replaced by a stand-in that says which model is faster: tests are never timed."""

from types import SimpleNamespace

import pytest
from helpers import parse

import shapeopt
from shapeopt.api import tune
from shapeopt.runtime.benchmark import Estimate

TALL = "g (float[16384, 3] x) => (float[1, 3] y) <int64[1] axes = {0}> { y = ReduceSum(x, axes) }"


@pytest.mark.parametrize(
    ("without", "is_split"),
    [(Estimate(1.5, 1.4, 1.6), False), (Estimate(1.1, 0.9, 1.3), True), (Estimate(0.5, 0.4, 0.6), True)],
)
def test_a_rule_is_left_out_only_if_that_is_surely_faster(monkeypatch, without, is_split):
    monkeypatch.setattr(tune, "benchmark", lambda *_, **__: [SimpleNamespace(speedup=without)])
    result = shapeopt.optimize(parse(TALL), tune=True)
    assert (len(result.model.graph.node) > 1) == is_split
    assert any("--skip split_reduction" in hint for hint in result.report.hints) != is_split


def test_tuning_stops_when_its_time_is_up():
    report = shapeopt.optimize(parse(TALL), tune=True, tune_seconds=1e-9, verify=False).report
    assert report.hints == ["--tune-seconds ran out before these were tried: split_reduction"]
