"""The names in folders, which are what a rename replaces, compared as the file system compares them."""

from __future__ import annotations

import os
import tempfile
import unicodedata
from contextlib import suppress
from os.path import islink, lexists, realpath
from pathlib import Path


class Entry:
    """A name in a folder, whether it exists or not. A link is not its target, and two hard links are two entries."""

    def __init__(self, path: Path) -> None:
        self.path = Path(realpath(path.parent), path.name)
        self._folded = _fold(self.path)

    def __hash__(self) -> int:
        return hash(self._folded)

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Entry) and self._folded == other._folded):
            return False
        return self.path == other.path or _are_one_name(self.path, other.path)

    def may_be_below(self, folder: Path) -> bool:
        return self._folded.is_relative_to(_fold(Path(realpath(folder))))


def entries_behind(path: Path) -> list[Entry]:
    """What must stay for `path` to be read: its own entry, and each one that its links lead to."""
    entries: list[Entry] = []
    while (entry := Entry(path)) not in entries:
        entries.append(entry)
        if islink(entry.path):  # noqa: PTH114 (it raises nothing)
            path = entry.path.parent / entry.path.readlink()
    return entries


def is_inside(file: Path, folder: Path) -> bool:
    """Whether `file` is below `folder` once all links are followed."""
    return Path(realpath(file)).is_relative_to(realpath(folder))


def _fold(path: Path) -> Path:
    """The same for all spellings that some file system takes for one name."""
    return Path(unicodedata.normalize("NFD", str(path).casefold()))


def _are_one_name(a: Path, b: Path) -> bool:
    """Ask the file system about two spellings."""
    if not (lexists(a) or lexists(b)):
        folder = next(each for each in a.parents if each.is_dir() and each in b.parents)
        with suppress(OSError), tempfile.TemporaryDirectory(prefix=".shapeopt-", dir=folder) as trial:
            (trial / a.relative_to(folder)).mkdir(parents=True)
            return (trial / b.relative_to(folder)).exists()
    if not (lexists(a) and lexists(b) and os.path.samestat(a.lstat(), b.lstat()) and a.parent.samefile(b.parent)):
        return False
    return sum(each.name in (a.name, b.name) for each in a.parent.iterdir()) < 2  # two would be hard links
