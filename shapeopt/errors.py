"""The errors that shapeopt raises, each with the exit status that the command gives for it."""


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
    """The original does not run, or a provider is missing, so nothing is known about the result."""

    exit_status = 3
