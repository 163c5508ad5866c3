"""A table of cases for each family of rules: each rule has one that fires it, and a look-alike that does not."""

import numpy as np
import pytest
from passes.building import portable

from shapeopt.rewrite.registry import RULES

EXTREMES = [{"x": np.array([np.nan, np.inf, -np.inf, -7, -0.5, 0, 0.5, 7], np.float32)}]


def fires(rule, inputs, body, ops, **options):
    return pytest.param((rule, inputs, body, options, ops.split(), None), id=rule)


def stays(rule, inputs, body, reason="", **options):
    """`reason` is part of the refusal that the rule states."""
    return pytest.param((rule, inputs, body, options, None, reason), id=f"not_{rule}")


def table(*cases):
    """The test of these cases."""

    @pytest.mark.parametrize("case", cases)
    def test(case):
        rule, inputs, body, options, ops, reason = case
        assert rule in RULES, f"there is no rule {rule!r}"
        result = portable(inputs, body, **options)
        if ops is None:
            assert rule not in result.fired, result.ops
            assert reason in result.refusals.get(rule, ""), result.refusals
        else:
            assert (rule in result.fired, result.ops) == (True, ops), (result.ops, result.fired, result.refusals)

    return test
