"""The errors that shapeopt raises, each with the exit status that the command gives for it."""

from collections.abc import Iterator
from contextlib import contextmanager


class ShapeoptError(Exception):
    """The base of every error that shapeopt raises on purpose."""

    exit_status: int


class CheckFailed(ShapeoptError):
    """The models disagree, or the result is over a budget."""

    exit_status = 1


class BadInput(ShapeoptError):
    """A file or an option cannot be used."""

    exit_status = 2


class CannotVerify(ShapeoptError):
    """The original does not run, no feed tells, or a provider is missing, so nothing is known about the result."""

    exit_status = 3


@contextmanager
def refusing_os_errors(complaint: str) -> Iterator[None]:
    """An OSError becomes a BadInput with this complaint and the system's reason."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"{complaint}: {error.strerror}") from error
