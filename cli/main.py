"""The process: its streams, its signals and its exit status."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

import shapeopt

from . import signals, terminal
from .commands import program


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a pipe's encoding may lack the letters of a name
    signals.install()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads spin while it is imported
    gc.disable()  # nearly all that a run makes lives to its end
    status = run()
    signals.ignore()
    gc.freeze()  # or the interpreter would take the graphs apart, object by object, before it exits
    sys.exit(status)


def run(arguments: Sequence[str] | None = None) -> int:
    """Without `arguments`, click reads the process's own, and on Windows expands their wildcards as a shell would."""
    try:
        return int(program.main(arguments, "shapeopt", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        terminal.complain(" ".join(error.format_message().split()))
        return error.exit_code
    except Exception as error:
        (report := shapeopt.Report()).fail(error)
        terminal.explain_failure(report, error)
        return report.exit_status
