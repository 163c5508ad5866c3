"""What onnxruntime prints. Why a provider did not start is told only there."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """A list that afterwards holds the lines that it logged. What its Python side prints only repeats them."""
    lines: list[str] = []
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log, redirect_stdout(io.StringIO()):
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            lines += log.read().decode(errors="replace").splitlines()
