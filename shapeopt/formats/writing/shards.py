"""Choose the data files of an output, and the place of each weight in them."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from shapeopt.errors import BadInput
from shapeopt.formats.disk.entries import Entry, is_inside
from shapeopt.formats.disk.stored import File, StoredTensor, raw_size
from shapeopt.formats.model import Model
from shapeopt.formats.reading.external import stays_inside
from shapeopt.formats.writing.replacement import INTERIM_SUFFIX
from shapeopt.ir.tensor import Tensor

# Large weights start on a page, to be mapped; small ones on a cache line, to keep the padding under a few percent.
_PAGE, _CACHE_LINE, _LARGE = 4096, 64, 1 << 20


@dataclass(frozen=True)
class Layout:
    """How to spread a model over files. By default as the input was, unless it outgrows one file."""

    external_data: str | bool = False  # or the name of the data file
    max_shard_size: int | None = None
    single_file: bool = False
    shared_data: Sequence[str | os.PathLike[str]] = ()  # data files that stay whole, or models whose data does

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
    is_present: bool = False  # and is in place already

    def size_with(self, tensor: Tensor) -> int:
        size = raw_size(tensor)
        return self.size + -self.size % (_PAGE if size >= _LARGE else _CACHE_LINE) + size

    def add(self, tensor: Tensor) -> None:
        self.size = self.size_with(tensor)
        self.offsets[tensor] = self.size - raw_size(tensor)


def plan_shards(
    model: Model, output: Path, layout: Layout, shared: Collection[str], is_free: Callable[[str], bool]
) -> list[Shard]:
    """The data files at the `shared` locations stay whole. Unless the user names one, new ones take free names."""
    tensors = list(dict.fromkeys(tensor for _, tensor in model.hollow_tensors()))
    wholes = [] if layout.asks_for_data_files else [_whole(model, each, tensors, output) for each in shared]
    wholes = [shard for shard in wholes if shard.offsets and (shard.is_present or is_free(shard.location))]
    tensors = [tensor for tensor in tensors if not any(tensor in shard.offsets for shard in wholes)]
    limit = layout.max_shard_size
    if isinstance(layout.external_data, str):
        return _fill(tensors, Path(layout.external_data).as_posix(), limit)
    plans: Iterable[list[Shard]] = (_fill(tensors, _own_location(output, attempt), limit) for attempt in count())
    if inherited := _inherited_locations(model, output, shared):
        as_read = _fill(tensors, min(inherited.values()), limit) if limit else _keep_shards(tensors, inherited)
        plans = chain([as_read], plans)
    taken = {location.removesuffix(INTERIM_SUFFIX) for location in shared}
    own = next(plan for plan in plans if all(each.location not in taken and is_free(each.location) for each in plan))
    return wholes + own


def possible_locations(source: Path, data: Iterable[Path], output: Path, external_data: str | bool) -> set[str]:
    """The names that `output`'s data may get, shard numbers aside. `data` is that of `source`."""
    if isinstance(external_data, str):
        return {external_data}
    locations = (file.relative_to(source.parent) for file in data if file.is_relative_to(source.parent))
    renamed = (_rename(location, source, output) for location in locations)
    return {_own_location(output, 0), _own_location(output, 1), *renamed} - {""}


def _own_location(output: Path, attempt: int) -> str:
    return f"{output.name}{'.own' * attempt}.data"


def _whole(model: Model, location: str, tensors: Sequence[Tensor], output: Path) -> Shard:
    """Unchanged weights stay where they are in a shared file."""
    file, target = model.data_files[location], output.parent / location
    offsets: dict[Tensor, int] = {t: t.offset for t in tensors if isinstance(t, StoredTensor) and t.file == file}
    # A link there may lead to data that is replaced, or out of the folder, where runtimes follow only a linked model.
    is_firm = is_inside(target, output.parent) and (not target.is_symlink() or Entry(target) == Entry(file.path))
    return Shard(location, offsets, file.size, file, is_present=is_firm and has_same_bytes(target, file.path))


def has_same_bytes(a: Path, b: Path) -> bool:
    return a.is_file() and (a.samefile(b) or filecmp.cmp(a, b, shallow=False))


def _fill(tensors: Iterable[Tensor], location: str, limit: int | None) -> list[Shard]:
    """Shards named as transformers.js expects: `location`, `location_1`, `location_2`..."""
    shards = [Shard(location)]
    for tensor in tensors:
        if limit and shards[-1].offsets and shards[-1].size_with(tensor) > limit:
            shards.append(Shard(f"{location}_{len(shards)}"))
        shards[-1].add(tensor)
    return [shard for shard in shards if shard.offsets]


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
    return [shard for shard in shards.values() if shard.offsets]


def _inherited_locations(model: Model, output: Path, shared: Collection[str]) -> dict[File, str]:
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
