"""The files that a run's reports go to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import shapeopt

from . import terminal
from .flags import Flag

_FILE = click.Path(path_type=Path, readable=False)
FLAGS = [
    Flag("--report", topic="Reports", type=_FILE, metavar="FILE", help="Write a JSON report, on failure too."),
    Flag("--summary", topic="Reports", type=_FILE, metavar="FILE", help="Append a Markdown summary."),
    Flag("--html", topic="Reports", type=_FILE, metavar="FILE", help="Write a page with charts and drawings."),
]


@dataclass(frozen=True)
class ReportFiles:
    json: Path | None
    markdown: Path | None
    html: Path | None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.json, self.markdown, self.html) if path]

    @contextmanager
    def collecting(self, key: str = "models") -> Iterator[list[Any]]:
        """Yields a list of reports or benchmarks, which are written at the end whatever happens, in JSON under `key`.

        A bad path fails at the start.
        """
        for path in self.paths:
            if path.suffix.lower() == ".onnx":  # as in `--html *.onnx`
                raise shapeopt.BadInput(f"{path}: cannot hold a report: it is named as a model")
        for path in self.paths:
            _write(path, "", "a")
        reports: list[Any] = []
        try:
            yield reports
        finally:
            with ExitStack() as writes:  # one that fails does not stop the others
                for path, text, mode in self._contents(key, reports):
                    writes.callback(_write_beside, reports, path, text, mode)

    def _contents(self, key: str, reports: Sequence[Any]) -> Iterator[tuple[Path, str, str]]:
        if self.json:
            yield self.json, shapeopt.as_json(**{key: reports}), "w"
        if self.markdown:
            yield self.markdown, "\n" + "".join(map(shapeopt.as_markdown, reports)), "a"
        if self.html:
            yield self.html, shapeopt.as_html(reports), "w"


@contextmanager
def secondary(reports: Sequence[object]) -> Iterator[None]:
    """A report that cannot be written is only a warning once a model is written, which the status must not deny."""
    try:
        yield
    except shapeopt.BadInput as error:
        if not any(getattr(report, "output", None) for report in reports):
            raise
        terminal.complain(str(error), "warning")


def _write_beside(reports: Sequence[object], path: Path, text: str, mode: str) -> None:
    with secondary(reports):
        _write(path, text, mode)


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise shapeopt.BadInput(f"{path}: cannot be written: {error.strerror}") from error
