"""Names are compared as the file system compares them, which for macOS is imitated here."""

import io
import os
import unicodedata
from pathlib import Path

import pytest
from formats.weighted import names, resave, weighted, write

import shapeopt
from shapeopt.formats.disk.entries import Entry
from shapeopt.formats.reading.load import load

SPELLINGS = [("w.data", "W.DATA"), ("caf\u00e9", "cafe\u0301"), ("sub/w", "SUB/w")]


@pytest.fixture
def folding(tmp_path, monkeypatch):
    """A folder in which neither the case of a name matters nor its Unicode form."""

    listdir = os.listdir

    def fold(name):
        return unicodedata.normalize("NFD", name.lower())

    def as_stored(path):
        if not (isinstance(path, str | Path) and Path(path).is_relative_to(tmp_path)):
            return path
        stored = tmp_path
        for part in Path(path).relative_to(tmp_path).parts:
            listed = listdir(stored) if os.access(f"{stored}/", os.R_OK) else []
            stored /= next((name for name in listed if fold(name) == fold(part)), part)
        return stored

    def folded(call):
        return lambda *arguments, **keywords: call(*map(as_stored, arguments), **keywords)

    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "listdir", "scandir", "mkdir", "replace", "unlink"):
            patch.setattr(os, name, folded(getattr(os, name)))
        patch.setattr(io, "open", folded(io.open))
        patch.setattr("builtins.open", io.open)
        yield tmp_path


@pytest.mark.parametrize(("old", "new"), SPELLINGS)
def test_data_that_is_only_respelled_stays(folding, old, new):
    path = write(folding / "m.onnx", old)
    assert load(resave(path, path, external_data=new)).to_proto() == weighted()
    assert len(names(folding)) == 2


@pytest.mark.parametrize(("old", "new"), [*SPELLINGS, ("w", "M.ONNX")])
def test_another_spelling_does_not_reach_a_needed_file(folding, old, new):
    other = write(folding / "other.onnx", old, model=weighted(3))
    with pytest.raises(shapeopt.BadInput, match=r"is needed by other|would be the model itself"):
        resave(other, folding / "m.onnx", external_data=new)
    assert load(other).to_proto() == weighted(3)


def test_two_outputs_do_not_share_a_name(folding):
    with pytest.raises(shapeopt.BadInput, match="is needed by both"):
        shapeopt.check_paths(["a", "b"], [folding / "out/m.onnx", folding / "out/M.onnx"])
    assert names(folding) == []


def test_spellings_differ_where_the_file_system_says_so(tmp_path):
    (tmp_path / "w").touch()
    if (tmp_path / "W").exists():
        pytest.skip("this file system ignores case")
    assert Entry(tmp_path / "new") != Entry(tmp_path / "NEW")
    assert Entry(tmp_path / "w") != Entry(tmp_path / "W")
    (tmp_path / "W").hardlink_to(tmp_path / "w")
    assert Entry(tmp_path / "w") != Entry(tmp_path / "W")
