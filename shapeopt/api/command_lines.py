"""The commands that a report suggests, spelled so that they can be pasted into a shell."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shapeopt.runtime.settings import short_name

RUNNING = ("input_data", "test_shapes", "input_ranges", "providers", "provider_options", "custom_ops")  # options
_REPEATED = ("input_shapes", "test_shapes", "input_ranges", "providers", "provider_options")  # their flags are singular


def command_line(command: str, models: Sequence[str | os.PathLike[str]], options: Mapping[str, Any]) -> str:
    """`options` are keywords of the API. Feeds that were given as arrays have no spelling, and are left out."""
    paths = (f"./{path}" if (path := os.fspath(model)).startswith("-") else path for model in models)
    flags = (word for name, value in options.items() for word in _words(name, value))
    return shlex.join(["shapeopt", command, *paths, *flags])


def _words(name: str, value: Any) -> Iterator[str]:
    flag = "--" + (name.removesuffix("s") if name in _REPEATED else name).replace("_", "-")
    if value is True:
        yield flag
        return
    match name:
        case "providers":
            values = [] if (names := list(map(short_name, value))) == ["cpu"] else names
        case "provider_options":
            values = [f"{key}={setting}" for key, setting in value.items()]
        case _ if isinstance(value, Mapping):
            values = [f"{key}:{','.join(map(str, numbers))}" for key, numbers in value.items()]
        case _:
            values = [os.fspath(each) for each in value if not isinstance(each, Mapping)]
    for each in values:
        yield from (flag, each)
