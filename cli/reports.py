"""The files that a run's reports go to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

import shapeopt

from . import terminal
from .flags import Flag

_FILE = click.Path(path_type=Path, readable=False)
FLAGS = [
    Flag("--report", topic="Reports", type=_FILE, metavar="FILE", help="Write a JSON report, on failure too."),
    Flag("--summary", topic="Reports", type=_FILE, metavar="FILE", help="Append a Markdown summary."),
    Flag("--html", topic="Reports", type=_FILE, metavar="FILE", help="Write a page that draws each rewrite."),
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
    def collecting(self) -> Iterator[list[shapeopt.Report]]:
        """Yields a list whose reports are written at the end, whatever happens. A bad path fails at the start."""
        for path in self.paths:
            if path.suffix.lower() == ".onnx":  # as in `--html *.onnx`
                raise shapeopt.BadInput(f"{path}: cannot hold a report: it is named as a model")
        for path in self.paths:
            _write(path, "", "a")
        reports: list[shapeopt.Report] = []
        try:
            yield reports
        finally:
            with ExitStack() as writes:  # one that fails does not stop the others
                for path, text, mode in self._contents(reports):
                    writes.callback(_write_beside, reports, path, text, mode)

    def _contents(self, reports: Sequence[shapeopt.Report]) -> Iterator[tuple[Path, str, str]]:
        if self.json:
            yield self.json, shapeopt.as_json(models=reports), "w"
        if self.markdown:
            yield self.markdown, "\n" + "".join(map(shapeopt.as_markdown, reports)), "a"
        if self.html:
            yield self.html, shapeopt.as_html(reports), "w"


@contextmanager
def secondary(reports: Sequence[shapeopt.Report]) -> Iterator[None]:
    """A report that cannot be written is only a warning once a model is written, which the status must not deny."""
    try:
        yield
    except shapeopt.BadInput as error:
        if not any(report.output for report in reports):
            raise
        terminal.complain(str(error), "warning")


def _write_beside(reports: Sequence[shapeopt.Report], path: Path, text: str, mode: str) -> None:
    with secondary(reports):
        _write(path, text, mode)


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise shapeopt.BadInput(f"{path}: cannot be written: {error.strerror}") from error
