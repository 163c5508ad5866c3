"""Where a run's picks come from: the clock, a choices file, or neither."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from shapeopt.api.backoff import Plan
from shapeopt.api.options import Options, Progress
from shapeopt.formats.model import Model
from shapeopt.pipeline import Rewritten
from shapeopt.report.data import Report, Tuning
from shapeopt.report.wording import counted, some
from shapeopt.rewrite.cost import cost
from shapeopt.runtime.inputs import inputs_of
from shapeopt.tuning import decisions
from shapeopt.tuning.decisions import Decisions

LARGE_SHARE = 0.25
LARGE_COST = 5e7  # some milliseconds


def decide(model: Model, path: Path | None, options: Options, report: Report, progress: Progress) -> Decisions | None:
    if options.tune:
        from shapeopt.api.tune import Tuner

        if options.choices is not None:
            decisions.check_writable(Path(options.choices))
        tuner = Tuner(model, path, options, progress)
        decided, report.tuning = tuner.decide(), tuner.found
        return decided
    if options.choices is None:
        return None
    decided = decisions.read(Path(options.choices))
    report.tuning = Tuning(decided.machine, decided.shapes, replayed=True)
    return decided


def plan(model: Model, options: Options, decided: Decisions | None) -> Plan:
    """The keys hold sizes, so the picks bring their size profile along."""
    if not decided or not decided.picks:
        return Plan(options)
    fitting = (spec.name for spec in inputs_of(model.proto) if spec.accepts(tuple(decided.shapes.get(spec.name, ()))))
    shapes = {name: decided.shapes[name] for name in fitting if name in decided.shapes}
    return Plan(replace(options, test_shapes={**options.test_shapes, **shapes}), picks=decided.picks)


def store(options: Options, decided: Decisions | None) -> None:
    if decided and options.tune and options.choices is not None:
        decisions.write(Path(options.choices), decided)


def describe(report: Report, rewritten: Rewritten, picks: Mapping[str, str]) -> Iterator[str]:
    """Count the picks that were taken, and give hints."""
    choices = rewritten.choices
    if not report.tuning:
        untried = [choice for choice in choices.values() if choice.for_clock]
        at_stake = sum(map(cost, {root for choice in untried for root in choice.roots}))
        whole = max(sum(cost(u) for graph in rewritten.after.nested() for u in graph.order), at_stake)
        if at_stake >= max(LARGE_COST, LARGE_SHARE * whole):
            rules = some(list(dict.fromkeys(choice.rule for choice in untried)))
            yield f"--tune has other spellings to time for about {at_stake / whole:.0%} of the work: {rules}"
        return
    taken = [choices[key] for key, name in picks.items() if key in choices and choices[key].picked == name]
    report.tuning.changed = sum(choice.picked != choice.default for choice in taken)
    # One pick can take away the site of another, so a few may go unused.
    if report.tuning.replayed and (unused := len(picks) - len(taken)) > len(taken) and not report.left_out:
        yield (
            f"{counted(unused, 'pick')} of {len(picks):,} in the choices file found no site: "
            "it was written for another model, other flags or another version"
        )
