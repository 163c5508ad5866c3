"""Replace a model and its data files, breaking no other model and leaving no orphan."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import lexists
from pathlib import Path
from typing import NamedTuple

from shapeopt.errors import BadInput
from shapeopt.formats.disk.entries import Entry, entries_behind, is_inside
from shapeopt.formats.writing.readers import Reader, Readers, reader_at, readers_in

INTERIM_SUFFIX = ".interim"  # of a data file while its real name is still taken


class Rename(NamedTuple):
    source: Path
    target: Path


class Replacement:
    """What may be written and removed for a new model at `output`: nothing that another model reads."""

    def __init__(self, output: Path, source: Path | None, shared_data: Iterable[Path]) -> None:
        self.output = output
        self.is_in_place = source is not None and self._is_replaced(source)
        self._old = reader_at(output) or Reader(output, [], is_damaged=True)
        self._in_use = self._old.entries
        self._readers = Readers([*filter(None, [source]), *shared_data])
        self._moved: list[Path] = []
        self._orphans: list[Path] = []

    def is_in_use(self, location: str) -> bool:
        """Whether the model that is being replaced needs the file at `location`."""
        return Entry(self.output.parent / location) in self._in_use

    def other_reader(self, file: Path) -> Path | None:
        """A model that needs `file`, and will still do so when the output is replaced."""
        readers = self._readers.of(file)
        if self.is_in_place and Entry(file) in self._in_use and not file.name.startswith(self.output.stem):
            readers = [*readers, *self._damaged_neighbours]  # nothing says that it is not theirs too
        return next((each.path for each in readers if not self._is_replaced(each.path)), None)

    def obstacle(self, location: str) -> str:
        """Why data cannot be written at `location`, if it cannot."""
        interim = location + INTERIM_SUFFIX
        for file in (self.output.parent / location, self.output.parent / interim):
            if Entry(file) == Entry(self.output):
                return "would be the model itself"
            if model := self.other_reader(file):
                return f"is needed by {model.name}"
            if file.is_dir():
                return "is a folder"
            if not is_inside(file.parent, self.output.parent):
                return "would be behind a link that leaves the model's folder"
        return f"is in use together with {interim}" if self.is_in_use(location) and self.is_in_use(interim) else ""

    def check(self, new: Sequence[str], has_data: bool) -> None:
        """Refuse to harm a model with one for which data is written at the `new` locations."""
        if has_data or (self._old.is_damaged and lexists(self.output)):  # else no folder needs to be searched
            for reader in self._readers.of(self.output):
                if not self._is_replaced(reader.path):
                    raise BadInput(f"{self.output}: cannot be written: it is the external data of {reader.path.name}")
                if has_data and self._has_data_elsewhere(reader):
                    raise BadInput(
                        f"{self.output}: cannot be written: {reader.path} is a link to it from another folder, "
                        "and would not find the new data"
                    )
        for location in new:
            if cause := self.obstacle(location):
                raise BadInput(f"{self.output}: its data file {location} {cause}: name another with --external-data")

    def carry_out(self, moves: Sequence[Rename], locations: Sequence[str]) -> None:
        """Rename files in the order given, which must leave a whole model at the output after each step.

        The data of the last of those models is at `locations`, and any other that is no longer read goes.
        """
        kept = {entry for name in (self.output.name, *locations) for entry in entries_behind(self.output.parent / name)}
        interim = [self.output.parent / (location + INTERIM_SUFFIX) for location in locations]
        self._orphans = [
            file
            for file in (*self._old.data, *interim)
            if is_inside(file.parent, self.output.parent) and Entry(file) not in kept and not self.other_reader(file)
        ]
        for move in moves:
            self._prepare(move)
        try:
            self._finish(moves)
        except OSError:
            if not self._is_switched:  # once it is, the output is the new model, whole, if with interim data
                self._undo()
                raise
        except BaseException:  # Ctrl-C: what remains takes no time
            self._finish([move for move in moves if move.source.exists()])
            raise

    def _prepare(self, move: Rename) -> None:
        move.target.parent.mkdir(parents=True, exist_ok=True)
        if self.is_in_place:  # the only copy of the model is about to go, so the new one must outlive a power cut
            with move.source.open("r+b") as file:
                os.fsync(file.fileno())
        if predecessor := next(filter(Path.exists, (move.target, self.output)), None):
            shutil.copymode(predecessor, move.source)

    def _finish(self, moves: Iterable[Rename]) -> None:
        for move in moves:
            move.source.replace(move.target)
            self._moved.append(move.target)
        for orphan in self._orphans:
            with suppress(OSError):  # the model is written, so this is no reason to fail
                orphan.unlink()

    @property
    def _is_switched(self) -> bool:
        return self.output in self._moved

    def _undo(self) -> None:
        """Take the new data away again."""
        for file in self._moved:
            file.unlink()

    @cached_property
    def _damaged_neighbours(self) -> list[Reader]:
        return [reader for reader in readers_in(self.output.parent) if reader.is_damaged]

    def _is_replaced(self, model: Path) -> bool:
        return Entry(self.output) in entries_behind(model)

    def _has_data_elsewhere(self, link: Reader) -> bool:
        """Whether a link to the output works now, and looks for its data in another folder than the output does."""
        works = not link.is_damaged and all(file.exists() for file in link.data)
        return works and not link.path.parent.samefile(self.output.parent)
