"""Hold results against the original: by onnx's checker, and by running both."""

from pathlib import Path

from shapeopt.api import validity
from shapeopt.api.options import Options, Progress
from shapeopt.errors import CannotVerify
from shapeopt.formats.model import Model
from shapeopt.runtime.refusals import TOO_OLD
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.versions import RUNTIME
from shapeopt.verification.judging.candidate import CandidateTimedOut
from shapeopt.verification.outcome import Verification
from shapeopt.verification.verifier import Verifier


class ResultChecker:
    def __init__(self, reference: Model, path: Path | None, options: Options, progress: Progress) -> None:
        """The original starts to run now, beside the rewriting."""
        self._reference, self._seconds = reference, options.max_run_seconds
        self._verifier = Verifier(reference, options.part(VerifySettings), path, progress)
        self._verifier.start()

    def check(self, result: Model, path: Path | None = None) -> Verification:
        if fault := validity.introduced_fault(self._reference, result):
            return Verification(f"onnx's checker refuses it: {fault}")
        try:
            return conclusive(self._verifier.check(result, path))
        except CandidateTimedOut:
            return Verification(f"it runs past --max-run-seconds {self._seconds:g}, and the original does not")


def conclusive(verification: Verification) -> Verification:
    """A result that is newer than the runtime is not wrong for that."""
    if too_old := TOO_OLD.search(verification.mismatch):
        raise CannotVerify(f"{RUNTIME} runs the original, but is too old for the result: {too_old[0]}")
    return verification
