import runpy
from pathlib import Path

import onnx
import pytest

import shapeopt

SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.mark.parametrize(
    ("name", "rule", "operators"),
    [
        ("shapes", "move_views", ["Mul", "Tanh"]),
        ("reduce", "split_reduction", ["Reshape", "ReduceMean", "Reshape", "ReduceMean"]),
        ("pool", "recognize_max_pool", ["MaxPool"]),
    ],
)
def test_each_sample_shows_its_technique(name, rule, operators):
    path = SAMPLES / f"{name}.onnx"
    assert onnx.load(path) == runpy.run_path(str(SAMPLES / "make.py"))["sample"](name)
    result = shapeopt.optimize(path)
    assert rule in result.report.rules and len(result.report.verification.feeds) > 1
    assert [node.op_type for node in result.model.graph.node] == operators
