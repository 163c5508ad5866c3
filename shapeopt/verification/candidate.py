"""Hold one candidate against the original, engine by engine."""

from collections import defaultdict
from collections.abc import Sequence

from shapeopt.errors import CannotVerify
from shapeopt.runtime import providers
from shapeopt.runtime.inputs import summary
from shapeopt.runtime.isolation import TimedOut
from shapeopt.runtime.runnable import Result, Runnable
from shapeopt.runtime.session import Engine, Refused
from shapeopt.verification import damped, decisions, empties, probes
from shapeopt.verification.baseline import Baseline
from shapeopt.verification.compare import MOST_NOISE, Difference
from shapeopt.verification.drift import drifts
from shapeopt.verification.outcome import Drift
from shapeopt.verification.reference import Reference

_STANDS_OUT = 4
_SOME_NOISE = 1e-3  # more may come of a flipped decision, and pinning that is stricter than excusing it


class CandidateTimedOut(TimedOut):
    """The original ends in time on the same engine, so the candidate is the cause."""


class CandidateCheck:
    def __init__(self, base: Baseline, candidate: Runnable) -> None:
        self._base, self._candidate = base, candidate
        self._grounds = decisions.grounds(base.runnable.flow, candidate.flow)
        decided = decisions.coarse_grounds(base.runnable.flow, candidate.flow)
        self.inner = probes.inner_tensors(base.runnable.flow, candidate.flow, base.blind, decided)
        self.placement: dict[str, dict[str, int]] = {}
        self.notes: list[str] = []
        self.drifts: list[Drift] = []
        self.has_pinned = False
        self._errors: dict[int, float] = defaultdict(float)  # the largest on each feed, with optimizations off

    def difference(self, engine: Engine) -> Difference:
        inner = [] if engine.optimized else self.inner  # watching a tensor would stop onnxruntime from fusing it
        reference, probed = self._base.reference(inner), self._candidate.probing(inner)
        try:
            runs = probed.run(engine, reference.settings, reference.feeds)
        except TimedOut as error:
            reference.results(engine)  # raises if the original is as slow
            raise CandidateTimedOut(str(error)) from error
        if not engine.optimized:
            self.placement[providers.short_name(engine.provider)] = runs.placement
            providers.require_work(engine.provider, runs.placement)
        if _all_refused(runs.results) and _all_refused(reference.results(engine)):
            if not engine.optimized:
                raise CannotVerify(f"the original does not run ({engine}): {reference.results(engine)[0]}")
            self.notes.append(f"neither model runs ({engine}): {reference.results(engine)[0]}")
            return Difference()
        difference = self._first_fault(reference, runs.results, engine, _SOME_NOISE if self._grounds else MOST_NOISE)
        self._measure_drifts(reference, runs.results, engine)
        if difference.fault and self._grounds:
            difference = self._with_decisions_pinned(inner, runs.results, engine)
        if difference.fault and self._name_operands():
            closer = self._with_decisions_pinned(inner, runs.results, engine)
            return difference if closer.fault else closer
        return difference

    def damped_fault(self) -> str:
        """Look inside models whose results are within the tolerance."""
        index = int(self._errors[1] > _STANDS_OUT * self._errors[0])  # the second feed is larger, so it costs more
        reference, runnable, settings = self._base.reference([]).alone(index), self._candidate, self._base.settings
        if settings.rtol is not None or settings.atol is not None:
            return ""
        names = damped.changed_weights(reference.runnable.flow, runnable.flow)
        if self._errors[index]:
            names += [
                name for name in damped.places(reference.runnable.flow, runnable.flow) if name not in self._grounds
            ]
        try:
            names = damped.suspects(reference, runnable, names)
            if names and self._grounds:
                held, runnable = self._pinned([])
                reference = held.alone(index)
                names = damped.suspects(reference, runnable, names)
        except Refused as refusal:
            self.notes.append(f"faults that the outputs damp were not sought: {refusal}")
            return ""
        fault = damped.fault(reference, runnable, names)
        return fault and self._located(fault, reference.home, index)

    def _measure_drifts(self, reference: Reference, results: Sequence[Result], engine: Engine) -> None:
        """From the original on the same engine, if it was run there. Empty feeds may leave memory unwritten."""
        labels = {
            label: label[len("output '") : -1] for label in self._base.runnable.watched if label.startswith("output")
        }
        wanted = reference.results(engine if engine in reference.known else reference.home)
        for feed, want, got in zip(reference.feeds, wanted, results):
            if not (isinstance(want, Refused) or isinstance(got, Refused) or empties.has_empty(feed)):
                self.drifts += drifts(*({labels[k]: side[k] for k in labels if k in side} for side in (want, got)))

    def _name_operands(self) -> bool:
        """Pin each decision at its very operands from now on, if that is not so yet."""
        if named := decisions.with_operands_named(self._candidate, self._base.runnable.flow):
            self._candidate, self._grounds = named, decisions.grounds(self._base.runnable.flow, named.flow)
        return named is not None

    def _pinned(self, inner: Sequence[str]) -> tuple[Reference, Runnable]:
        reference = self._base.pinned_reference(inner, self._grounds)
        return reference, decisions.pinned(self._candidate.probing(inner), self._grounds, reference.feeds[0])

    def _located(self, fault: str, engine: Engine, index: int) -> str:
        return f"{fault} ({engine}; {summary(self._base.trials[index].feed)})"

    def _with_decisions_pinned(self, inner: Sequence[str], free: Sequence[Result], engine: Engine) -> Difference:
        reference, runnable = self._pinned(inner)
        pinned = runnable.run(engine, reference.settings, reference.feeds).results
        results = [whole if isinstance(whole, Refused) else part for whole, part in zip(free, pinned, strict=True)]
        difference = self._first_fault(reference, results, engine, MOST_NOISE)
        if not difference.fault:
            self.has_pinned = True
            self.notes.append(
                "a rounding flipped a discrete result, so both models decided from the original's numbers"
            )
        return difference

    def _first_fault(self, reference: Reference, results: Sequence[Result], engine: Engine, noise: float) -> Difference:
        """The first fault in `results`, or else their largest error."""
        largest = 0.0
        for index, result in enumerate(results):
            difference = reference.difference(index, result, engine, noise)
            may_be_chaotic = noise == MOST_NOISE and not isinstance(result, Refused)
            if not difference.fault:
                largest = max(largest, difference.error)
                if not engine.optimized:
                    self._errors[index] = max(self._errors[index], difference.error)
                if reference.strays(index, engine):
                    self.notes.append(f"the original's own result changes ({engine}), and the model's changes with it")
            elif empties.exempt(self._base.reference([]), self._candidate, index):
                self.notes.append("the models differ on an empty tensor, where the original's result is not binding")
            elif isinstance(result, Refused) and self._only_provider_refuses_empty(reference, engine, index):
                feed, provider = summary(self._base.trials[index].feed), providers.short_name(engine.provider)
                self.notes.append(f"{provider} refuses the model on an empty feed that it takes on the CPU ({feed})")
            elif may_be_chaotic and reference.is_chaotic(index) and (index or _second_tells(reference)):
                self.notes.append(f"feed {index + 1} tells nothing: a rounding of it changes the original's own result")
            else:
                return Difference(self._located(difference.fault, engine, index), largest)
        return Difference(error=largest)

    def _only_provider_refuses_empty(self, reference: Reference, engine: Engine, index: int) -> bool:
        """Many kernels outside the CPU's take no empty tensor. The CPU must then show that the model is right."""
        if engine.provider == providers.CPU or not empties.has_empty(reference.feeds[index]):
            return False
        whole, cpu = self._base.reference([]).alone(index), Engine()
        (result,) = self._candidate.run(cpu, whole.settings, whole.feeds).results
        return not isinstance(result, Refused) and not whole.difference(0, result, cpu, MOST_NOISE).fault

    def new_fallback(self, engine: Engine) -> str:
        """A node that falls back costs two copies, and keeps the run from being captured as a CUDA graph."""
        provider = providers.short_name(engine.provider)
        if engine.provider == providers.CPU or not (count := self._on_cpu(self._candidate, engine)):
            return ""
        if self._on_cpu(self._base.runnable, engine) != 0:
            return ""
        return (
            f"{count:,} of its nodes would fall back to the CPU, and {provider} runs all of the original's ({engine})"
        )

    def _on_cpu(self, runnable: Runnable, engine: Engine) -> int | None:
        """How many nodes fall back. None if it does not load."""
        placement = runnable.run(engine, self._base.settings, []).placement
        return placement.get("cpu", 0) if placement else None


def _second_tells(reference: Reference) -> bool:
    """A feed can make a model chaotic, but one of the first two must tell something."""
    feeds = reference.feeds
    return len(feeds) > 1 and not empties.has_empty(feeds[1]) and not reference.is_chaotic(1)


def _all_refused(results: Sequence[Result]) -> bool:
    return all(isinstance(result, Refused) for result in results)
