"""Which way the conditions of If nodes went."""

from collections.abc import Iterable, Sequence

from shapeopt.runtime.session import Values


def taken(conditions: Iterable[str], runs: Sequence[Values]) -> set[tuple[str, bool]]:
    return {(name, bool(value)) for name in conditions for outputs in runs for value in set(outputs[name].flat)}
