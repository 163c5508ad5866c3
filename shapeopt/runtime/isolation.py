"""Sessions in a child process. onnxruntime aborts on some feeds (an LSTM on an empty batch), and those are refusals."""

import atexit
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from shapeopt.errors import CannotVerify
from shapeopt.runtime.digest import Digest
from shapeopt.runtime.session import Engine, Refused, Values, memory_limit
from shapeopt.runtime.settings import VerifySettings

Answer = TypeVar("Answer")


def _keep_child(started: Future[subprocess.Popen[bytes]]) -> None:
    """Linux kills the worker when the *thread* that started it ends, so this one lasts as long as the worker."""
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shapeopt.runtime.worker", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    except Exception as error:
        started.set_exception(CannotVerify(f"no process could be started to run the models: {error}"))
    else:
        started.set_result(process)
        process.wait()


class TimedOut(CannotVerify):
    """A run took longer than `--max-run-seconds`."""


class _Worker:
    def __init__(self) -> None:
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=_keep_child, args=[started], daemon=True).start()
        self._process = started.result()
        self.limit: int | None = None  # on the memory of its first session, which an older runtime holds to for good

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            raise Refused("onnxruntime crashed") from None
        except BaseException:  # interrupted, so the next answer would be this call's
            self.stop()
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()


_idle: dict[int, list[_Worker]] = defaultdict(list)  # by process: a fork must not use its parent's


def _take(limit: int | None = None) -> _Worker:
    with suppress(IndexError):
        worker = _idle[os.getpid()].pop()
        if worker.alive and (not (limit and worker.limit) or math.isclose(limit, worker.limit, rel_tol=0.1)):
            return worker
        worker.stop()
    return _Worker()


@atexit.register
def _stop_idle() -> None:
    for worker in _idle[os.getpid()]:
        worker.stop()


def call(
    function: Callable[..., Answer], arguments: Sequence[object], seconds: float, *, fresh: bool = False
) -> Answer:
    """`function(*arguments)` in the child, or in a `fresh` one. It is refused if it takes more than `seconds`."""
    worker = _Worker() if fresh else _take()
    try:
        return cast(Answer, worker.call("call", function, arguments, seconds))
    finally:
        if fresh:
            worker.stop()
        elif worker.alive:
            _idle[os.getpid()].append(worker)


def for_child(settings: VerifySettings) -> VerifySettings:
    """Without the feeds, which are large, and with paths that hold in any folder."""
    return replace(settings, input_data=(), custom_ops=[Path(library).absolute() for library in settings.custom_ops])


class IsolatedSession:
    def __init__(self, path: Path, engine: Engine, settings: VerifySettings, weight_bytes: int) -> None:
        self._arguments = path.absolute(), engine, for_child(settings), weight_bytes
        self._seconds, self._limit = settings.max_run_seconds, memory_limit(settings, weight_bytes)
        self.placement = self._open()

    def run(self, feed: Values, seconds: float = math.inf) -> Values:
        """A feed that takes more than `seconds` is refused."""
        return dict(self._timed("run", feed, seconds))

    def digests(self, feed: Values) -> dict[str, Digest]:
        """Of each float output. They are made in the child, which spares sending the tensors."""
        return dict(self._timed("digests", feed))

    def close(self) -> None:
        if self._worker.alive:
            self._worker.call("close")
            _idle[os.getpid()].append(self._worker)

    def _timed(self, method: str, *arguments: object) -> Any:
        if not self._worker.alive:
            self._open()
        start = time.monotonic()
        try:
            return self._worker.call(method, *arguments)
        except Refused:
            if self._worker.alive or time.monotonic() - start < self._seconds:
                raise
        raise TimedOut(
            f"a run was stopped after {self._seconds:g} seconds: allow more with --max-run-seconds, "
            "or if a Loop does not end on these inputs, give --input-range or --input-data"
        )

    def _open(self) -> dict[str, int]:
        self._worker = _take(self._limit)
        self._worker.limit = self._worker.limit or self._limit
        try:
            return dict(self._worker.call("open", *self._arguments))
        except Exception:
            _idle[os.getpid()].append(self._worker)
            raise
