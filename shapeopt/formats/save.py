"""Write a model so that the output is always either the old model or the new one."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shapeopt.errors import BadInput
from shapeopt.formats.model import Model


@dataclass(frozen=True)
class Layout:
    external_data: str | bool = False
    max_shard_size: int | None = None
    single_file: bool = False


@dataclass
class Staged:
    path: Path
    size: int
    output: Path

    def commit(self) -> None:
        self.path.replace(self.output)


def check_writable(output: Path) -> None:
    if not output.parent.is_dir():
        raise BadInput(f"{output}: cannot be written: its folder does not exist")


@contextmanager
def stage(model: Model, output: Path, layout: Layout = Layout()) -> Iterator[Staged]:  # noqa: B008
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        path = Path(folder, output.name)
        yield Staged(path, path.write_bytes(model.to_proto().SerializeToString()), output)
