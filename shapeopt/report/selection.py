"""The rules and the nodes that a request is about."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from shapeopt.errors import BadInput
from shapeopt.ir.uop import Origin
from shapeopt.report.request import Request
from shapeopt.rewrite.registry import RULES


class Selection:
    def __init__(self, request: Request) -> None:
        self._node_patterns = request.only_nodes
        self._rules = set() if request.only_rules else set(RULES)
        for pattern in request.only_rules:
            found = {name for name, rule in RULES.items() if _any_match((name, rule.stage), [pattern])}
            if not found:
                raise BadInput(f"--rule: no rule or stage matches {pattern!r}")
            self._rules |= found

    def has_rule(self, name: str) -> bool:
        return name in self._rules

    def has_any(self, origins: Iterable[Origin]) -> bool:
        return self.has_name(origin.name for origin in origins)

    def has_name(self, names: Iterable[str]) -> bool:
        return not self._node_patterns or _any_match(map(str, names), self._node_patterns)


def _any_match(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(pattern in name or fnmatchcase(name, pattern) for name in names for pattern in patterns)
