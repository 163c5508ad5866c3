"""What the command prints: results on stdout, progress and errors on stderr."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TextIO

import click

import shapeopt

LONG_WORK = 10  # the seconds after which a log gets a line for each step


def has_color(stream: TextIO | None) -> bool:
    return bool(stream and stream.isatty()) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(text: str) -> None:
    """Print a result. A reader that has gone is no error, but a full disk is."""
    try:
        _print(text, err=False)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise shapeopt.BadInput(f"stdout: cannot be written: {error.strerror}") from error


def complain(message: str, label: str = "error") -> None:
    lead = click.style(f"{label}:", fg="red", bold=True) if has_color(sys.stderr) else f"{label}:"
    _log(f"{lead} {shapeopt.printable(message)}")


def explain_failure(report: shapeopt.Report, error: Exception) -> None:
    """One line that names the model. Only a bug gets a traceback."""
    if not isinstance(error, shapeopt.ShapeoptError):
        _log("".join(traceback.format_exception(error)).rstrip())
    prefix = f"{report.model}: " if report.model else ""
    complain(prefix + str(report.error).removeprefix(prefix))


@contextmanager
def progress(title: str, *, quiet: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the current step: on one line of a terminal, or in a log once it takes long."""
    start = time.monotonic()

    def log(line: str) -> None:
        if not quiet and time.monotonic() - start > LONG_WORK:
            _log(line)

    with _status_line() if has_color(sys.stderr) and not quiet else nullcontext(log) as draw:
        draw(shapeopt.printable(title))
        yield lambda step: draw(shapeopt.printable(f"{title}: {step}..."))


@contextmanager
def _status_line() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    step = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = SpinnerColumn("line"), TimeElapsedColumn(), step
    display = Progress(*columns, console=Console(stderr=True), transient=True, expand=True, redirect_stdout=False)
    task = display.add_task("")

    def draw(line: str) -> None:
        with suppress(OSError):  # the terminal is gone
            display.update(task, description=line, refresh=True)

    try:
        display.start()
        yield draw
    finally:
        with suppress(OSError):
            display.stop()


def _log(line: str) -> None:
    with suppress(OSError):  # there is nowhere left to say so
        _print(line, err=True)


def _print(text: str, *, err: bool) -> None:
    try:
        click.echo(text, err=err)
    except OSError:  # what is left in the buffer would fail again at exit, and change the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())
        raise
