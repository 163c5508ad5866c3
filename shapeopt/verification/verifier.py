"""Does a candidate compute what the original does? Nothing here relies on how the candidate was made."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shapeopt.errors import CannotVerify, ShapeoptError
from shapeopt.formats.domains import operator_name
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.runtime import edits, providers, versions
from shapeopt.runtime.feeds import given
from shapeopt.runtime.inputs import shapes_of
from shapeopt.runtime.interface import interface_change
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.comparing.drift import severity
from shapeopt.verification.comparing.tolerance import Tolerances
from shapeopt.verification.cutting import cut
from shapeopt.verification.judging import evidence
from shapeopt.verification.judging.candidate import CandidateCheck
from shapeopt.verification.original.baseline import Baseline, establish
from shapeopt.verification.outcome import Coverage, Verification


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
        self._original, self._settings, self._progress = Runnable.of(original, original_path), settings, progress
        self._providers = providers.find_all(settings.providers)
        self._outcome: Baseline | ShapeoptError | None = None
        self._lock, self._is_awaited = threading.Lock(), False

    def start(self) -> None:
        """Run the original in the background, while the caller makes the candidate. `check` reports any error."""
        threading.Thread(target=self._run_original, daemon=True).start()

    def check(self, candidate: Model, path: Path | None = None) -> Verification:
        """`path`, if given, holds the candidate already. Raises CannotVerify or BadInput."""
        if change := interface_change(self._original.model.proto, candidate.proto):
            return Verification(mismatch=change)
        self._progress("running the original")
        self._is_awaited = True
        if isinstance(base := self._run_original(), ShapeoptError):
            raise base
        runnable = edits.like(Runnable.of(candidate, path), self._original)
        try:
            runnable = cut.cut(runnable, base.foreign, base.stand_ins)
        except cut.Changed as changed:
            return Verification(mismatch=str(changed))
        check, largest = CandidateCheck(base, runnable), 0.0
        for engine in (Engine(provider, optimized) for provider in self._providers for optimized in (False, True)):
            self._progress(f"running the result ({engine})")
            difference = check.difference(engine)
            if engine.optimized and not difference.fault:  # as it will be run
                difference = replace(difference, fault=check.new_fallback(engine))
            largest = max(largest, difference.error)
            if difference.fault:
                break
        mismatch = difference.fault or check.damped_fault()
        unknown = {} if mismatch else evidence.unexercised(base, base.reference(check.inner), check.agreed)
        advice = "check --input-data" if self._settings.input_data else "give real inputs with --input-data"
        if unknown and unknown.keys() == base.outputs.keys():
            raise CannotVerify(f"no feed proves anything, since {next(iter(unknown.values()))}: {advice}")
        doubts = [
            why for k, why in unknown.items() if evidence.recipe(base.runnable, k) != evidence.recipe(runnable, k)
        ]
        if difference.fault and difference.is_vague:
            doubts = [f"a rounding changes the original's own result as much as the models differ, where {mismatch}"]
        notes = [*self._caveats(base), *check.notes, *(f"{why}: {advice}" for why in unknown.values())]
        return Verification(
            mismatch=mismatch,
            feeds=[shapes_of(trial.feed) for trial in base.trials],
            largest_error=largest,
            providers=check.placement,
            coverage=self._coverage(base, check, [base.outputs[label] for label in unknown]),
            notes=list(dict.fromkeys(notes)),
            decisions_pinned=check.has_pinned,
            end_to_end=max(check.drifts, key=severity, default=None),
            doubt=f"{doubts[0]}: {advice}" if doubts else "",
        )

    def _run_original(self) -> Baseline | ShapeoptError:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = self._establish()
                except ShapeoptError as error:
                    self._outcome = error
            return self._outcome

    def _establish(self) -> Baseline:
        """The CPU gives the reference, unless it lacks a kernel that the first provider has."""
        runnable = edits.like(self._original, self._original)
        if self._providers[0] != providers.CPU:
            with suppress(CannotVerify):
                return establish(runnable, Engine(), self._settings, self._tell)
        return establish(runnable, Engine(self._providers[0]), self._settings, self._tell)

    def _tell(self, step: str) -> None:
        """Until the caller waits for the original, it has its own progress to show."""
        if self._is_awaited:
            self._progress(step)

    def _coverage(self, base: Baseline, check: CandidateCheck, unexercised: list[str]) -> Coverage:
        skipped = [node for _, branch in base.unreached for node in all_nodes(branch)]
        nodes = len(base.whole.nodes)
        run = nodes - len({id(node) for node in (*skipped, *(each.node for each in base.foreign))})
        operators = sorted({operator_name(each.node) for each in base.foreign})
        return Coverage(nodes, run, operators, len(check.inner), cut.missing_operators(base.foreign), unexercised)

    def _caveats(self, base: Baseline) -> list[str]:
        notes = list(evidence.caveats(base))
        if self._providers != [providers.CPU] and not versions.TELLS_PLACEMENT:
            notes.append(f"{versions.RUNTIME} does not tell which nodes a provider left to the CPU")
        if base.unreached:
            (first, _), *others = base.unreached
            notes.append(f"no feed reached the {first}" + (f", or {len(others)} other branches" if others else ""))
        if self._providers == [providers.CPU] and Tolerances(self._original.flow, self._settings).narrow:
            notes.append("float16 was checked on the CPU only, which often computes it wider and so hides an overflow")
        return notes
