import errno
import os
import shutil
import stat
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from formats.weighted import contents, hugging_face_cache, names, resave, save, scale_of, weighted, write

from shapeopt.errors import BadInput
from shapeopt.formats.reading.load import load
from shapeopt.formats.writing.save import Layout, check_writable, stage
from shapeopt.ir.tensor import Tensor

LAYOUTS = [(), ("m.onnx.data",), ("m.onnx_data", "m.onnx_data_1"), ("a", "b", "c")]


def doubled(path):
    model = load(path)
    return replace(model, weights={key: Tensor.of(tensor.array() * 2) for key, tensor in model.weights.items()})


def before_each(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (action(), original(*args, **kwargs))[1])


def fail_once(step, error):
    calls = count()

    def action():
        if next(calls) == step:
            raise error

    return action


@pytest.mark.parametrize("locations", LAYOUTS)
def test_a_kill_at_any_moment_leaves_a_whole_model_and_the_next_run_tidies_up(tmp_path, monkeypatch, locations):
    path, moments = write(tmp_path / "live/m.onnx", *locations), []
    with monkeypatch.context() as patch:
        for step in ("replace", "unlink"):
            before_each(
                patch, Path, step, lambda: moments.append(shutil.copytree(path.parent, tmp_path / str(len(moments))))
            )
        save(doubled(path), path)
    moments.append(path.parent)
    scales = [scale_of(folder / "m.onnx") for folder in moments]
    assert scales == sorted(scales)
    assert set(scales) == {1, 2}
    monkeypatch.setattr("shapeopt.formats.writing.save._THIS_RUN", "next")
    for folder, scale in zip(moments, scales):
        assert scale_of(resave(folder / "m.onnx", folder / "m.onnx")) == scale
        assert names(folder) == sorted(["m.onnx", *locations])


@pytest.mark.parametrize("step", range(4))
def test_ctrl_c_between_renames_finishes_them(tmp_path, monkeypatch, step):
    path = write(tmp_path / "m.onnx", "m.onnx.data")
    before_each(monkeypatch, Path, "replace", fail_once(step, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        save(doubled(path), path)
    assert scale_of(path) == 2
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]


@pytest.mark.parametrize("step", [2, 3])
def test_a_failure_after_the_switch_is_no_failure(tmp_path, monkeypatch, step):
    path = write(tmp_path / "m.onnx", "m.onnx.data")
    before_each(monkeypatch, Path, "replace", fail_once(step, OSError(errno.ENOSPC, "No space left on device")))
    assert scale_of(save(doubled(path), path)) == 2


@pytest.mark.parametrize(
    ("owner", "name", "step"),
    [(Path, "mkdir", 1), (shutil, "copyfile", 0), (os, "fsync", 2), (Path, "replace", 0), (Path, "replace", 1)],
)
def test_a_full_disk_changes_nothing(tmp_path, monkeypatch, owner, name, step):
    path = write(tmp_path / "m.onnx", "m.onnx.data")
    before = contents(tmp_path)
    before_each(monkeypatch, owner, name, fail_once(step, OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(BadInput, match=r"m\.onnx: cannot be written: No space left on device"):
        save(doubled(path), path)
    assert contents(tmp_path) == before
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]


@pytest.mark.parametrize("locations", LAYOUTS[:2])
def test_a_model_whose_files_were_replaced_reads_nothing(tmp_path, locations):
    path = write(tmp_path / "m.onnx", *locations)
    stale = load(path)
    save(doubled(path), path)
    with pytest.raises(BadInput, match="has changed since the model was loaded"):
        stale.to_proto()


def test_data_that_is_no_longer_needed_goes(tmp_path):
    path = write(tmp_path / "m.onnx", "a", "b")
    assert scale_of(resave(path, path, single_file=True)) == 1
    assert names(tmp_path) == ["m.onnx"]


@pytest.mark.parametrize("other", ["decoder.onnx", "decoder"])
def test_shared_data_is_neither_replaced_nor_removed(tmp_path, other):
    path = write(tmp_path / "m.onnx", "shared")
    write(tmp_path / other, "shared", model=weighted(3))
    with pytest.raises(BadInput, match=f"its data file shared is needed by {other}: name another"):
        resave(path, path, external_data="shared")
    assert scale_of(resave(path, path)) == 1
    assert names(tmp_path) == sorted([other, "m.onnx", "shared"])
    assert scale_of(save(doubled(path), path, external_data="own")) == 2
    assert scale_of(tmp_path / other) == 3


@pytest.mark.parametrize(
    ("output", "data", "cause"),
    [
        ("o.onnx", "in/data", "is needed by m.onnx"),
        ("o.onnx", "in/m.onnx", "is needed by m.onnx"),
        ("o.onnx", "o.onnx", "would be the model itself"),
        ("o.onnx", "in", "is a folder"),
        ("in/data", False, "it is the external data of m.onnx"),
    ],
)
def test_the_input_is_never_harmed(tmp_path, output, data, cause):
    path = write(tmp_path / "in/m.onnx", "data")
    before = contents(tmp_path)
    with pytest.raises(BadInput, match=cause):
        resave(path, tmp_path / output, external_data=data)
    assert contents(tmp_path) == before


def test_a_reader_in_a_folder_above_is_found(tmp_path):
    above = write(tmp_path / "above.onnx", "a/b/w")
    path = write(tmp_path / "a/b/m.onnx", "w", model=weighted(3))
    assert (scale_of(save(doubled(path), path)), scale_of(above)) == (6, 1)


def test_missing_data_is_not_filled_in_with_other_weights(tmp_path):
    write(tmp_path / "other.onnx", "m.onnx.data")
    (tmp_path / "m.onnx.data").unlink()
    save(load(weighted()), tmp_path / "m.onnx", external_data=True)
    assert names(tmp_path) == ["m.onnx", "m.onnx.own.data", "other.onnx"]


def test_a_reader_that_appears_before_the_commit_is_spared(tmp_path):
    with stage(load(weighted()), tmp_path / "m.onnx", Layout("w")) as staged:
        other = write(tmp_path / "other.onnx", "w", model=weighted(3))
        with pytest.raises(BadInput, match=r"is needed by other\.onnx"):
            staged.commit()
    assert scale_of(other) == 3


def test_a_link_from_another_folder_is_not_left_without_data(tmp_path):
    path = write(tmp_path / "v2/m.onnx")
    (tmp_path / "latest.onnx").symlink_to(path)
    with pytest.raises(BadInput, match="is a link to it from another folder"):
        resave(path, path, external_data=True)
    save(doubled(path), path)
    assert scale_of(tmp_path / "latest.onnx") == 2


def test_links_are_replaced_and_not_their_targets(tmp_path):
    path = hugging_face_cache(tmp_path)
    blobs = contents(tmp_path / "blobs")
    assert scale_of(save(doubled(path), path)) == 2
    assert names(path.parent) == ["model.onnx", "model.onnx_data"]
    assert contents(tmp_path / "blobs") == blobs


def test_new_files_get_the_usual_mode_and_old_ones_keep_theirs(tmp_path):
    def modes():
        return {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}

    (tmp_path / "plain").touch()
    path = save(load(weighted()), tmp_path / "m.onnx", external_data=True)
    assert len(modes()) == 1
    for file in tmp_path.iterdir():
        file.chmod(0o640)
    before = modes()
    resave(path, path, max_shard_size=1)
    assert modes() == before


@pytest.mark.parametrize(("output", "cause"), [("no/m.onnx", "its folder does not exist"), (".", "it is a folder")])
def test_an_unwritable_output(tmp_path, output, cause):
    with pytest.raises(BadInput, match=f"cannot be written: {cause}"):
        check_writable(tmp_path / output)
