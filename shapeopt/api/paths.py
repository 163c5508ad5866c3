"""Refuse to write over a file that the run needs."""

import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import TensorProto

from shapeopt.api.options import Options
from shapeopt.api.source import PathLike
from shapeopt.errors import BadInput
from shapeopt.formats.disk.entries import Entry, entries_behind
from shapeopt.formats.model import SMALL_BYTES, Model
from shapeopt.formats.reading.external import entries_of
from shapeopt.formats.writing.readers import Readers, data_of
from shapeopt.formats.writing.replacement import INTERIM_SUFFIX
from shapeopt.formats.writing.shards import possible_locations

_SHARD_ENDING = re.compile(rf"(_\d+)?({re.escape(INTERIM_SUFFIX)})?$")
Roles = dict[Hashable, str]  # what each file is to the run, by its identity


def check_paths(
    models: Sequence[PathLike],
    outputs: Sequence[PathLike] = (),
    reports: Sequence[PathLike] = (),
    *,
    input_data: Sequence[PathLike | Mapping[str, object]] = (),
    custom_ops: Sequence[PathLike] = (),
    external_data: str | bool = False,
    choices: PathLike | None = None,
    tune: bool = False,
    copies: Mapping[Path, Path] | None = None,
) -> None:
    """Raise BadInput if an output or a report is a file that the runs read or write otherwise.

    `outputs` holds the output of each model, or nothing. An output may be its own model.
    `copies` maps each other file that is written to its source.
    """
    sources, targets = [Path(model) for model in models], [Path(output) for output in outputs]
    _check_owners(sources, targets, copies or {})
    data = {source: data_of(source) for source in sources}
    if choices is not None and tune and len(sources) > 1:
        raise BadInput(f"--choices {choices}: holds the decisions for one model, so tune each with a file of its own")
    roles = _given_files(input_data, custom_ops, choices)
    for source in sources:
        roles |= _roles(data[source], f"the external data of {source}")
    for target in targets:
        _refuse(target, roles, "cannot be written")
    for target in targets:
        roles |= _roles(data_of(target) if reports else (), f"the external data of {target}")
    roles |= _roles(sources, "a model") | _roles(targets, "an output")
    roles |= _roles((copies or {}).values(), "a file to copy")
    for copy, source in (copies or {}).items():
        if _identity(copy) != _identity(source):
            _refuse(copy, roles, "cannot be written")
    roles |= _roles(copies or (), "a copy")
    readers = Readers()
    for report in map(Path, reports):
        _refuse(report, roles, "cannot hold a report")
        roles[_identity(report)] = "another report"
        for source, target in zip(sources, targets):
            if _may_be_shard(report, target, possible_locations(source, data[source], target, external_data)):
                raise BadInput(f"{report}: cannot hold a report: it is the external data of {target}")
        if os.path.isfile(report) and (found := readers.of(report.resolve())):  # noqa: PTH113 (it raises nothing)
            raise BadInput(f"{report}: cannot hold a report: it is needed by {found[0].path}")


def _check_owners(sources: Sequence[Path], targets: Sequence[Path], copies: Mapping[Path, Path]) -> None:
    """Each name is written once, and over no model but its own, to which others may be links."""
    written: dict[Entry, Path] = {}
    needed = {entry: source for source in sources for entry in entries_behind(source)}
    for target, source in (*zip(targets, sources), *copies.items()):
        entry = Entry(target)
        if owner := written.get(entry) or (entry not in entries_behind(source) and needed.get(entry)):
            raise BadInput(f"{target}: is needed by both {owner} and {source}")
        written[entry] = source


def check_output(output: Path, model: Model, options: Options) -> None:
    data = [file.path for file in model.data_files.values()]
    _refuse(output, _roles(data, f"the external data of {model.path and model.path.name}"), "cannot be written")
    check_spared([output], options)


def check_spared(written: Iterable[Path], options: Options) -> None:
    """Raise BadInput if a feed, a library or the choices file is among the files to be `written`."""
    roles = _given_files(options.input_data, options.custom_ops, options.choices)
    for file in written:
        _refuse(file, roles, "cannot be written")


def _given_files(
    input_data: Sequence[PathLike | Mapping[str, object]], custom_ops: Sequence[PathLike], choices: PathLike | None
) -> Roles:
    feeds = [Path(source) for source in input_data if not isinstance(source, Mapping)]
    files = [*feeds, *(file for folder in feeds for file in _test_data_files(folder))]
    roles = _roles(files, "given as --input-data") | _roles(map(Path, custom_ops), "given as --custom-ops")
    return roles | _roles([] if choices is None else [Path(choices)], "given as --choices")


def _test_data_files(folder: Path) -> Iterator[Path]:
    """The inputs and outputs in a test_data_set folder, and their external data."""
    with suppress(OSError):
        for file in folder.glob("*put_*.pb"):
            yield file
            with suppress(OSError, DecodeError):
                if file.is_file() and file.stat().st_size <= SMALL_BYTES:
                    yield folder / entries_of(TensorProto.FromString(file.read_bytes())).get("location", "")


def _may_be_shard(file: Path, output: Path, locations: Iterable[str]) -> bool:
    path = os.path.realpath(file)
    firsts = {entries_behind(output.parent / location)[-1] for location in locations}
    return any(
        Entry(Path(name)) in firsts for name in (path, path.removesuffix(INTERIM_SUFFIX), _SHARD_ENDING.sub("", path))
    )


def _roles(files: Iterable[Path], role: str) -> Roles:
    return dict.fromkeys(map(_identity, files), role)


def _refuse(file: Path, roles: Roles, verdict: str) -> None:
    if role := roles.get(_identity(file)):
        raise BadInput(f"{file}: {verdict}: it is {role}")


def _identity(file: Path) -> Hashable:
    """The same for all names of one file: through links of both kinds, and before it exists."""
    try:
        status = file.stat()
    except OSError:
        return entries_behind(file)[-1]
    except ValueError:  # no file has such a name
        return file
    return status.st_dev, status.st_ino
