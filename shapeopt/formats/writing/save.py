"""Write a model in a hidden folder, to be verified there and then moved into place."""

from __future__ import annotations

import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from onnx.checker import MAXIMUM_PROTOBUF

from shapeopt.errors import BadInput, refusing_os_errors
from shapeopt.formats.disk import wire
from shapeopt.formats.disk.entries import Entry, entries_behind
from shapeopt.formats.model import Model
from shapeopt.formats.reading.load import load
from shapeopt.formats.reading.validate import NOT_UTF8, is_utf8
from shapeopt.formats.writing import serialize
from shapeopt.formats.writing.replacement import INTERIM_SUFFIX, Rename, Replacement
from shapeopt.formats.writing.shards import Layout, Shard, plan_shards

__all__ = ["Layout", "Staged", "check_writable", "copy_model", "stage", "write"]

_THIS_RUN = os.urandom(4).hex()


@contextmanager
def stage(model: Model, output: Path, layout: Layout = Layout()) -> Iterator[Staged]:  # noqa: B008 (it is frozen)
    """Write `model` beside `output`. Unless the result is committed, nothing changes and nothing is left."""
    check_writable(output)
    folder = output.with_name(f"{_staging_prefix(output)}{_THIS_RUN}-{os.urandom(4).hex()}")
    path = folder / "model" / output.name
    try:
        with _writing(output):
            replacement = _replacement(model, output, layout)
            shared = _shared_locations(model, layout, replacement)
            contents, shards = _arrange(model, output, layout, shared, lambda each: not replacement.obstacle(each))
            _check(replacement, shards)
            _remove_leftovers(output)
            _write(path, contents, shards)
        yield Staged(path, wire.total_size(contents) + sum(each.size for each in shards), model, output, layout, shards)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write(model: Model, path: Path) -> Path:
    """Write `model` into an empty folder that nothing else uses."""
    with _writing(path):
        _write(path, *_arrange(model, path, Layout(), (), lambda location: location != path.name))
    return path


def copy_model(source: Path, output: Path, shared_data: Sequence[Path]) -> None:
    """Copy a model with its data. Only if the data cannot keep its names is the model's own file written anew."""
    model = load(source)
    data = [file.path for file in model.data_files.values()]
    with stage(model, output, Layout(shared_data=[*shared_data, *data])) as staged:
        if {shard.location for shard in staged.shards if shard.copy_of} == set(model.data_files):
            with _writing(output):
                shutil.copyfile(source, staged.path)
        staged.commit()


def check_writable(output: Path) -> None:
    if not is_utf8(output.absolute()):
        raise BadInput(f"{output}: cannot be written: {NOT_UTF8}")
    if output.suffix.lower() == ".ort":
        raise BadInput(f"{output}: cannot be written: it would be ONNX, but onnxruntime takes .ort for its own format")
    with _writing(output):
        if output.exists() and not output.is_file():
            raise BadInput(f"{output}: cannot be written: it is {'a folder' if output.is_dir() else 'no regular file'}")
        if output.exists() and not os.access(output, os.W_OK):
            raise BadInput(f"{output}: cannot be written: it is read-only")
        if not output.parent.is_dir():
            raise BadInput(f"{output}: cannot be written: its folder does not exist")
        tempfile.TemporaryFile(dir=output.parent).close()


@dataclass(frozen=True)
class Staged:
    path: Path  # a complete model
    size: int  # of all its files
    _model: Model
    _output: Path
    _layout: Layout
    shards: list[Shard]

    @property
    def data_files(self) -> list[Path]:
        """Where weights will be written."""
        return [self._move(shard).target for shard in self.shards if not shard.is_present]

    def check_intact(self) -> None:
        if not all(file.exists() for file in (self.path, *(self._move(shard).source for shard in self.shards))):
            raise BadInput(
                f"{self._output}: cannot be written: its staged files were removed, "
                "as happens when another run writes the same output"
            )

    def commit(self) -> None:
        """Make this the output. Close its sessions first: Windows does not rename open files."""
        self.check_intact()
        with _writing(self._output):
            replacement = _replacement(self._model, self._output, self._layout)  # other runs may have written since
            _check(replacement, self.shards)
            new = [shard for shard in self.shards if not shard.is_present]
            taken = [shard for shard in new if replacement.is_in_use(shard.location)]
            moves = [self._move(shard) for shard in new if shard not in taken]
            if taken:
                moves += self._write_interim(taken)
                moves += map(self._move, taken)
            replacement.carry_out([*moves, Rename(self.path, self._output)], [shard.location for shard in self.shards])

    def _move(self, shard: Shard) -> Rename:
        return Rename(self.path.parent / shard.location, self._output.parent / shard.location)

    def _write_interim(self, taken: list[Shard]) -> list[Rename]:
        """Two files cannot be replaced at once, so a model with copies of the `taken` shards stands in meanwhile."""
        folder, output = self.path.parent.parent, self._output
        copies = [replace(shard, location=shard.location + INTERIM_SUFFIX) for shard in taken]
        moves = [Rename(folder / str(index), output.parent / copy.location) for index, copy in enumerate(copies)]
        for shard, move in zip(taken, moves):
            shutil.copyfile(self._move(shard).source, move.source)
        others = [shard for shard in self.shards if shard not in taken]
        serialize.write(folder / "interim", serialize.with_external_weights(self._model, [*others, *copies]))
        return [*moves, Rename(folder / "interim", output)]


def _replacement(model: Model, output: Path, layout: Layout) -> Replacement:
    return Replacement(output, model.path, map(Path, layout.shared_data))


def _check(replacement: Replacement, shards: Sequence[Shard]) -> None:
    new = [shard.location for shard in shards if not shard.is_present]
    replacement.check(new, has_data=bool(shards))


def _shared_locations(model: Model, layout: Layout, replacement: Replacement) -> list[str]:
    """The data files of `model` that are said to be shared, or that would be replaced but for another reader."""
    given = {Entry(Path(path)) for path in layout.shared_data}
    return [
        location
        for location, file in model.data_files.items()
        if not given.isdisjoint(entries_behind(file.path))
        or (replacement.is_in_place and replacement.other_reader(file.path))
    ]


def _write(path: Path, contents: Sequence[wire.Piece], shards: Sequence[Shard]) -> None:
    serialize.write(path, contents)
    for shard in shards:
        serialize.write(path.parent / shard.location, serialize.shard_contents(shard))


def _arrange(
    model: Model, output: Path, layout: Layout, shared: Collection[str], is_free: Callable[[str], bool]
) -> tuple[Sequence[wire.Piece], list[Shard]]:
    """The contents of the model's own file, and its data files."""
    if layout.single_file or not (layout.asks_for_data_files or model.data_files):
        contents = serialize.with_inline_weights(model)
        size = wire.total_size(contents)
        if size < MAXIMUM_PROTOBUF:
            return contents, []
        if layout.single_file:
            raise BadInput(
                f"{output}: {size:,} bytes do not fit in one ONNX file, which holds 2 GB: drop --single-file"
            )
    if isinstance(layout.external_data, str) and not is_utf8(layout.external_data):
        raise BadInput(f"--external-data {layout.external_data}: {NOT_UTF8}")
    shards = plan_shards(model, output, layout, shared, is_free)
    return serialize.with_external_weights(model, shards), shards


def _staging_prefix(output: Path) -> str:
    return f".shapeopt-{zlib.crc32(os.fsencode(output.name)):08x}-"


def _remove_leftovers(output: Path) -> None:
    """Remove what killed runs have staged for `output`."""
    prefix = _staging_prefix(output)
    for folder in output.parent.glob(f"{prefix}*"):
        if not folder.name.startswith(prefix + _THIS_RUN):
            shutil.rmtree(folder, ignore_errors=True)


def _writing(output: Path) -> AbstractContextManager[None]:
    return refusing_os_errors(f"{output}: cannot be written")
