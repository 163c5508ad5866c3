"""A model that is too new for what is installed gets a clear status."""

import onnx
import pytest
from api.models import cluttered
from helpers import parse

import shapeopt
from shapeopt.formats import elements


@pytest.mark.parametrize("field", ["ir_version", "opset"])
def test_a_runtime_that_is_too_old(field):
    model = cluttered()
    if field == "opset":
        model.opset_import[0].version = 99
    else:
        model.ir_version = 99
    report = shapeopt.try_optimize(model).report
    assert (report.exit_status, "upgrade that, or pass --no-verify" in report.error) == (3, True)
    assert shapeopt.optimize(model, verify=False).report.after.nodes == 2


def test_a_type_that_onnx_cannot_hold(monkeypatch):
    monkeypatch.delitem(elements.DTYPES, onnx.TensorProto.BFLOAT16, raising=False)
    model = parse("g (float[2] x) => (float[2] y) { t = Cast<to = 16>(x)  y = Cast<to = 1>(t) }")
    report = shapeopt.try_optimize(model).report
    assert (report.exit_status, "element type bfloat16, for which onnx" in report.error) == (2, True)
