"""Get the original to run: cut out what onnxruntime cannot load, and find feeds that it accepts."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from onnx import GraphProto, ValueInfoProto

from shapeopt.errors import CannotVerify
from shapeopt.runtime import edits
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds import given
from shapeopt.runtime.feeds.runner import Progress, running
from shapeopt.runtime.feeds.search import Attempt, FeedSearch
from shapeopt.runtime.inputs import inputs_of
from shapeopt.runtime.refusals import cannot_run, unknown_operator
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.comparing import probes
from shapeopt.verification.comparing.parts import Parts
from shapeopt.verification.cutting import cut
from shapeopt.verification.cutting.stand_ins import stand_ins
from shapeopt.verification.excuses import decisions
from shapeopt.verification.excuses.reference import Reference
from shapeopt.verification.original import branches
from shapeopt.verification.original.better_feeds import with_better_feeds


@dataclass(frozen=True)
class Baseline:
    whole: Dataflow
    """The original before anything was cut."""
    runnable: Runnable
    engine: Engine
    settings: VerifySettings
    trials: list[Attempt]
    foreign: Sequence[cut.CutNode]
    """The nodes that were cut out."""
    stand_ins: dict[str, ValueInfoProto]
    _references: dict[Hashable, Reference] = field(default_factory=dict)

    def reference(self, inner: Sequence[str]) -> Reference:
        """The original's outputs, and the tensors `inner`."""
        if (key := (tuple(inner),)) not in self._references:
            reference = Reference(
                self.runnable.probing(inner), [t.feed for t in self.trials], self.settings, self.engine
            )
            # In the search, feeds that were not kept drew random numbers too.
            if not inner and not any(map(edits.is_random, self.runnable.flow.nodes)):
                marked = reference.parts.marked
                reference.known[self.engine] = [marked.labelled(trial.outputs) for trial in self.trials]
            self._references[key] = reference
        return self._references[key]

    def pinned_reference(self, inner: Sequence[str], held: Sequence[str], spared: frozenset[str]) -> Reference:
        if (key := (tuple(inner), tuple(held), spared)) not in self._references:
            self._references[key] = decisions.pinned_reference(self.reference(inner), held, spared)
        return self._references[key]

    @cached_property
    def outputs(self) -> dict[str, str]:
        """The name of each of the model's own outputs, by its label."""
        return {label: label[len("output '") : -1] for label in self.runnable.watched if label.startswith("output")}

    @cached_property
    def blind(self) -> list[str]:
        """The outputs that could hide a fault."""
        names = (name for name in self.runnable.watched.values() if name in self.trials[0].outputs)
        varying = (name for name in names if name in self.runnable.flow.varying)
        ordinary = [trial for trial in self.trials if not trial.delicate]
        return [name for name in varying if probes.is_blind([trial.outputs[name] for trial in ordinary])]

    @cached_property
    def unreached(self) -> list[tuple[str, GraphProto]]:
        return branches.unreached(self.whole, [trial.outputs for trial in self.trials])


def establish(
    original: Runnable, engine: Engine, settings: VerifySettings, progress: Progress = lambda _: None
) -> Baseline:
    """Raises CannotVerify if the original does not run, and BadInput if `settings` do not fit it."""
    feeds = given.read_feeds(settings, inputs_of(original.model.proto))
    unknown: set[str] = set()
    free = False  # whether outputs of unknown shape are searched for, or taken to be like an operand
    while True:
        original = cut.opened(original, unknown)
        foreign = cut.foreign(original, unknown)
        fed = stand_ins(original, foreign, settings.test_shapes, free=free)
        runnable = cut.cut(original, foreign, fed)
        try:
            trials = _trials(runnable, feeds, engine, settings, progress)
            return Baseline(original.flow, runnable, engine, settings, trials, foreign, fed)
        except Refused as refusal:
            operator = unknown_operator(refusal) or cut.unknown_in_functions(runnable, engine, settings)
            if operator and operator not in unknown:
                unknown.add(operator)
            elif foreign and not operator and not free:
                free = True
            elif foreign and not operator:
                model = f"the original, with stand-ins for {', '.join(sorted(unknown))} (see --custom-ops),"
                raise CannotVerify(_lacking(foreign) + str(cannot_run(refusal, settings, model))) from None
            else:
                raise cannot_run(refusal, settings) from None


def _lacking(foreign: Sequence[cut.CutNode]) -> str:
    missing = cut.missing_operators(foreign)
    return f"onnxruntime has no operator {', '.join(missing)}, so it cannot load the model; " * bool(missing)


def _trials(
    runnable: Runnable, feeds: Sequence[Values], engine: Engine, settings: VerifySettings, progress: Progress
) -> list[Attempt]:
    parts = Parts(runnable)
    watching, conditions = branches.watched(parts.marked)
    with running(watching, engine, settings, progress) as runner:
        search = FeedSearch(runner, settings)
        if feeds:
            return [search.complete(feed) for feed in feeds]
        return with_better_feeds(search.generate(conditions), runner, parts, settings.input_ranges)
