import shlex
from typing import NamedTuple

import pytest
from api.models import cluttered, saved
from shapeopt_cli.main import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, which holds `m.onnx`."""
    monkeypatch.chdir(tmp_path)
    return saved(cluttered(), tmp_path / "m.onnx").parent


@pytest.fixture
def command(folder, capsys, monkeypatch):
    monkeypatch.setattr("shapeopt_cli.terminal.LONG_WORK", float("inf"))
    return lambda line: Outcome(run(shlex.split(line)), *capsys.readouterr())
