"""Write a model in a hidden folder, to be verified there and then moved into place."""

from __future__ import annotations

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from onnx.checker import MAXIMUM_PROTOBUF

from shapeopt.errors import BadInput, refusing_os_errors
from shapeopt.formats import serialize, wire
from shapeopt.formats.model import Model
from shapeopt.formats.replacement import Move, Replacement
from shapeopt.formats.shards import INTERIM_SUFFIX, Layout, Shard, plan_shards
from shapeopt.formats.validate import NOT_UTF8, is_utf8

__all__ = ["Layout", "Staged", "check_writable", "stage"]

_THIS_RUN = os.urandom(4).hex()


@contextmanager
def stage(model: Model, output: Path, layout: Layout = Layout()) -> Iterator[Staged]:  # noqa: B008 (it is frozen)
    """Write `model` beside `output`. Unless the result is committed, nothing changes and nothing is left."""
    check_writable(output)
    with _writing(output):
        contents, shards = _arrange(model, output, layout)
    folder = output.with_name(f"{_staging_prefix(output)}{_THIS_RUN}-{os.urandom(4).hex()}")
    try:
        with _writing(output):
            present = [each for each in shards if each.copy_of and (output.parent / each.location).exists()]
            new = [shard.location for shard in shards if shard not in present]
            spared = [*(output.parent / shard.location for shard in present), *map(Path, layout.shared_data)]
            replacement = Replacement(output, new, model.path, spared)
            _remove_leftovers(output)
            path = folder / "model" / output.name
            serialize.write(path, contents)
            for shard in shards:
                serialize.write(path.parent / shard.location, serialize.shard_contents(shard))
        size = wire.total_size(contents) + sum(shard.size for shard in shards)
        yield Staged(path, size, model, [shard for shard in shards if shard not in present], present, replacement)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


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
    _shards: list[Shard]
    _present: list[Shard]  # shared files that are in place already
    _replacement: Replacement

    @property
    def data_files(self) -> list[Path]:
        """Where the weights will be."""
        return [self._move(shard).target for shard in self._shards]

    def check_intact(self) -> None:
        if not all(file.exists() for file in (self.path, *(self._move(shard).source for shard in self._shards))):
            raise BadInput(
                f"{self._replacement.output}: cannot be written: its staged files were removed, "
                "as happens when another run writes the same output"
            )

    def commit(self) -> None:
        """Make this the output. Close its sessions first: Windows does not rename open files."""
        self.check_intact()
        output = self._replacement.output
        with _writing(output):
            taken = [shard for shard in self._shards if self._replacement.is_in_use(shard.location)]
            free = [shard for shard in self._shards if shard not in taken]
            moves = [self._move(shard) for shard in free]
            if taken:
                moves += self._write_interim(free, taken)
                moves += map(self._move, taken)
            self._replacement.carry_out([*moves, Move(self.path, output)])

    def _move(self, shard: Shard) -> Move:
        return Move(self.path.parent / shard.location, self._replacement.output.parent / shard.location)

    def _write_interim(self, free: list[Shard], taken: list[Shard]) -> list[Move]:
        """Two files cannot be replaced at once, so a model with copies of the `taken` shards stands in meanwhile."""
        folder, output = self.path.parent.parent, self._replacement.output
        copies = [replace(shard, location=shard.location + INTERIM_SUFFIX) for shard in taken]
        moves = [Move(folder / str(index), output.parent / copy.location) for index, copy in enumerate(copies)]
        for shard, move in zip(taken, moves):
            shutil.copyfile(self._move(shard).source, move.source)
        serialize.write(
            folder / "interim", serialize.with_external_weights(self._model, [*self._present, *free, *copies])
        )
        return [*moves, Move(folder / "interim", output)]


def _arrange(model: Model, output: Path, layout: Layout) -> tuple[Sequence[wire.Piece], list[Shard]]:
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
    shards = plan_shards(model, output, layout)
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
