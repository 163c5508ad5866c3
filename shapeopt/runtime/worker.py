"""The child process of `isolation`: it holds one session, and answers one pickled call at a time."""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnxruntime as ort

from shapeopt.errors import CannotVerify
from shapeopt.runtime.digest import Digest, digest
from shapeopt.runtime.providers import CPU
from shapeopt.runtime.session import Engine, Refused, Values, bounded_options, open_session
from shapeopt.runtime.settings import VerifySettings

Answer = TypeVar("Answer")

_SHORTEST_WAIT = 1e-3
_LONGEST_WAIT = 1e6  # seconds: a longer one overflows some clocks
_PR_SET_PDEATHSIG = 1


class Host:
    def open(self, path: Path, engine: Engine, settings: VerifySettings, weight_bytes: int) -> dict[str, int]:
        # Shared allocators corrupt WebGPU's results, so only the CPU provider's memory is bounded.
        options = bounded_options(settings, weight_bytes) if engine.provider == CPU else ort.SessionOptions()
        self._bounds = settings, weight_bytes
        if not engine.optimized:  # packing copies every weight, and pays only over many runs
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._session, self._seconds = open_session(path, engine, settings, options), settings.max_run_seconds
        return self._session.placement()

    def run(self, feed: Values, seconds: float = _LONGEST_WAIT) -> Values:
        return self.call(self._session.run, [feed], min(self._seconds, seconds))

    def call(self, function: Callable[..., Answer], arguments: Sequence[object], seconds: float) -> Answer:
        # This watchdog ends the process even if a kernel never returns, or the parent is gone.
        faulthandler.dump_traceback_later(min(max(seconds, _SHORTEST_WAIT), _LONGEST_WAIT), exit=True)
        try:
            return function(*arguments)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def digests(self, feed: Values) -> dict[str, Digest]:
        arrays = ((name, value) for name, value in self.run(feed).items() if isinstance(value, np.ndarray))
        return {name: digest(array) for name, array in arrays if array.dtype.kind == "f"}

    def close(self) -> None:
        self._session.close()
        bounded_options(*self._bounds)  # a fresh arena, so that the old one is given back


def _die_with(parent: int) -> None:
    """The kernel does it: no thread here could, while onnxruntime loads a model and holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:  # it is gone already
            sys.exit()


def main() -> None:
    _die_with(int(sys.argv[1]))
    host, answers = Host(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a provider prints must not be taken for an answer
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump(getattr(host, method)(*arguments), answers, pickle.HIGHEST_PROTOCOL)
        except (Refused, CannotVerify) as error:
            pickle.dump(error, answers)
        answers.flush()


if __name__ == "__main__":
    main()
