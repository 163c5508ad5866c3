"""Everything that the user can choose, in one flat record."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, TypeVar

from shapeopt.errors import BadInput
from shapeopt.formats.writing.shards import Layout
from shapeopt.report.request import Request
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.runtime.settings import VerifySettings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Progress = Callable[[str], None]  # is told each step as it starts
Part = TypeVar("Part", bound="DataclassInstance")

MOST_THREADS = 4096


class _Implied(str):
    """A target that was not asked for. It follows the providers, also when `replace` changes those."""


_FROM_PROVIDERS = _Implied("cpu")


@dataclass(frozen=True, kw_only=True)
class Options(Request, Layout, VerifySettings, RewriteOptions):
    """Each field is also a keyword of `optimize`, and is set by a flag of the command."""

    target: str = _FROM_PROVIDERS
    """`cpu`, `gpu`, `web` or `portable`. By default, the one that suits the providers."""
    verify: bool = True
    """Run both models, and fail unless they agree."""
    strict: bool = False
    """After a mismatch, fail instead of leaving out the rewrites at fault."""
    blame_seconds: float = 60.0
    """The search for the rewrites at fault stops once it would take longer than this."""
    tune: bool = False
    """Start from `deploy`, time the alternatives wherever the fastest depends on the machine, and keep what wins."""
    tune_seconds: float = 60.0
    """The time that tuning may take."""
    choices: str | os.PathLike[str] | None = None
    """With `tune`, the file to store its decisions in. Without, a file whose decisions are replayed."""
    threads: int = 0
    """The threads of timed runs. With 0, onnxruntime chooses."""
    bench: bool = False
    """Time the original and the result, and report the speedup, the load times and the time of each layer."""
    max_nodes: int | None = None
    """Fail if the result has more nodes."""
    max_slowdown: float | None = None
    """Time both models, and fail if the result surely takes more than this many times as long."""
    fail_if_changed: bool = False
    """Write nothing, and fail if the model can be improved."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_slowdown is not None and not 0 < self.max_slowdown < math.inf:
            raise BadInput(f"--max-slowdown: {self.max_slowdown} is not a positive number")
        if not 0 < self.tune_seconds < math.inf:
            raise BadInput(f"--tune-seconds: {self.tune_seconds} is not a positive number")
        if self.tune_memory is not None and not self.tune_memory >= 0:
            raise BadInput(f"--tune-memory: {self.tune_memory} is not a size")
        if not (isinstance(self.threads, int) and 0 <= self.threads <= MOST_THREADS):
            raise BadInput(f"--threads: {self.threads} is not a whole number from 0 to {MOST_THREADS}")
        if not self.blame_seconds >= 0:
            raise BadInput(f"--blame-seconds: {self.blame_seconds} is not a number of zero or more")
        for field in fields(self):  # a string is a sequence too, of letters
            value = getattr(self, field.name)
            if isinstance(field.default, tuple) and isinstance(value, str | os.PathLike | Mapping):
                object.__setattr__(self, field.name, (value,))
        if isinstance(self.target, _Implied):
            object.__setattr__(self, "target", _Implied(self.implied_target))

    def part(self, kind: type[Part]) -> Part:
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})
