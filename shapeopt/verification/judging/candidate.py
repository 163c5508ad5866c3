"""Hold one candidate against the original, engine by engine."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from shapeopt.errors import CannotVerify
from shapeopt.runtime import providers
from shapeopt.runtime.inputs import summary
from shapeopt.runtime.isolation import TimedOut
from shapeopt.runtime.runnable import Result, Runnable
from shapeopt.runtime.session import Engine, Refused
from shapeopt.verification.comparing import probes
from shapeopt.verification.comparing.compare import MOST_NOISE, Difference
from shapeopt.verification.comparing.drift import drifts
from shapeopt.verification.comparing.exercised import is_telling
from shapeopt.verification.comparing.parts import Part
from shapeopt.verification.excuses import decisions, empties
from shapeopt.verification.excuses.reference import LEADING, Reference
from shapeopt.verification.judging import damped, fallbacks
from shapeopt.verification.original.baseline import Baseline
from shapeopt.verification.outcome import Drift

_STANDS_OUT = 4
_UNBINDING = "the models differ on an empty tensor, where the original's result is not binding"
_SOME_NOISE = 1e-3  # more may come of a flipped decision, and pinning that is stricter than excusing it


class CandidateTimedOut(TimedOut):
    """The original ends in time on the same engine, so the candidate is the cause."""


class _Attempt(NamedTuple):
    """One run of the candidate on all the reference's feeds."""

    reference: Reference
    candidate: Runnable
    results: Sequence[Result]
    engine: Engine


class CandidateCheck:
    def __init__(self, base: Baseline, candidate: Runnable) -> None:
        self._base, self._candidate = base, candidate
        self._grounds = decisions.grounds(base.runnable.flow, candidate.flow)
        self._decided = decisions.decided(base.runnable.flow)
        coarse = decisions.coarse_grounds(base.runnable.flow, candidate.flow)
        self.inner = probes.inner_tensors(base.runnable.flow, candidate.flow, base.blind, coarse)
        self.placement: dict[str, dict[str, int]] = {}
        self.notes: list[str] = []
        self.drifts: list[Drift] = []
        self.has_pinned = False
        self.agreed: set[Part] = set()
        """What has passed a comparison that a wrong model would have failed."""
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
        self._measure_drifts(reference, runs.results, engine)
        # A flipped decision can excuse only what follows from it.
        decided = {label for label, name in reference.runnable.watched.items() if name in self._decided}
        attempt = _Attempt(reference, probed, runs.results, engine)
        if (
            plain := self._judged(attempt, reference.runnable.watched.keys() - decided, MOST_NOISE)
        ).fault or not decided:
            return plain
        difference = self._judged(attempt, decided, _SOME_NOISE if self._grounds else MOST_NOISE)
        if difference.fault and self._grounds:
            difference = self._with_decisions_pinned(inner, engine)
        if difference.fault and self._name_operands():
            closer = self._with_decisions_pinned(inner, engine)
            difference = difference if closer.fault else closer
        return replace(difference, error=max(plain.error, difference.error))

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
        labels = self._base.outputs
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
        spared = decisions.bystanders(self._grounds, self._base.runnable.flow, self._candidate.flow)
        reference = self._base.pinned_reference(inner, self._grounds, spared)
        return reference, decisions.pinned(self._candidate.probing(inner), self._grounds, reference.feeds[0], spared)

    def _located(self, fault: str, engine: Engine, index: int) -> str:
        return f"{fault} ({engine}; {summary(self._base.trials[index].feed)})"

    def _with_decisions_pinned(self, inner: Sequence[str], engine: Engine) -> Difference:
        reference, runnable = self._pinned(inner)
        attempt = _Attempt(
            reference, runnable, runnable.run(engine, reference.settings, reference.feeds).results, engine
        )
        difference = self._judged(attempt, reference.runnable.watched, MOST_NOISE)
        if not difference.fault:
            self.has_pinned = True
            self.notes.append(
                "a rounding flipped a discrete result, so both models decided from the original's numbers"
            )
        return difference

    def _judged(self, attempt: _Attempt, labels: Collection[str], noise: float) -> Difference:
        """The first fault at `labels`, or else their largest error. The fault is vague if no feed could tell."""
        reference, _, results, engine = attempt
        largest, passed, chaotic = 0.0, set[Part](), dict[Part, str]()
        for index, (want, result) in enumerate(zip(reference.results(reference.home), results)):
            if isinstance(result, Refused) and not self._may_refuse(attempt, index):
                return Difference(self._located(f"the model fails where the original runs: {result}", engine, index))
            if isinstance(result, Refused) or isinstance(want, Refused):
                continue
            unwritten = cache(partial(empties.unwritten, reference, index))
            is_leading = index < LEADING and not (index and empties.has_empty(reference.feeds[index]))
            for part in (part for part in reference.parts.within(want) if part.label in labels):
                difference = reference.difference(index, part, result, engine, noise)
                if not difference.fault:
                    passed |= {part} if is_leading else set()
                    largest = max(largest, self._accept(attempt, index, part, difference))
                elif part.label in unwritten():
                    self.notes.append(_UNBINDING)
                elif noise == MOST_NOISE and reference.is_as_chaotic(index, part, result):
                    self._set_aside(index, part)
                    chaotic |= {part: self._located(difference.fault, engine, index)} if is_leading else {}
                else:
                    return Difference(self._located(difference.fault, engine, index))
        # A feed can make a tensor chaotic, but one of the leading feeds must tell something of it.
        fault = next((fault for part, fault in chaotic.items() if part not in passed), "")
        return Difference(fault, largest, is_vague=bool(fault))

    def _accept(self, attempt: _Attempt, index: int, part: Part, difference: Difference) -> float:
        """Returns the error, unless the comparison tells nothing."""
        reference, _, _, engine = attempt
        if difference.is_vague:
            self._set_aside(index, part)
            return 0.0
        if part not in self.agreed and is_telling(part.values(reference.at_home(index))):
            self.agreed.add(part)
        if not engine.optimized:
            self._errors[index] = max(self._errors[index], difference.error)
        if reference.strays(index, part, engine):
            self.notes.append(f"the original's own result changes ({engine}), and the model's changes with it")
        return difference.error

    def _set_aside(self, index: int, part: Part) -> None:
        if part.label in self._base.runnable.watched:
            self.notes.append(
                f"feed {index + 1} tells nothing of {part.label}: there, a rounding upsets the original too"
            )

    def _may_refuse(self, attempt: _Attempt, index: int) -> bool:
        reference, candidate, _, engine = attempt
        if isinstance(reference.results(engine)[index], Refused):
            return True
        if empties.may_refuse(reference, candidate, index):
            self.notes.append(_UNBINDING)
        elif self._only_provider_refuses_empty(reference, engine, index):
            feed, provider = summary(self._base.trials[index].feed), providers.short_name(engine.provider)
            self.notes.append(f"{provider} refuses the model on an empty feed that it takes on the CPU ({feed})")
        else:
            return False
        return True

    def _only_provider_refuses_empty(self, reference: Reference, engine: Engine, index: int) -> bool:
        """Many kernels outside the CPU's take no empty tensor. The CPU must then show that the model is right."""
        if engine.provider == providers.CPU or not empties.has_empty(reference.feeds[index]):
            return False
        whole, cpu = self._base.reference([]).alone(index), Engine()
        (result,) = self._candidate.run(cpu, whole.settings, whole.feeds).results
        return not isinstance(result, Refused) and not whole.fault(0, result, cpu, MOST_NOISE)

    def new_fallback(self, engine: Engine) -> str:
        return fallbacks.new_fallback(self._base.runnable, self._candidate, engine, self._base.settings)


def _all_refused(results: Sequence[Result]) -> bool:
    return all(isinstance(result, Refused) for result in results)
