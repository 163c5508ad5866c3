"""Several models and whole folders: where each model goes, and what is copied beside them."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shapeopt.api.optimize import optimize
from shapeopt.api.options import Options, Progress
from shapeopt.api.paths import check_paths
from shapeopt.api.source import PathLike
from shapeopt.errors import BadInput, refusing_os_errors
from shapeopt.formats.replacement import entry_of, files_of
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
    """The external data that several of the models refer to."""

    @staticmethod
    def of(paths: Sequence[PathLike], out_dir: PathLike) -> Tree:
        given, folder = [Path(path) for path in paths], Path(out_dir)
        models: list[tuple[Path, Path]] = []
        others: list[tuple[Path, Path]] = []
        for path, place in zip(given, _places(given)):
            if not path.is_dir():
                models.append((path, folder / place))
                continue
            files = [(file, folder / place / file.relative_to(path)) for file in _files_below(path, folder)]
            if not any(_is_model(file) for file, _ in files):
                raise BadInput(f"{path}: holds no .onnx file")
            for file, target in files:
                (models if _is_model(file) else others).append((file, target))
        readers = Counter(entry_of(file) for model, _ in models for file in files_of(model)[1:])
        copies = {to: file for file, to in others if entry_of(file) not in readers and entry_of(file) != entry_of(to)}
        shared = [file for file, count in readers.items() if count > 1]
        return Tree(folder, [model for model, _ in models], [output for _, output in models], copies, shared)

    def lay_out(self) -> None:
        """Make the folders, and copy what is neither a model nor its data."""
        for folder in sorted({self.folder, *(file.parent for file in (*self.outputs, *self.copies))}):
            with refusing_os_errors(f"{folder}: cannot be made a folder"):
                folder.mkdir(parents=True, exist_ok=True)
        for target, source in self.copies.items():
            with refusing_os_errors(f"{source}: cannot be copied to {target}"):
                _copy(source, target)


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
    options = replace(options, shared_data=(*options.shared_data, *tree.shared_data))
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
    return [optimize(model, to, options, progress=progress).report for model, to in zip(tree.models, tree.outputs)]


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
    """Links are followed. Hidden folders, such as .git, belong to other tools."""
    with refusing_os_errors(f"{folder}: cannot be read"):
        entries = sorted(folder.iterdir())
        yield from filter(Path.is_file, entries)
        above = (*above, folder.resolve())
        for entry in filter(Path.is_dir, entries):
            is_circular = any(each.is_relative_to(entry.resolve()) for each in above)
            if not (entry.name.startswith(".") or is_circular or entry.resolve() == out_dir.resolve()):
                yield from _files_below(entry, out_dir, above)


def _is_model(file: Path) -> bool:
    return file.suffix.lower() == ".onnx" and not file.name.startswith("._")  # macOS keeps attributes in those


def _copy(source: Path, target: Path) -> None:
    """The target is whole at any moment, and a link there is replaced, not written through."""
    partial = target.with_name(f".shapeopt-{os.urandom(4).hex()}")
    try:
        shutil.copy(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
