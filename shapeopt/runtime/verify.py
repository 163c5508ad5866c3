"""Does a candidate compute what the original does? Nothing here relies on how the candidate was made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from onnx import NodeProto

from shapeopt.errors import CannotVerify
from shapeopt.formats.model import Model
from shapeopt.runtime import baseline, cut, decisions, empties, given, isolation, prepare, probes, providers
from shapeopt.runtime.compare import Difference
from shapeopt.runtime.inputs import shapes_of
from shapeopt.runtime.interface import interface_change
from shapeopt.runtime.reference import Reference
from shapeopt.runtime.rig import Result, Rig
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.tolerance import Tolerances
from shapeopt.runtime.verification import Coverage, Verification


@dataclass
class _Findings:
    placement: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Verifier:
    """Keeps the feeds and the original's results, so that a further `check` runs only the candidate."""

    def __init__(
        self,
        original: Model,
        settings: VerifySettings,
        original_path: Path | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        given.check_options(settings)
        isolation.warm_up()
        self._original, self._settings, self._progress = Rig.of(original, original_path), settings, progress
        self._providers = providers.find_all(settings.providers)
        self._home = Engine(self._providers[0])
        self._references: dict[tuple[str, ...], Reference] = {}

    def check(self, candidate: Model, path: Path | None = None) -> Verification:
        """`path`, if given, holds the candidate already. Raises CannotVerify or BadInput."""
        if change := interface_change(self._original.model.proto, candidate.proto):
            return Verification(mismatch=change)
        base, rig = self._baseline, prepare.like(Rig.of(candidate, path), self._original)
        try:
            rig = cut.cut(rig, cut.twins(base.foreign, rig), base.foreign, base.stand_ins)
        except cut.Changed as changed:
            return Verification(mismatch=str(changed))
        inner = probes.inner_tensors(base.rig.flow, rig.flow, base.blind)
        findings, largest = _Findings(notes=self._caveats()), 0.0
        for engine in (Engine(provider, optimized) for provider in self._providers for optimized in (False, True)):
            self._progress(f"running the result ({engine})")
            # Watching a tensor would stop onnxruntime from fusing it away.
            difference = self._difference(rig, [] if engine.optimized else inner, engine, findings)
            largest = max(largest, difference.error)
            if difference.fault:
                break
        feeds = [shapes_of(trial.feed) for trial in base.trials]
        notes = list(dict.fromkeys(findings.notes))
        return Verification(difference.fault, feeds, largest, findings.placement, self._coverage(inner), notes)

    @cached_property
    def _baseline(self) -> baseline.Baseline:
        self._progress("running the original")
        return baseline.establish(prepare.like(self._original, self._original), self._home, self._settings)

    def _difference(self, rig: Rig, inner: Sequence[str], engine: Engine, findings: _Findings) -> Difference:
        reference, probed = self._reference(inner), rig.probing(inner)
        runs = probed.run(engine, self._settings, reference.feeds)
        if not engine.optimized:
            findings.placement[providers.short_name(engine.provider)] = runs.placement
            providers.require_work(engine.provider, runs.placement)
        refusals = [result for result in runs.results if isinstance(result, Refused)]
        if len(refusals) == len(runs.results) and isinstance(refusal := reference.results(engine)[0], Refused):
            if not engine.optimized:
                raise CannotVerify(f"the original does not run ({engine}): {refusal}")
            findings.notes.append(f"neither model runs ({engine}): {refusal}")
            return Difference()
        shared = decisions.shared(self._baseline.rig.flow, rig.flow)
        difference = self._judge(reference, rig, runs.results, engine, findings, allow_noise=not shared)
        if not (difference.fault and shared):
            return difference
        held = self._pinned_reference(inner, shared)
        results = decisions.pinned(probed, shared, held.feeds[0]).run(engine, self._settings, held.feeds).results
        findings.notes.append(f"both models were fed the original's {len(shared)} discrete results")
        # A feed that the whole candidate refuses stays refused.
        results = [whole if isinstance(whole, Refused) else part for whole, part in zip(runs.results, results)]
        return self._judge(held, rig, results, engine, findings, allow_noise=True)

    def _judge(
        self,
        reference: Reference,
        rig: Rig,
        results: Sequence[Result],
        engine: Engine,
        findings: _Findings,
        *,
        allow_noise: bool,
    ) -> Difference:
        """The first fault in `results`, or else their largest error."""
        largest = 0.0
        for index, result in enumerate(results):
            difference = reference.difference(index, result, engine, allow_noise=allow_noise)
            feed = _summary(self._baseline.trials[index].feed)
            if difference.fault and not empties.exempt(self._reference([]), rig.flow, index):
                return Difference(f"{difference.fault} ({engine}; {feed})", largest)
            if difference.fault:
                findings.notes.append(f"the models may differ on empty tensors, and do for {feed}")
            largest = max(largest, difference.error)
        return Difference(error=largest)

    def _reference(self, inner: Sequence[str]) -> Reference:
        if (key := tuple(inner)) not in self._references:
            base = self._baseline
            reference = Reference(base.rig.probing(inner), [t.feed for t in base.trials], self._settings, self._home)
            # In the search, feeds that were refused drew random numbers too.
            if not inner and not any(map(prepare.is_random, base.rig.flow.nodes)):
                reference.known[self._home] = [base.rig.labelled(trial.outputs) for trial in base.trials]
            self._references[key] = reference
        return self._references[key]

    def _pinned_reference(self, inner: Sequence[str], shared: Sequence[NodeProto]) -> Reference:
        if (key := (*inner, "", *(node.output[0] for node in shared))) not in self._references:
            self._references[key] = decisions.pinned_reference(self._reference(inner), shared)
        return self._references[key]

    def _coverage(self, inner: Sequence[str]) -> Coverage:
        base, nodes = self._baseline, len(self._original.flow.nodes)
        skipped = len(base.foreign) + sum(base.unreached.values())
        return Coverage(nodes, nodes - skipped, sorted(set(map(cut.operator_name, base.foreign))), len(inner))

    def _caveats(self) -> list[str]:
        notes = []
        if unreached := list(self._baseline.unreached):
            notes.append(
                f"no feed reached the {unreached[0]}" + f" and {len(unreached) - 1} more" * (len(unreached) > 1)
            )
        if self._providers == [providers.CPU] and Tolerances(self._original.flow, self._settings).narrow:
            notes.append("float16 was checked on the CPU only, which often computes it wider and so hides an overflow")
        return notes


def _summary(feed: Values) -> str:
    shown = [f"{name}{shape}".replace(" ", "") for name, shape in shapes_of(feed).items()]
    return " ".join(shown[:3]) + " ..." * (len(shown) > 3) or "no inputs"
