"""Verify a result, and find the rewrite at fault if it is wrong."""

import bisect
import gc
from dataclasses import replace
from pathlib import Path

from shapeopt import pipeline
from shapeopt.api import validity
from shapeopt.api.options import Options, Progress
from shapeopt.errors import CannotVerify
from shapeopt.formats.model import Model
from shapeopt.report.data import Blame
from shapeopt.report.labels import node_names
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.verification import Verification
from shapeopt.runtime.verify import Verifier


class Examiner:
    def __init__(self, reference: Model, path: Path | None, options: Options, progress: Progress) -> None:
        """The original starts to run now, beside the rewriting."""
        self._reference, self._options, self._task = reference, options, "verifying"
        settings = options.part(VerifySettings)
        self._verifier = Verifier(reference, settings, path, lambda step: progress(f"{self._task}: {step}"))
        self._verifier.start()

    def check(self, result: Model, path: Path | None = None) -> Verification:
        fault = validity.introduced_fault(self._reference, result)
        return Verification(f"onnx's checker refuses it: {fault}") if fault else self._verifier.check(result, path)

    def blame(self) -> Blame | None:
        """The first firing after which the result is wrong. None if it is wrong with no rewrite at all."""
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
        self._task = "trying without the rule at fault" if limit is None else f"bisecting at rewrite {limit:,}"
        gc.collect()  # the last attempt's arena
        return bool(self.check(pipeline.rewrite(self._reference, options, limit).model).mismatch)
