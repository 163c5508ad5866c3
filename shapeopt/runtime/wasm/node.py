"""Find Node and onnxruntime-web, and keep processes that run them."""

from __future__ import annotations

import atexit
import json
import os
import shutil
import struct
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shapeopt.errors import CannotVerify

PACKAGE = "onnxruntime-web"
_HOST = Path(__file__).with_name("host.mjs")
_MOST_IDLE_BYTES = 1 << 30  # WebAssembly never gives memory back, so a larger process is not kept


class Installation(NamedTuple):
    node: str
    package: Path

    @staticmethod
    def find() -> Installation:
        """The package is looked for as Node would: in the working folder, those above it, and `NODE_PATH`."""
        install = f"run `npm install {PACKAGE}` in this folder"
        if not (node := shutil.which("node")):
            raise CannotVerify(f"the provider wasm needs Node: install it from https://nodejs.org, and {install}")
        here = Path.cwd()
        folders = [folder / "node_modules" for folder in (here, *here.parents)]
        folders += [here / folder for folder in os.environ.get("NODE_PATH", "").split(os.pathsep) if folder]
        for folder in folders:
            if (folder / PACKAGE / "package.json").is_file():
                return Installation(str(here / node), folder / PACKAGE)
        raise CannotVerify(f"the provider wasm needs {PACKAGE}: {install}, or name its node_modules in NODE_PATH")

    def __str__(self) -> str:
        with suppress(OSError, ValueError, KeyError):
            return f"{PACKAGE} {json.loads((self.package / 'package.json').read_bytes())['version']}"
        return PACKAGE


class Node:
    """A process that runs host.mjs, which describes the messages. It ends when this one does."""

    def __init__(self, installation: Installation, threads: int) -> None:
        self._kind = os.getpid(), installation, threads
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        command = [installation.node, "--wasm-lazy-compilation", str(_HOST)]
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=self._printed, stderr=subprocess.PIPE
            )
        except OSError as error:
            self._printed.close()
            raise CannotVerify(f"{installation.node} does not start: {error.strerror}") from None
        try:
            self.call("start", folder=str(installation.package), threads=threads)
        except RuntimeError as error:
            self.stop()
            reason = str(error).partition("\n")[0]
            raise CannotVerify(f"{installation} in {installation.package.parent} does not start: {reason}") from None

    @staticmethod
    def take(installation: Installation, threads: int) -> Node:
        """An idle one if there is any, since it has compiled the runtime already."""
        with suppress(IndexError):
            if (node := _idle[os.getpid(), installation, threads].pop()).is_alive:
                return node
            node.stop()
        return Node(installation, threads)

    def give_back(self) -> None:
        with suppress(RuntimeError):
            if self.resident_bytes() <= _MOST_IDLE_BYTES:
                _idle[self._kind].append(self)
                return
        self.stop()

    def resident_bytes(self) -> int:
        return int(self.call("memory")["residentBytes"])

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, buffers: Sequence[bytes] = (), **arguments: object) -> dict[str, Any]:
        """The answer, with its `buffers`. Raises RuntimeError if the runtime refuses or crashes."""
        if not self.is_alive:
            raise RuntimeError(f"{PACKAGE} crashed")
        try:
            self._send([json.dumps({"method": method, **arguments}).encode(), *buffers])
            answer = self._receive()
        except BaseException:  # also if it is interrupted, since the next answer would be this call's
            self.stop()
            raise
        if answer.get("isFatal"):
            self.stop()
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer

    def take_printed(self) -> bytes:
        self._printed.seek(0)
        text = self._printed.read()
        self._printed.seek(0)
        self._printed.truncate()
        return text

    def stop(self) -> None:
        self._printed.close()
        with suppress(OSError), self._process:
            self._process.kill()

    def _send(self, parts: Sequence[bytes]) -> None:
        calls = self._process.stdin
        assert calls
        with suppress(OSError):  # it has died, and its last words say why
            calls.write(struct.pack("<I", len(parts)))
            for part in parts:
                calls.writelines([struct.pack("<I", len(part)), part])
            calls.flush()

    def _receive(self) -> dict[str, Any]:
        answers, complaints = self._process.stderr, []
        assert answers
        for line in answers:
            if line.startswith(b"\0") and line.endswith(b"\n"):
                answer = json.loads(line[1:])
                buffers = [bytearray(size) for size in answer["sizes"]]
                if all(answers.readinto(buffer) == len(buffer) for buffer in buffers):  # type: ignore[attr-defined]
                    return {**answer, "buffers": buffers}
            elif b"Error" in line[:40] or b"bad option" in line:
                complaints.append(line.decode(errors="replace").strip()[:300])
        raise RuntimeError(": ".join([f"{PACKAGE} crashed", *complaints[:1]]))


_idle: dict[tuple[int, Installation, int], list[Node]] = defaultdict(list)  # a fork must not use its parent's


@atexit.register
def _stop_idle() -> None:
    for node in (node for (owner, *_), nodes in _idle.items() if owner == os.getpid() for node in nodes):
        node.stop()
