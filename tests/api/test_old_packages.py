"""A model that is too new for what is installed gets a clear status."""

import onnx
import pytest
from api.models import cluttered
from helpers import parse

import shapeopt
from shapeopt import pipeline
from shapeopt.api.source import read
from shapeopt.formats import elements


@pytest.mark.parametrize("field", ["ir_version", "opset"])
def test_a_runtime_that_is_too_old(field):
    model = cluttered()
    if field == "opset":
        model.opset_import[0].version = 99
    else:
        model.ir_version = 99
    report = shapeopt.try_optimize(model).report
    assert (report.exit_status, "upgrade that, or optimize with --no-verify" in report.error) == (3, True)
    assert shapeopt.optimize(model, verify=False).report.after.nodes == 2


def test_a_result_that_is_newer_than_the_runtime(monkeypatch):
    newer = cluttered()
    newer.opset_import[0].version = 99
    with pytest.raises(shapeopt.CannotVerify, match="too old for the result"):
        shapeopt.verify(cluttered(), newer)
    monkeypatch.setattr(pipeline, "at_opset", lambda *_: read(newer))  # as an onnx that is ahead of the runtime does
    report = shapeopt.try_optimize(cluttered(), opset=99).report
    assert (report.exit_status, "too old for the result" in report.error) == (3, True)


@pytest.mark.parametrize(("old", "new"), [(99, 17), (99, 98), (17, 99)])
def test_an_opset_that_onnx_does_not_know_is_not_converted(old, new):
    model = cluttered()
    model.opset_import[0].version = old
    with pytest.raises(shapeopt.BadInput, match=r"knows opsets up to \d+, not 99"):
        shapeopt.optimize(model, opset=new, verify=False)
    assert shapeopt.optimize(model, opset=old, verify=False).report.after.nodes == 2


def test_a_type_that_onnx_cannot_hold(monkeypatch):
    monkeypatch.delitem(elements.DTYPES, onnx.TensorProto.BFLOAT16, raising=False)
    model = parse("g (float[2] x) => (float[2] y) { t = Cast<to = 16>(x)  y = Cast<to = 1>(t) }")
    report = shapeopt.try_optimize(model).report
    assert (report.exit_status, "element type bfloat16, for which onnx" in report.error) == (2, True)
