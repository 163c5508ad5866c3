"""What tuning decided, and the file that keeps it for `--choices`."""

from __future__ import annotations

import json
import platform
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shapeopt.errors import BadInput
from shapeopt.report.data import Machine

VERSION = 1
_MARK = "shapeopt_choices"  # the key of the version
_MOST_BYTES = 1 << 26
_LARGEST_SIZE = 1 << 44


@dataclass(frozen=True)
class Decisions:
    machine: Machine
    shapes: dict[str, list[int]] = field(default_factory=dict)  # the size profile, which the keys depend on
    picks: dict[str, str] = field(default_factory=dict)  # by key, where it is not the default


def this_machine(provider: str, threads: int) -> Machine:
    from shapeopt.runtime.providers import runtime_of  # replaying choices needs no runtime

    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return Machine(processor, runtime_of(provider), provider, threads)


def read(path: Path) -> Decisions:
    match contents := _contents(path):
        case {
            "machine": {
                "processor": str(processor),
                "runtime": str(runtime),
                "provider": str(provider),
                "threads": int(n),
            },
            "shapes": dict(shapes),
            "picks": dict(picks),
        } if all(map(_is_shape, shapes.values())) and all(isinstance(name, str) for name in picks.values()):
            if contents[_MARK] == VERSION:
                return Decisions(Machine(processor, runtime, provider, n), shapes, picks)
    fault = "is damaged" if contents[_MARK] == VERSION else f"has version {contents[_MARK]!r:.20}, not {VERSION}"
    raise BadInput(f"--choices {path}: {fault}: write it again with --tune")


def check_writable(path: Path) -> None:
    """Only an earlier choices file, or an empty one, is written over."""
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size == 0):
            _contents(path)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except (OSError, ValueError) as error:
        raise _unusable(path, "written", error) from error


def write(path: Path, decisions: Decisions) -> None:
    """The old file stays until the new one is whole."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".shapeopt-", dir=target.parent) as folder:
            draft = Path(folder, "choices")
            draft.write_text(json.dumps({_MARK: VERSION, **asdict(decisions)}, indent=1) + "\n", encoding="ascii")
            draft.replace(target)
    except OSError as error:
        raise _unusable(path, "written", error) from error


def _contents(path: Path) -> dict[str, Any]:
    try:
        is_plausible = path.stat().st_size <= _MOST_BYTES and path.is_file()
        data = path.read_bytes() if is_plausible else b""
    except (OSError, ValueError) as error:
        raise _unusable(path, "read", error) from error
    with suppress(ValueError, RecursionError):
        if isinstance(contents := json.loads(data), dict) and _MARK in contents:
            return contents
    raise BadInput(f"--choices {path}: is not a choices file")


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and all(type(size) is int and 0 <= size < _LARGEST_SIZE for size in value)


def _unusable(path: Path, verb: str, error: Exception) -> BadInput:
    return BadInput(f"--choices {path}: cannot be {verb}: {getattr(error, 'strerror', error)}")
