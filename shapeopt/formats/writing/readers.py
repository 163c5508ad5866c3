"""Which files a model reads, and which models read a file."""

import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os.path import lexists, realpath
from pathlib import Path
from typing import NamedTuple

from shapeopt.errors import BadInput
from shapeopt.formats.disk.entries import Entry, entries_behind
from shapeopt.formats.disk.stored import File
from shapeopt.formats.model import is_external
from shapeopt.formats.reading.external import entries_of
from shapeopt.formats.reading.parse import parse
from shapeopt.formats.reading.validate import MODEL_START, Malformed, check_header
from shapeopt.formats.walk import all_tensors

_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")  # as protobuf stores that key, and its value's length


class Reader(NamedTuple):
    """A model, and the data files that it names, whether they exist or not."""

    path: Path
    data: list[Path]
    is_damaged: bool = False  # and so it may name more

    @property
    def entries(self) -> set[Entry]:
        return {entry for file in (self.path, *self.data) for entry in entries_behind(file)}


def reader_at(path: Path) -> Reader | None:
    """A file is a model if it parses as one. If it is only named as one, it is a damaged model."""
    with suppress(BadInput, Malformed, OSError):
        if path.is_file() and (source := File.at(path)).size:
            with source.open() as file:
                starts_well = file.read(1) == MODEL_START
            if starts_well:
                check_header(parsed := parse(source))
                tensors = (proto for proto, _ in all_tensors(parsed) if is_external(proto))
                return Reader(path, _data(path, (entries_of(proto).get("location", "") for proto in tensors)))
    if is_named_as_model(path) and lexists(path):
        return Reader(path, _data(path, _legible_locations(path)), is_damaged=True)
    return None


def data_of(model: Path) -> list[Path]:
    return reader.data if (reader := reader_at(model)) else []


def is_named_as_model(file: Path) -> bool:
    return file.suffix.lower() == ".onnx" and not os.path.isdir(file)  # noqa: PTH112 (it raises nothing)


class Readers:
    """The models that read a file. Their data lies in or below their folder, so they are sought in those above it."""

    def __init__(self, known: Iterable[Path] = ()) -> None:
        """`known` are models that may lie elsewhere, and data files that unknown models read."""
        self._readers: dict[Entry, list[Reader]] = defaultdict(list)
        self._searched: set[str] = set()
        for path in known:
            self._add(reader_at(path) or Reader(Path("another model"), [path], is_damaged=True))

    def of(self, file: Path) -> list[Reader]:
        """A model counts among the readers of its own file."""
        entry = Entry(file)
        for folder in map(realpath, (*entry.path.parents, *file.absolute().parents)):
            if folder not in self._searched:
                self._searched.add(folder)
                for reader in readers_in(Path(folder)):
                    self._add(reader)
        return self._readers[entry]

    def _add(self, reader: Reader) -> None:
        for entry in reader.entries:
            self._readers[entry].append(reader)


def readers_in(folder: Path) -> Iterator[Reader]:
    with suppress(OSError):
        yield from filter(None, map(reader_at, sorted(folder.iterdir())))


def _data(model: Path, locations: Iterable[str]) -> list[Path]:
    return [model.parent / each for each in sorted(set(locations)) if Path(each).name and "\0" not in each]


def _legible_locations(damaged: Path) -> Iterator[str]:
    with suppress(OSError, ValueError):  # an empty file cannot be mapped
        if damaged.is_file():
            with damaged.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                spans = [(match.end(), match.end() + match[1][0]) for match in _LOCATION.finditer(contents)]
                yield from (contents[start:end].decode(errors="replace") for start, end in spans)
