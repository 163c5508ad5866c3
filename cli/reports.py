"""The files that a run's reports go to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

import shapeopt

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

    @contextmanager
    def collecting(self, models: Iterable[Path]) -> Iterator[list[shapeopt.Report]]:
        """Yields a list whose reports are written at the end, whatever happens. A bad path fails at the start."""
        taken = {path.resolve() for path in models}
        for path in filter(None, (self.json, self.markdown, self.html)):
            if path.resolve() in taken or path.suffix.lower() == ".onnx":  # as in `--html *.onnx`
                raise shapeopt.BadInput(f"{path}: cannot hold a report: it is a model or another report")
            taken.add(path.resolve())
            _write(path, "", "a")
        reports: list[shapeopt.Report] = []
        try:
            yield reports
        finally:
            self._write_all(reports)

    def _write_all(self, reports: Sequence[shapeopt.Report]) -> None:
        if self.json:
            _write(self.json, shapeopt.as_json(models=reports), "w")
        if self.markdown:
            _write(self.markdown, "\n" + "".join(map(shapeopt.as_markdown, reports)), "a")
        if self.html:
            _write(self.html, shapeopt.as_html(reports), "w")


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise shapeopt.BadInput(f"{path}: cannot be written: {error.strerror}") from error
