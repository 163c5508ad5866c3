"""Several models and whole folders: where each model goes, and what is copied beside them."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os.path import lexists, realpath
from pathlib import Path
from typing import Any

from shapeopt.api.optimize import optimize
from shapeopt.api.options import Options, Progress
from shapeopt.api.paths import check_paths
from shapeopt.api.source import PathLike
from shapeopt.errors import BadInput, refusing_os_errors
from shapeopt.formats.disk.entries import Entry, entries_behind, is_inside
from shapeopt.formats.reading.external import is_within_reach
from shapeopt.formats.writing import save
from shapeopt.formats.writing.readers import Reader, Readers, data_of, is_named_as_model, reader_at, readers_in
from shapeopt.formats.writing.replacement import Rename
from shapeopt.formats.writing.shards import has_same_bytes
from shapeopt.report.data import Report


@dataclass(frozen=True)
class Tree:
    """What optimizing some files and folders into one folder reads and writes."""

    folder: Path
    models: list[Path]
    outputs: list[Path]
    copies: dict[Path, Path]
    """From each other file to write, to its source."""
    shared_data: list[Path]
    """The data that several models may read, and the models that read into the output folder through links."""
    left_behind: dict[Path, str] = field(default_factory=dict)
    """Each file that is not copied, hidden ones aside, and why."""
    superseded: list[Path] = field(default_factory=list)
    """The shared data of the models that are replaced, which may lose its last reader."""

    @staticmethod
    def of(paths: Sequence[PathLike], out_dir: PathLike) -> Tree:
        given, folder = [Path(path) for path in paths], Path(out_dir)
        models: list[Rename] = []
        others: dict[Rename, Path] = {}  # and the folder that each was found in
        for path, place in zip(given, _places(given)):
            if not path.is_dir():
                models.append(Rename(path, folder / place))
                continue
            files = [Rename(file, folder / place / file.relative_to(path)) for file in _files_below(path, folder)]
            if not any(is_named_as_model(file.source) for file in files):
                raise BadInput(f"{path}: holds no .onnx file")
            # In place, a file that a linked folder shows twice is written once.
            for file in {(Entry(file.source), Entry(file.target)): file for file in files}.values():
                if is_named_as_model(file.source):
                    models.append(file)
                else:
                    others[file] = path
        with refusing_os_errors(f"{folder}: cannot be compared with what goes there"):
            return _Planner(folder, models, others).tree()

    def lay_out(self) -> None:
        """Make the folders, and copy what is neither one of the models nor their data."""
        for folder in sorted({self.folder, *(file.parent for file in (*self.outputs, *self.copies))}):
            with refusing_os_errors(f"{folder}: cannot be made a folder"):
                folder.mkdir(parents=True, exist_ok=True)
        models = {target: source for target, source in self.copies.items() if data_of(source) or reader_at(target)}
        for target, source in self.copies.items():
            if target not in models:
                with refusing_os_errors(f"{source}: cannot be copied to {target}"):
                    _copy(source, target)
        for target, source in models.items():
            try:
                save.copy_model(source, target, self.shared_data)
            except BadInput as error:
                self.left_behind[source] = str(error).removeprefix(f"{source}: ")

    def tidy(self, spared: Iterable[PathLike] = ()) -> None:
        """Once the models are written, remove the shared data that none reads any more, unless it is `spared`."""
        if self.superseded:
            readers = Readers([*self.models, *filter(reader_at, self.shared_data), *map(Path, spared)])
            for file in self.superseded:
                if not readers.of(file):
                    with suppress(OSError):  # the models are written, so this is no reason to fail
                        file.unlink()


class _Planner:
    """Finds out which model reads which file, and from that what is shared and what is copied."""

    def __init__(self, folder: Path, models: list[Rename], others: dict[Rename, Path]) -> None:
        self._folder, self._others = folder, others
        found = {file.source: reader for file in (*models, *others) if (reader := reader_at(file.source))}
        self._data = {entry for reader in found.values() for file in reader.data for entry in entries_behind(file)}
        # Data may be named as a model, too.
        self._readers = {
            path: each for path, each in found.items() if not each.is_damaged or Entry(path) not in self._data
        }
        self._models = [each for each in models if each.source in self._readers or each.source not in found]
        if models and not self._models:
            raise BadInput(f"{models[0].source}: is the external data of another file, not a model")
        self._damaged = [each.path for each in self._readers.values() if each.is_damaged]
        self._sound = [path for path, each in self._readers.items() if is_named_as_model(path) and not each.is_damaged]
        beside_outputs = (each for folder in {model.target.parent for model in models} for each in readers_in(folder))
        self._linked = [each.path for each in (*self._readers.values(), *beside_outputs) if self._reaches_in(each)]
        self._destination = Readers([*self._readers, *self._linked])

    def tree(self) -> Tree:
        # A link to a model is replaced first, while it still finds the old model and that one's data.
        links = Counter(entry for model in self._models for entry in entries_behind(model.source)[1:])
        models = sorted(self._models, key=lambda model: links[Entry(model.target)])
        staying = dict.fromkeys(file for file in self._others if Entry(file.source) == Entry(file.target))
        # Data is written together with its model, or not at all.
        moving = [file for file in self._others if file not in staying and Entry(file.source) not in self._data]
        causes = {file: cause for file in moving if (cause := self._why_not_copied(file))}
        readers = {Entry(path): reader for path, reader in self._readers.items()}.values()
        counts = Counter(entry for reader in readers for entry in set(map(Entry, reader.data)))
        shared = [entry.path for entry, count in counts.items() if count > 1]
        doubtful = [file.source for file in staying if self._damaged_above(file.source)]
        superseded = [
            file
            for model in models
            for file in (data_of(model.target) if shared else ())
            if counts[Entry(file)] > 1 and is_inside(file.parent, model.target.parent) and not self._damaged_above(file)
        ]
        return Tree(
            self._folder,
            [model.source for model in models],
            [model.target for model in models],
            {file.target: file.source for file in moving if file not in causes},
            list(dict.fromkeys([*shared, *doubtful, *self._linked])),
            {file.source: cause for file, cause in causes.items()},
            list(dict.fromkeys(superseded)),
        )

    def _why_not_copied(self, file: Rename) -> str:
        source, target = file
        if not source.exists():
            return "it is a link to a missing file"
        if not self._is_within_reach(source, self._others[file]):
            return "it is a link that leaves the folder"
        cause = self._why_kept(target, source)
        return "" if not cause or (has_same_bytes(target, source) and not target.is_symlink()) else cause

    def _why_kept(self, target: Path, source: Path) -> str:
        if lexists(target) and (damaged := self._damaged_above(source)):
            return f"it may be the data of the damaged {damaged}, and {target} exists"
        for reader in self._destination.of(target):
            if not (source in self._readers and Entry(target) in entries_behind(reader.path)):  # a model over a model
                return f"{target} is needed by {reader.path}"
        return ""

    def _is_within_reach(self, file: Path, root: Path) -> bool:
        """The rule for external data. A snapshot's files still end among its blobs when its models no longer do."""
        folder = Path(realpath(file)).parent
        return (
            is_inside(file, root)
            or any(is_within_reach(file, model) for model in self._sound if model.is_relative_to(root))
            or (folder.name == "blobs" and is_inside(file.parent, folder.with_name("snapshots")))
        )

    def _damaged_above(self, file: Path) -> Path | None:
        """A model that may read `file`, for all that is known."""
        entry = Entry(file)
        return next((m for m in self._damaged if entry.may_be_below(m.parent) or file.is_relative_to(m.parent)), None)

    def _reaches_in(self, reader: Reader) -> bool:
        """Whether it reads a file that may be replaced, and would not be found in the folders above that."""
        folders = {self._folder, *(model.target.parent for model in self._models)}
        strays = [entry for entry in reader.entries if not entry.path.is_relative_to(realpath(reader.path.parent))]
        return any(entry.may_be_below(folder) for entry in strays for folder in folders)


def optimize_folder(
    folder: PathLike,
    out_dir: PathLike,
    options: Options | None = None,
    *,
    progress: Progress = lambda _: None,
    **changes: Any,
) -> list[Report]:
    """Optimize each model below `folder` into the same place below `out_dir`, and copy the other files.

    It raises at the first model that fails, and those before it stay written.
    """
    tree = Tree.of([folder], out_dir)
    options = replace(options or Options(), **changes)
    spared = options.shared_data
    options = replace(options, shared_data=(*spared, *tree.shared_data))
    if not options.fail_if_changed:
        check_paths(
            tree.models,
            tree.outputs,
            input_data=options.input_data,
            custom_ops=options.custom_ops,
            choices=options.choices,
            tune=options.tune,
            copies=tree.copies,
        )
        tree.lay_out()
    try:
        reports = [
            optimize(model, to, options, progress=progress).report for model, to in zip(tree.models, tree.outputs)
        ]
    finally:
        if not options.fail_if_changed:
            tree.tidy(spared)
    reports[0].hints += (f"{file} is not copied: {cause}" for file, cause in tree.left_behind.items())
    return reports


def _places(paths: Sequence[Path]) -> list[Path]:
    """Where each goes below the output folder: under its name, or if names clash, as below the folder of them all."""
    if len(paths) == 1 and paths[0].is_dir():
        return [Path()]
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (a link keeps its own name)
    if len({path.name for path in whole}) == len(set(whole)):
        return [Path(path.name) for path in whole]
    common = os.path.commonpath([path.parent for path in whole])
    return [path.relative_to(common) for path in whole]


def _files_below(folder: Path, out_dir: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, and broken ones listed. What is hidden, such as .git or .env, belongs to other tools."""
    with refusing_os_errors(f"{folder}: cannot be read"):
        entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
        yield from (entry for entry in entries if entry.is_file() or not entry.exists())
        above = (*above, folder.resolve())
        for entry in filter(Path.is_dir, entries):
            is_circular = any(each.is_relative_to(entry.resolve()) for each in above)
            if not (is_circular or (out_dir.is_dir() and entry.samefile(out_dir))):
                yield from _files_below(entry, out_dir, above)


def _copy(source: Path, target: Path) -> None:
    """The target is whole at any moment, and a link there is replaced, not written through."""
    partial = target.with_name(f".shapeopt-{os.urandom(4).hex()}")
    try:
        shutil.copy(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
