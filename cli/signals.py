"""Ctrl-C, SIGTERM and SIGHUP stop a run, unless that would make the status deny a model that is written."""

import signal
import sys

_NUMBERS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_held: list[int] | None = None  # those that came while they were held back


def install() -> None:
    for number in _NUMBERS:
        if number.name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)


def hold() -> None:
    global _held
    _held = []


def release() -> None:
    global _held
    waiting, _held = _held, None
    if waiting:
        _stop(waiting[0], None)


def ignore() -> None:
    """The status is settled."""
    for number in _NUMBERS:
        signal.signal(number, signal.SIG_IGN)


def _stop(number: int, _: object) -> None:
    """An exception unwinds the run, which removes what it has staged."""
    if _held is None:
        sys.exit(128 + number)
    _held.append(number)
