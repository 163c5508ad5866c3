"""Choose the data files of an output, and the place of each weight in them."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shapeopt.errors import BadInput
from shapeopt.formats.external import stays_inside
from shapeopt.formats.model import Model
from shapeopt.formats.stored import File, StoredTensor, raw_size
from shapeopt.ir.tensor import Tensor

INTERIM_SUFFIX = ".interim"  # of a data file while its real name is still taken

# Large weights start on a page, to be mapped; small ones on a cache line, to keep the padding under a few percent.
_PAGE, _CACHE_LINE, _LARGE = 4096, 64, 1 << 20


@dataclass(frozen=True)
class Layout:
    """How to spread a model over files. By default as the input was, unless it outgrows one file."""

    external_data: str | bool = False  # or the name of the data file
    max_shard_size: int | None = None
    single_file: bool = False
    shared_data: Sequence[str | os.PathLike[str]] = ()  # data files that other models need too, and so stay whole

    def __post_init__(self) -> None:
        if self.max_shard_size is not None and self.max_shard_size <= 0:
            raise BadInput(f"--max-shard-size must be positive, not {self.max_shard_size}")
        if self.single_file and self.asks_for_data_files:
            raise BadInput("--single-file excludes --external-data and --max-shard-size")
        if isinstance(self.external_data, str) and not stays_inside(self.external_data):
            raise BadInput(f"--external-data {self.external_data!r} must name a file in the output's folder")

    @property
    def asks_for_data_files(self) -> bool:
        return bool(self.external_data or self.max_shard_size)


@dataclass
class Shard:
    """A data file to be written."""

    location: str
    offsets: dict[Tensor, int] = field(default_factory=dict)
    size: int = 0
    copy_of: File | None = None  # a shared file, which keeps every byte

    def size_with(self, tensor: Tensor) -> int:
        size = raw_size(tensor)
        return self.size + -self.size % (_PAGE if size >= _LARGE else _CACHE_LINE) + size

    def add(self, tensor: Tensor) -> None:
        self.size = self.size_with(tensor)
        self.offsets[tensor] = self.size - raw_size(tensor)


def plan_shards(model: Model, output: Path, layout: Layout) -> list[Shard]:
    tensors = list(dict.fromkeys(tensor for _, tensor in model.hollow_tensors()))
    shared = shared_files(model, layout)
    inherited = _inherited_locations(model, output, shared)
    own_name = f"{output.name}.data" if f"{output.name}.data" not in shared else f"{output.name}.own.data"
    copies = [] if layout.asks_for_data_files else _copies(tensors, shared, output)
    tensors = [tensor for tensor in tensors if not any(tensor in copy.offsets for copy in copies)]
    if isinstance(layout.external_data, str):
        shards = _fill(tensors, Path(layout.external_data).as_posix(), layout.max_shard_size)
    elif layout.max_shard_size or not inherited:
        shards = _fill(tensors, min(inherited.values(), default=own_name), layout.max_shard_size)
    else:
        shards = _keep_shards(tensors, inherited)
    return [shard for shard in (*copies, *shards) if shard.offsets]


def shared_files(model: Model, layout: Layout) -> dict[str, File]:
    """The data files of `model` that stay whole, by location."""
    shared = {os.path.realpath(path) for path in layout.shared_data}
    return {location: file for location, file in model.data_files.items() if os.path.realpath(file.path) in shared}


def _copies(tensors: Sequence[Tensor], shared: dict[str, File], output: Path) -> list[Shard]:
    """Unchanged weights stay where they are in a shared file, unless its name is taken by other contents."""
    stored = [tensor for tensor in tensors if isinstance(tensor, StoredTensor)]
    return [
        Shard(location, {tensor: tensor.offset for tensor in stored if tensor.file == file}, file.size, file)
        for location, file in shared.items()
        if not (target := output.parent / location).exists() or _has_same_bytes(target, file.path)
    ]


def _has_same_bytes(a: Path, b: Path) -> bool:
    return a.samefile(b) or filecmp.cmp(a, b, shallow=False)


def possible_locations(source: Path, locations: Iterable[Path], output: Path, external_data: str | bool) -> set[str]:
    """The names that `output`'s data may get, shard numbers aside. `locations` are those of `source`."""
    if isinstance(external_data, str):
        return {external_data}
    renamed = (_rename(location, source, output) for location in locations)
    return {f"{output.name}.data", f"{output.name}.own.data", *renamed} - {""}


def _fill(tensors: Iterable[Tensor], location: str, limit: int | None) -> list[Shard]:
    """Shards named as transformers.js expects: `location`, `location_1`, `location_2`..."""
    shards = [Shard(location)]
    for tensor in tensors:
        if limit and shards[-1].offsets and shards[-1].size_with(tensor) > limit:
            shards.append(Shard(f"{location}_{len(shards)}"))
        shards[-1].add(tensor)
    return shards


def _keep_shards(tensors: Iterable[Tensor], locations: dict[File, str]) -> list[Shard]:
    """An unchanged weight stays in its shard, and a new one goes where the most room was left."""
    shards = {file: Shard(location) for file, location in locations.items()}
    new = []
    for tensor in tensors:
        if isinstance(tensor, StoredTensor) and tensor.file in shards:
            shards[tensor.file].add(tensor)
        else:
            new.append(tensor)
    for tensor in sorted(new, key=raw_size, reverse=True):
        shards[max(shards, key=lambda file: file.size - shards[file].size)].add(tensor)
    return list(shards.values())


def _inherited_locations(model: Model, output: Path, shared: dict[str, File]) -> dict[File, str]:
    """The output's name for each unshared data file of the input; none, unless all have one, each its own."""
    if model.path is None:
        return {}
    locations = {
        file: _rename(Path(location.removesuffix(INTERIM_SUFFIX)), model.path, output)
        for location, file in model.data_files.items()
        if location not in shared
    }
    return locations if len(set(locations.values()) - {""}) == len(locations) else {}


def _rename(location: Path, source: Path, output: Path) -> str:
    """What `location` is to `source`, for `output`. Empty if it is not named after a model."""
    if source.name == output.name:
        return location.as_posix()
    if match := re.fullmatch(rf"(?:{re.escape(source.name)}|.*\.onnx)([._-].+)", location.name, re.IGNORECASE):
        return output.name + match[1]
    if match := re.fullmatch(rf"{re.escape(source.stem)}([._-].+)", location.name):
        return output.stem + match[1]
    return ""
