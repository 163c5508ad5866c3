"""Weights that are also inputs."""

import onnx
import pytest
from helpers import parse, rand

import shapeopt

LAYER = "g (float[N, 4] x) => (float[N, 4] y) { p = MatMul(x, w)  q = Add(p, b)  y = Mul(q, gain) }"
NO_LAYER = "g (float[4, 4] x) => (float[4, 4] y) { p = Mul(x, w)  q = Add(p, b)  y = Mul(q, gain) }"
ALL = ["w", "b", "gain"]


def listing(names, text=LAYER):
    weights = {"w": rand(4, 4), "b": rand(4), "gain": rand(4, seed=1)}
    model = parse(text, **weights)
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, weights[name].shape) for name in names)
    return model


def inputs(result):
    return [value.name for value in result.model.graph.input]


def test_an_exporters_list_is_frozen_and_the_summary_says_so():
    result = shapeopt.optimize(model := listing(ALL))
    assert inputs(result) == ["x"] and result.report.status == "optimized" and result.report.verification.feeds
    assert "all 3 weights" in result.report.hints[0] and "--no-freeze-initializers" in result.report.hints[0]
    assert shapeopt.verify(model, result.model).feeds


@pytest.mark.parametrize(
    ("names", "text", "options"),
    [
        (["gain"], LAYER, {}),
        (["w", "b"], LAYER, {}),
        (ALL, NO_LAYER, {}),
        (ALL, LAYER, {"freeze_initializers": False}),
        (ALL, LAYER, {"input_data": {"x": rand(2, 4), "gain": rand(4)}}),
        (ALL, LAYER, {"input_ranges": {"gain": (0, 1)}}),
    ],
)
def test_defaults_that_someone_chose_stay(names, text, options):
    assert inputs(shapeopt.optimize(listing(names, text), verify=False, **options)) == ["x", *names]


def test_a_candidate_may_keep_them():
    assert shapeopt.verify(listing(ALL), listing(ALL)).feeds
