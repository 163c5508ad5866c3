"""Where a run's picks come from: the clock, a choices file, or neither. Those of `--deploy` are the pipeline's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from shapeopt import pipeline
from shapeopt.api.backoff import Plan
from shapeopt.api.options import Options, Progress
from shapeopt.formats.model import Model
from shapeopt.report.data import Report, Tuning
from shapeopt.report.wording import counted, some
from shapeopt.rewrite.choices import Choice
from shapeopt.rewrite.cost import cost
from shapeopt.runtime.inputs import inputs_of
from shapeopt.tuning import choices_file

LARGE_SHARE = 0.25
LARGE_COST = 5e7  # some milliseconds


class Choices:
    def __init__(self, model: Model, path: Path | None, options: Options, report: Report, progress: Progress) -> None:
        self._model, self._options = model, options
        self._file = None if options.choices is None else Path(options.choices)
        self._tuner = self._decided = None
        if options.tune:
            from shapeopt.api.tune import Tuner

            if self._file:
                choices_file.check_writable(self._file)
            self._tuner = Tuner(model, path, options, progress)
            self._decided, report.tuning = self._tuner.decide(), self._tuner.found
        elif self._file:
            self._decided = choices_file.read(self._file)
            report.tuning = Tuning(self._decided.machine, self._decided.shapes, replayed=True)

    @property
    def plan(self) -> Plan:
        """The keys and the defaults depend on sizes, so the decisions bring their size profile along."""
        if not self._decided:
            return Plan(self._options)
        shapes, inputs = self._decided.shapes, inputs_of(self._model.proto)
        fitting = {s.name: shapes[s.name] for s in inputs if s.name in shapes and s.accepts(tuple(shapes[s.name]))}
        options = replace(self._options, deploy=False, test_shapes={**self._options.test_shapes, **fitting})
        return Plan(options, picks=self._decided.picks or None)

    def hold_after(self, backed_off: Plan, result: Model) -> bool:
        """Whether the picks still gain without what was left out. If not, they give way to those of `--deploy`."""
        if not (self._tuner and self._decided and backed_off.picks):
            return True
        options = replace(backed_off.options, test_shapes=self._options.test_shapes)
        decided, self._decided = self._decided, self._tuner.confirm(self._decided, options, backed_off.left_out, result)
        return self._decided is decided

    def store(self) -> None:
        if self._tuner and self._decided and self._file:
            choices_file.write(self._file, self._decided)


def describe(report: Report, rewritten: pipeline.Rewritten, picks: Mapping[str, str] | None) -> Iterator[str]:
    """Count the picks that were taken, and give hints."""
    choices, report.deployment = rewritten.choices, rewritten.deployment
    if rewritten.was_final:
        yield "--deploy or --tune wrote this model, so it is left as it is; optimize the original instead"
        return
    if not report.tuning:
        if not report.deployment:
            known = _at_stake("--deploy has faster spellings", [c for c in choices.values() if c.for_deploy], rewritten)
            untried = [choice for choice in choices.values() if choice.for_clock]
            yield from filter(None, [known or _at_stake("--tune has other spellings to time", untried, rewritten)])
        return
    picks = picks or {}
    taken = [choices[key] for key, name in picks.items() if key in choices and choices[key].picked == name]
    report.tuning.changed = sum(choice.picked != choice.default for choice in taken)
    # One pick can take away the site of another, so a few may go unused.
    if report.tuning.replayed and (unused := len(picks) - len(taken)) > len(taken) and not report.left_out:
        yield (
            f"{counted(unused, 'pick')} of {len(picks):,} in the choices file found no site: "
            "it was written for another model, other flags or another version"
        )


def _at_stake(offer: str, choices: list[Choice], rewritten: pipeline.Rewritten) -> str | None:
    at_stake = sum(map(cost, {root for choice in choices for root in choice.roots}))
    whole = max(sum(cost(u) for graph in rewritten.after.nested() for u in graph.order), at_stake)
    if at_stake < max(LARGE_COST, LARGE_SHARE * whole):
        return None
    return f"{offer} for about {at_stake / whole:.0%} of the work: {some(list(dict.fromkeys(c.rule for c in choices)))}"
