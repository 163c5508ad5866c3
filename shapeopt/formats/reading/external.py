"""Find the bytes of a model's external tensors, and no others."""

from os.path import realpath
from pathlib import Path

from onnx import TensorProto

from shapeopt.formats.disk.entries import is_inside
from shapeopt.formats.disk.stored import File, StoredTensor, raw_size
from shapeopt.formats.reading.parse import OWN_FILE
from shapeopt.formats.reading.validate import Malformed, check_raw_size, declared_tensor, look_alike


class ExternalData:
    """The files that the model in `source` refers to."""

    def __init__(self, source: File) -> None:
        self.files: dict[str, File] = {}
        self._source = source
        self._tensors: dict[object, StoredTensor] = {}

    def tensor(self, proto: TensorProto) -> StoredTensor:
        """The data of `proto`. Tied weights, which name the same bytes, get the same tensor."""
        declared, entries = declared_tensor(proto), entries_of(proto)
        if declared.dtype.hasobject:
            raise Malformed(f"tensor {proto.name!r} holds strings, which cannot be external data")
        location, offset, length = entries.get("location"), entries.get("offset", "0"), entries.get("length", "0")
        if not (location and offset.isdecimal() and length.isdecimal()):
            raise Malformed(f"tensor {proto.name!r} has no valid place for its external data: {entries}")
        if int(length):
            check_raw_size(proto, declared, int(length))
        file, end = self._file(location), int(offset) + raw_size(declared)
        if end > file.size:
            raise Malformed(f"its external data {location!r} {_why_short(file, end)}")
        place = (declared.dtype, declared.shape, file, int(offset))
        return self._tensors.setdefault(place, StoredTensor(*place))

    def _file(self, location: str) -> File:
        if location == OWN_FILE:
            return self._source
        if location not in self.files:
            self.files[location] = File.at(_locate(self._source.path, location))
        return self.files[location]


def entries_of(proto: TensorProto) -> dict[str, str]:
    """The external data entries of `proto`, without those that are not UTF-8, which protobuf gives as bytes."""
    return {entry.key: entry.value for entry in proto.external_data if isinstance(entry.value, str)}


def stays_inside(location: str) -> bool:
    """Whether, links aside, `location` names something in the folder that it is relative to."""
    path = Path(location)
    return bool(path.name) and not path.anchor and ".." not in path.parts and "\0" not in location


def is_within_reach(file: Path, model: Path) -> bool:
    """Whether the links of `file` stay in the model's folder, or end where the model's do, as in a hub's cache."""
    return is_inside(file, model.parent) or Path(realpath(file)).parent == Path(realpath(model)).parent


def _locate(model: Path, location: str) -> Path:
    if not stays_inside(location):
        raise Malformed(f"its external data {location!r} is not in the model's folder")
    path = model.parent / location
    if not path.is_file():
        raise Malformed(f"its external data {location!r} is {'not a file' if path.exists() else 'missing'}")
    if not is_within_reach(path, model):
        raise Malformed(f"its external data {location!r} is a link that leaves the model's folder")
    return path


def _why_short(file: File, needed: int) -> str:
    with file.open() as data:
        kind = look_alike(data.read(64))
    return f"is {kind}" if kind else f"is cut off: it has {file.size:,} bytes, and at least {needed:,} are needed"
