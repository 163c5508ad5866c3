"""Why a model does not run, and what to tell the user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from shapeopt.errors import CannotVerify
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.versions import RUNTIME

TOO_OLD = re.compile(r"Unsupported model IR version|Opset \d+ is under development")
_LOG_PREFIX = re.compile(r"\x1b\[[\d;]*m|\d{4}-\d\d-\d\d [\d:.]+ \[[A-Z]:onnxruntime[^\]]*\]")
_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|Non-zero status code returned |Status Message: "
    r"|\S+\.(?:cc|h|cpp|cu):\d+ (?:[^\n]*?onnxruntime::[^\n]*?\)(?: const)?(?: \[with .*?\])? (?=[^\s&*,)>])|\S+ )"
    r"|^.*? ERROR_CODE: \d+, ERROR_MESSAGE: "  # onnxruntime-web's
)


class Refused(Exception):
    """onnxruntime would not load a model or run a feed. The message is its reason, on one line."""


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise Refused(plain(str(error))) from None


def plain(message: str) -> str:
    return " ".join(_BOILERPLATE.sub("", _LOG_PREFIX.sub("", message)).split())


def cannot_run(refusal: Refused, settings: VerifySettings, model: str = "the original") -> CannotVerify:
    return CannotVerify(f"{model} does not run: {str(refusal).rstrip('.')}{_advice(refusal, settings)}")


def _advice(refusal: Refused, settings: VerifySettings) -> str:
    reason = str(refusal)
    if "Available memory" in reason or "too large" in reason:
        return f"; a run is limited to {settings.max_memory:g} GiB: give a smaller --test-shape, or more --max-memory"
    if TOO_OLD.search(reason):
        runtime = "onnxruntime-web" if settings.implied_target == "web" else RUNTIME
        return f"; {runtime} is too old for it: upgrade that, or optimize with --no-verify"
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
