"""Verify a result, and find the rewrite at fault if it is wrong."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shapeopt import pipeline
from shapeopt.api import validity
from shapeopt.api.options import Options
from shapeopt.errors import CannotVerify
from shapeopt.formats.model import Model
from shapeopt.report.data import Blame
from shapeopt.report.measure import node_names
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.verification import Verification
from shapeopt.runtime.verify import Verifier


class Judge:
    def __init__(self, reference: Model, path: Path | None, options: Options, progress: Callable[[str], None]) -> None:
        self._reference, self._options, self._progress = reference, options, progress
        self._verifier = Verifier(reference, options.part(VerifySettings), path, lambda step: self._step(step))
        self._step = progress

    def check(self, result: Model, path: Path | None = None) -> Verification:
        verification = self._verifier.check(result, path)
        if not verification.mismatch and (fault := validity.introduced_fault(self._reference, result)):
            return replace(verification, mismatch=f"onnx's checker refuses it: {fault}")
        return verification

    def blame(self) -> Blame | None:
        """The first firing after which the result is wrong. None if it is wrong with no rewrite at all."""
        self._step = lambda _: None
        firings = pipeline.rewrite(self._reference, self._options).trace.firings
        try:
            number = bisect.bisect_left(range(len(firings)), True, key=lambda n: self._is_wrong(self._options, n))
            if number == 0:
                return None
            culprit = firings[number - 1]
            skipping = replace(self._options, skip=(*self._options.skip, culprit.rule))
            return Blame(number, culprit.rule, node_names(culprit.origins), not self._is_wrong(skipping, None))
        except CannotVerify:  # the mismatch stands, though its cause stays unknown
            return None

    def _is_wrong(self, options: Options, limit: int | None) -> bool:
        self._progress("bisecting: " + ("without the rule" if limit is None else f"after {limit:,} rewrites"))
        return bool(self.check(pipeline.rewrite(self._reference, options, limit).model).mismatch)
