"""What to tell the user when a model does not run."""

import re

from shapeopt.errors import CannotVerify
from shapeopt.runtime.session import Refused
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.versions import RUNTIME

TOO_OLD = re.compile(r"Unsupported model IR version|Opset \d+ is under development")


def cannot_run(refusal: Refused, settings: VerifySettings, model: str = "the original") -> CannotVerify:
    return CannotVerify(f"{model} does not run: {str(refusal).rstrip('.')}{_advice(refusal, settings)}")


def _advice(refusal: Refused, settings: VerifySettings) -> str:
    reason = str(refusal)
    if "Available memory" in reason or "too large" in reason:
        return f"; a run is limited to {settings.max_memory:g} GiB: give a smaller --test-shape, or more --max-memory"
    if TOO_OLD.search(reason):
        return f"; {RUNTIME} is too old for it: upgrade that, or optimize with --no-verify"
    if unknown_operator(refusal):
        return "; give its library with --custom-ops"
    if "Could not find an implementation" in reason:
        return "; choose a --provider that has this kernel"
    if "while running" not in reason:
        return ""
    if settings.input_data:
        return "; check --input-data"
    return "; say what it accepts with --test-shape, --input-range or --input-data"


_UNKNOWN = re.compile(r"([\w.]*):(\S+)\(-?\d+\) is not a registered function/op|No Op registered for (\S+) with")


def unknown_operator(refusal: Refused) -> str | None:
    """The operator that onnxruntime says it does not have."""
    found = _UNKNOWN.search(str(refusal))
    return found and ".".join(filter(None, found.groups()))
