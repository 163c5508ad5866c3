"""Replace a model and its data files, breaking no other model and leaving no orphan."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from os.path import lexists, realpath
from pathlib import Path
from typing import NamedTuple

from shapeopt.errors import BadInput
from shapeopt.formats.external import entries_of, stays_inside
from shapeopt.formats.model import is_external
from shapeopt.formats.parse import parse
from shapeopt.formats.shards import INTERIM_SUFFIX
from shapeopt.formats.stored import File
from shapeopt.formats.validate import MODEL_START, Malformed, check_header
from shapeopt.formats.walk import all_tensors


class Move(NamedTuple):
    source: Path
    target: Path


class Replacement:
    """A new model at `output` with data at `locations`, made from `source`. Refused if that would harm a model."""

    def __init__(self, output: Path, locations: Sequence[str], source: Path | None, spared: Sequence[Path]) -> None:
        """The files in `spared` stay, even if no model is seen to need them."""
        self.output = output
        self._moved: list[Path] = []
        self._in_place = source is not None and entry_of(output) in _entries_behind(source)
        old = files_of(output)
        self._in_use = {entry for file in old for entry in _entries_behind(file)}
        new = [output.parent / location for location in locations]
        interim = [output.parent / (location + INTERIM_SUFFIX) for location in locations]
        # Reading the other models takes time, and is needless if at most a model's own file is at stake.
        at_stake = {*old, *filter(lexists, (output, *new, *interim))} - set(old[:1])
        needed = _needed_by_others(output, source) if at_stake else {}
        self._refuse_harm(new, interim, needed)
        kept = {*needed, *map(entry_of, (output, *new, *spared))}
        self._orphans = [file for file in (*old, *interim) if self._is_inside(file) and entry_of(file) not in kept]

    def is_in_use(self, location: str) -> bool:
        """Whether the model that is being replaced needs the file at `location`."""
        return entry_of(self.output.parent / location) in self._in_use

    def carry_out(self, moves: Sequence[Move]) -> None:
        """Rename files in the order given, which must leave a whole model at the output after each step."""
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

    def _prepare(self, move: Move) -> None:
        move.target.parent.mkdir(parents=True, exist_ok=True)
        if self._in_place:  # the only copy of the model is about to go, so the new one must outlive a power cut
            with move.source.open("r+b") as file:
                os.fsync(file.fileno())
        if predecessor := next(filter(Path.exists, (move.target, self.output)), None):
            shutil.copymode(predecessor, move.source)

    def _finish(self, moves: Iterable[Move]) -> None:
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

    def _refuse_harm(self, new: list[Path], interim: list[Path], needed: dict[Path, Path]) -> None:
        if model := needed.get(entry_of(self.output)):
            raise BadInput(f"{self.output}: cannot be written: it is the external data of {model.name}")
        for file in (*new, *interim):
            if model := needed.get(entry_of(file)):
                cause = f"is needed by {model.name}"
            elif entry_of(file) == entry_of(self.output):
                cause = "would be the model itself"
            elif file.is_dir():
                cause = "is a folder"
            elif not self._is_inside(file):
                cause = "would be behind a link that leaves the model's folder"
            else:
                continue
            raise BadInput(f"{self.output}: its data file {file.name} {cause}: name another with --external-data")

    def _is_inside(self, file: Path) -> bool:
        return entry_of(file).is_relative_to(entry_of(self.output).parent)


def _needed_by_others(output: Path, source: Path | None) -> dict[Path, Path]:
    """Each entry that a model needs, and that model: `source` or one beside `output`, but not the one replaced."""
    return {
        entry: model
        for model in sorted({*output.parent.iterdir(), source or output})
        if entry_of(output) not in _entries_behind(model)
        for file in files_of(model)
        for entry in _entries_behind(file)
    }


def files_of(model: Path) -> list[Path]:
    """`model`, then the data files that it refers to; nothing if it is not a model."""
    try:
        if not model.is_file():
            return []
        source = File.at(model)
        with source.open() as file:
            if file.read(1) != MODEL_START:
                return []
        parsed = parse(source)
        check_header(parsed)
    except (BadInput, Malformed, OSError):
        return []
    locations = {entries_of(proto).get("location", "") for proto, _ in all_tensors(parsed) if is_external(proto)}
    return [model, *(model.parent / location for location in sorted(locations) if stays_inside(location))]


def entry_of(path: Path) -> Path:
    """The one name of what a rename to `path` replaces: a link itself, not its target."""
    return Path(realpath(path.parent), path.name)


def _entries_behind(path: Path) -> set[Path]:
    """What must stay for `path` to be read."""
    return {entry_of(path), Path(realpath(path))}
