"""What the command prints: results on stdout, progress and errors on stderr."""

from __future__ import annotations

import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

import shapeopt

LONG_WORK = 10  # the seconds after which a log gets a line for each step


def has_color() -> bool:
    """click removes the colors again unless it prints to a terminal."""
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def complain(message: str) -> None:
    label = click.style("error:", fg="red", bold=True) if has_color() else "error:"
    click.echo(f"{label} {shapeopt.printable(message)}", err=True)


def explain_failure(report: shapeopt.Report, error: Exception) -> None:
    """One line that names the model. Only a bug gets a traceback."""
    if not isinstance(error, shapeopt.ShapeoptError):
        traceback.print_exception(error)
    prefix = f"{report.model}: " if report.model else ""
    complain(prefix + str(report.error).removeprefix(prefix))


@contextmanager
def progress(title: str, *, quiet: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the current step: on one line of a terminal, or in a log once it takes long."""
    in_place, start = sys.stderr.isatty() and has_color() and not quiet, time.monotonic()

    def show(step: str) -> None:
        line = shapeopt.printable(f"{title}: {step}...")
        if in_place:
            click.echo(f"\r\x1b[K{line[1 - shutil.get_terminal_size().columns :]}", nl=False, err=True)
        elif not quiet and time.monotonic() - start > LONG_WORK:
            click.echo(line, err=True)

    try:
        show("starting")
        yield show
    finally:
        if in_place:
            click.echo("\r\x1b[K", nl=False, err=True)
