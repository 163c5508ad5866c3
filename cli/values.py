"""How the values of flags are spelled."""

import re
from collections.abc import Callable
from typing import TypeVar

import click

Value = TypeVar("Value")

_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def _spelled(name: str, example: str, parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """`parse` raises ValueError for text that is not like `example`."""

    def convert(text: str) -> Value:
        try:
            return parse(text)
        except ValueError:
            raise click.BadParameter(f"{text!r} is not {name}, such as {example}") from None

    convert.__name__ = name  # which `--help` shows
    return convert


def _named(separator: str, parse: Callable[[str], Value]) -> Callable[[str], tuple[str, Value]]:
    def pair(text: str) -> tuple[str, Value]:
        name, value = text.rsplit(separator, 1)  # the name may hold the separator, as in `input:0`
        return name, parse(value)

    return pair


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.split("[,x]", text))) if text else ()


def _input_shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    """Between commas, a size may be a name."""
    name, _, sizes = text.rpartition(":")
    parts = sizes.split(",")
    if not any(map(str.isidentifier, parts)) or not (name or parts[1:]):
        return name, _shape(sizes)
    return name, tuple(part if part.isidentifier() else int(part) for part in parts)


def _range(text: str) -> tuple[float, float]:
    low, high = map(float, text.split(","))
    return low, high


def _divisors(text: str) -> tuple[int, int]:
    low, high = sorted(map(int, text.split(",")))
    if low < 2:
        raise ValueError
    return low, high


def _setting(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


def _bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())):
        raise ValueError
    number, unit, binary = match.groups("")
    return int(float(number) * (1024 if binary else 1000) ** _UNITS[unit])


SHAPE = _spelled("NAME:SHAPE", "image:1,3,224,224", _named(":", _shape))
INPUT_SHAPE = _spelled("[NAME:]SHAPE", "image:1,3,224,224", _input_shape)
DIM = _spelled("NAME=SIZE", "batch=1", _named("=", int))
RANGE = _spelled("NAME:LOW,HIGH", "image:0,255", _named(":", _range))
DIVISORS = _spelled("LOW,HIGH", "8,256", _divisors)
SETTING = _spelled("KEY=VALUE", "device_id=1", _setting)
BYTES = _spelled("SIZE", "500MB or 2GiB", _bytes)
