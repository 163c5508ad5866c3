import pytest
from api.models import cluttered

import shapeopt
from shapeopt.runtime import timing
from shapeopt.runtime.benchmark import Benchmark, Estimate


@pytest.mark.parametrize(
    ("met", "missed", "message"),
    [
        ({"max_nodes": 2}, {"max_nodes": 1}, "has 2 nodes, over --max-nodes 1"),
        ({"max_rank": 3}, {"max_rank": 2}, "has rank 3, over --max-rank 2"),
        ({"forbid_ops": ["Transpose"]}, {"forbid_ops": ["Cos", "Sin"]}, "still has Sin, which"),
        ({}, {"fail_if_changed": True}, r"can still be optimized \(4 nodes to 2\)"),
    ],
)
def test_a_result_over_a_budget_is_not_written(tmp_path, met, missed, message):
    output = tmp_path / "out.onnx"
    with pytest.raises(shapeopt.CheckFailed, match=message):
        shapeopt.optimize(cluttered(), output, verify=False, **missed)
    assert list(tmp_path.iterdir()) == []
    shapeopt.optimize(cluttered(), output, verify=False, **met)
    assert list(tmp_path.iterdir()) == [output]


def test_fail_if_changed_passes_an_optimized_model_and_writes_nothing(tmp_path):
    model = shapeopt.optimize(cluttered(), verify=False).model
    assert shapeopt.optimize(model, tmp_path / "out.onnx", fail_if_changed=True).report.status == "unchanged"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("speedup", "error"),
    [
        (Estimate(0.5, 0.4, 0.6), "the result takes 2.00 times as long on cpu, over --max-slowdown 1.1"),
        (Estimate(0.8, 0.6, 1.0), None),
        (Estimate(2.0, 1.9, 2.1), None),
    ],
)
def test_only_a_sure_slowdown_fails(monkeypatch, speedup, error):
    monkeypatch.setattr(timing, "benchmark", lambda *_, **__: [Benchmark("cpu", {}, [], speedup)])
    assert shapeopt.try_optimize(cluttered(), verify=False, max_slowdown=1.1).report.error == error
