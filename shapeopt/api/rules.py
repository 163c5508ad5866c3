"""`rules`: the registry, as plain data."""

import shapeopt.pipeline  # noqa: F401 (importing the passes registers their rules)
from shapeopt.report.data import RuleInfo
from shapeopt.rewrite.registry import RULES


def rules() -> list[RuleInfo]:
    """Every rule, stage by stage."""
    stages = list(dict.fromkeys(rule.stage for rule in RULES.values()))
    ordered = sorted(RULES.values(), key=lambda rule: stages.index(rule.stage))
    return [RuleInfo(rule.name, rule.stage, rule.exact, rule.doc) for rule in ordered]
