"""`rules`: the registry, as plain data."""

import shapeopt.pipeline  # noqa: F401 (importing the passes registers their rules)
from shapeopt.report.data import RuleInfo
from shapeopt.rewrite.registry import RULES
from shapeopt.rewrite.stages import ORDER


def rules() -> list[RuleInfo]:
    """Every rule, in the order of the stages."""
    ordered = sorted(RULES.values(), key=lambda rule: ORDER.index(rule.stage))
    return [RuleInfo(rule.name, rule.stage, rule.exact, rule.doc) for rule in ordered]
