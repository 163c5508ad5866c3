"""A folder goes in, and the same tree comes out."""

import json
import os
import shutil
import zlib

import onnx
import pytest
from api.models import cluttered, operators, saved
from formats.weighted import contents
from helpers import assert_agree, parse, rand, run
from onnx.external_data_helper import set_external_data

import shapeopt
from shapeopt.formats.writing.readers import data_of

FILES = ["config.json", "tokenizer/vocab.txt", "unet/model.onnx", "unet/weights.pb", "vae/model.onnx"]


def tree(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def export(folder):
    (export := folder / "export").mkdir()
    saved(cluttered(), export / "unet/model.onnx", save_as_external_data=True, location="weights.pb")
    saved(cluttered(), export / "vae/model.onnx")
    (export / "tokenizer").mkdir()
    for name in FILES[:2]:
        (export / name).write_text(name)
    return export


@pytest.mark.parametrize("out", ["out", "export", "export/out"])
def test_the_tree_is_kept(command, folder, export, out):
    for _ in range(2):
        assert command(f"optimize export/ --out-dir {out} -q --no-verify") == (0, "", "")
        assert tree(folder / out) == FILES
    assert (folder / out / "config.json").read_text() == "config.json"
    for name in ("unet", "vae"):
        assert operators(onnx.load(folder / out / name / "model.onnx")) == ["MatMul", "Sin"]
    assert command(f"optimize {out} --fail-if-changed -q") == (0, "", "")


@pytest.mark.parametrize("paths", ["export/unet/model.onnx export/vae/model.onnx", "export/unet export/vae"])
def test_models_of_one_name_do_not_clash(command, folder, export, paths):
    assert command(f"optimize {paths} --out-dir out -q --no-verify").status == 0
    assert tree(folder / "out") == FILES[2:]


def test_links_are_followed_and_never_written_through(folder, export):
    (export / ".git").mkdir()
    (export / ".git/HEAD").touch()
    (export / "tokenizer").rename(export / ".store")
    (export / "tokenizer").symlink_to(".store")
    (export / "unet").rename(folder / "elsewhere")
    (export / "unet").symlink_to(folder / "elsewhere")
    (export / "vae/circle").symlink_to(export)
    (folder / "out").mkdir()
    (folder / "blob").write_text("kept")
    (folder / "out/config.json").symlink_to(folder / "blob")
    assert [report.status for report in shapeopt.optimize_folder(export, "out", verify=False)] == ["optimized"] * 2
    assert (tree(folder / "out"), (folder / "blob").read_text()) == (FILES, "kept")


def test_a_bad_model_does_not_stop_the_others(command, folder, export):
    (export / "bad.onnx").write_text("no model")
    status, _, err = command("optimize export --out-dir out --no-verify")
    assert (status, "bad.onnx" in err, tree(folder / "out")) == (2, True, FILES)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("export/tokenizer --out-dir out", "holds no .onnx file"),
        ("export --out-dir out --report out/config.json", "it is a copy"),
        ("export --out-dir out --report export/config.json", "it is a file to copy"),
    ],
)
def test_refused(command, folder, export, flags, cause):
    status, _, err = command(f"optimize {flags}")
    assert (status, cause in err, (folder / "out").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"fail_if_changed": True}, shapeopt.CheckFailed, "can still be optimized"),
        ({"threads": -1}, shapeopt.BadInput, "--threads"),
        ({"tune": True, "choices": "picks.json"}, shapeopt.BadInput, "for one model"),
        ({"input_data": ["out/config.json"]}, shapeopt.BadInput, "it is given as --input-data"),
        ({"custom_ops": ["out/config.json"]}, shapeopt.BadInput, "it is given as --custom-ops"),
    ],
)
def test_the_function_heeds_its_options_before_it_copies(folder, export, changes, error, cause):
    with pytest.raises(error, match=cause):
        shapeopt.optimize_folder(export, "out", **changes)
    assert not (folder / "out").exists()


def share_weights(folder, location, seed=0):
    """Two models over one data file. In `b`, a scale folds into one of the weights."""
    folder.mkdir(exist_ok=True)
    weights = {"v": rand(32, 32, seed=seed), "w": rand(32, 32, seed=seed + 1)}
    (folder / location).write_bytes(b"".join(weight.tobytes() for weight in weights.values()))
    expected = {}
    for name, last in (("a", "Sin(q)"), ("b", "Mul(q, k)")):
        nodes = f"p = MatMul(x, v)  t = Tanh(p)  q = MatMul(t, w)  y = {last}"
        model = parse(f"g (float[2, 32] x) => (float[2, 32] y) <float k = {{3}}> {{ {nodes} }}", **weights)
        expected[f"{name}.onnx"] = run(model, {"x": rand(2, 32)})
        for index, tensor in enumerate(model.graph.initializer[1:]):
            set_external_data(tensor, location, index * 4096, 4096)
            tensor.ClearField("raw_data")
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    return expected


def assert_right(folder, expected):
    for name, outputs in expected.items():
        assert_agree(outputs, run(onnx.load(folder / name), {"x": rand(2, 32)}))


@pytest.mark.parametrize("out", ["out", "export"])
@pytest.mark.parametrize(("shared", "own"), [("weights.bin", "b.onnx.data"), ("b.onnx.data", "b.onnx.own.data")])
def test_shared_data_stays_whole(command, folder, out, shared, own):
    expected = share_weights(folder / "export", shared)
    data = (folder / "export" / shared).read_bytes()
    for _ in range(2):
        assert command(f"optimize export --out-dir {out} -q") == (0, "", "")
        assert tree(folder / out) == sorted([*expected, shared, own])
        assert ((folder / out / shared).read_bytes(), (folder / out / own).stat().st_size) == (data, 4096)
        assert_right(folder / out, expected)


@pytest.mark.parametrize("flags", ["", "--external-data", "--max-shard-size 1", "--single-file"])
def test_a_new_export_replaces_the_last(command, folder, flags):
    for seed in (0, 5):
        expected = share_weights(folder / "export", "weights.bin", seed)
        assert command(f"optimize export --out-dir out -q --no-verify {flags}") == (0, "", "")
        assert_right(folder / "out", expected)
        read = {file.name for name in expected for file in data_of(folder / "out" / name)}
        assert tree(folder / "out") == sorted([*expected, *read])


def as_snapshot(export):
    """Move the files into blobs, as the Hugging Face cache holds them. Equal files share one."""
    snapshot, blobs = export.with_name("snapshots") / "main", export.with_name("blobs")
    blobs.mkdir()
    for name in tree(export):
        blob = (export / name).replace(blobs / str(zlib.crc32((export / name).read_bytes())))
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(os.path.relpath(blob, (snapshot / name).parent))
    return snapshot


@pytest.mark.parametrize("outs", [["out"], ["snapshots/main", "out"]])
def test_a_snapshot_comes_out_whole(command, folder, export, outs):
    shutil.copytree(export / "unet", export / "twin")
    names, blobs = tree(export), contents(as_snapshot(export).parents[1] / "blobs")
    for out in outs:
        assert command(f"optimize snapshots/main --out-dir {out} --no-verify")[::2] == (0, "")
        assert tree(folder / out) == names
    assert not any(file.is_symlink() for file in (folder / "out").rglob("*"))
    assert contents(folder / "blobs") == blobs


@pytest.mark.parametrize(
    "line", ["snapshots/main --out-dir snapshots/main", "snapshots/main/b.onnx -o snapshots/main/b.onnx"]
)
def test_a_result_reads_no_link_to_a_blob(command, folder, line):
    expected = share_weights(folder / "export", "weights.bin")
    snapshot = as_snapshot(folder / "export")
    assert command(f"optimize {line} -q") == (0, "", "")
    assert_right(snapshot, {"b.onnx": expected["b.onnx"]})
    assert (snapshot / "weights.bin").exists() == (snapshot / "a.onnx").is_symlink()


@pytest.mark.parametrize("api", [False, True])
def test_shared_data_goes_with_its_last_reader(command, folder, api):
    expected = share_weights(folder / "export", "weights.bin")
    if api:
        shapeopt.optimize_folder("export", "export", single_file=True)
    else:
        command("optimize export --out-dir export --single-file")
    assert tree(folder / "export") == list(expected)


def test_data_that_is_said_to_be_shared_stays(folder):
    share_weights(folder / "export", "weights.bin")
    shapeopt.optimize_folder("export", "export", single_file=True, shared_data=["export/weights.bin"])
    assert "weights.bin" in tree(folder / "export")


@pytest.mark.parametrize("line", ["export --out-dir export", "export/b.onnx -o export/b.onnx"])
@pytest.mark.parametrize("kept", [0, -40, None])
def test_a_damaged_model_keeps_its_data(command, folder, line, kept):
    expected = share_weights(folder / "export", "weights.bin")
    whole = (model := folder / "export/a.onnx").read_bytes()
    model.unlink()
    model.symlink_to("gone") if kept is None else model.write_bytes(whole[:kept])
    command(f"optimize {line}")
    model.write_bytes(whole)
    assert_right(folder / "export", expected)
    assert "b.onnx.data" in tree(folder / "export")


def test_what_may_be_a_damaged_model_s_data_replaces_nothing(command, folder, export):
    command("optimize export --out-dir out --no-verify")
    (folder / "out/unet/model.onnx").rename(folder / "put_aside")
    before = contents(folder / "out")
    (export / "unet/model.onnx").write_bytes(b"")
    (export / "unet/weights.pb").write_bytes(b"other weights")
    status, _, err = command("optimize export --out-dir out --no-verify")
    assert (status, contents(folder / "out")) == (2, before)
    assert "weights.pb is not copied: it may be the data of the damaged export/unet/model.onnx" in err


def test_a_dangling_link_is_an_error(command, folder, export):
    (export / "lost.onnx").symlink_to("gone")
    status, _, err = command("optimize export --out-dir out --no-verify -q --report r.json")
    assert (status, err) == (2, "error: export/lost.onnx: is a link to gone, which is missing\n")
    assert (tree(folder / "out"), len(json.loads((folder / "r.json").read_text())["models"])) == (FILES, 3)


def test_hidden_files_and_links_out_of_the_folder_stay_behind(folder, export):
    (folder / "private").mkdir()
    for name in ("private/key", "export/.env", "export/unet/.hidden.onnx"):
        (folder / name).write_text("secret")
    for name, target in {"notes": "../private/key", "docs": "../private", "lost": "gone"}.items():
        (export / name).symlink_to(target)
    hints = shapeopt.optimize_folder("export", "out", verify=False)[0].hints
    assert tree(folder / "out") == FILES
    assert hints == [
        "export/lost is not copied: it is a link to a missing file",
        "export/notes is not copied: it is a link that leaves the folder",
        "export/docs/key is not copied: it is a link that leaves the folder",
    ]


def test_a_model_of_another_name_is_copied_with_its_data(command, folder):
    for seed in (0, 5):
        expected = share_weights(folder / "export", "weights.bin", seed)
        copied = (folder / "export/a.onnx").replace(folder / "export/a.bak")
        assert command("optimize export --out-dir out -q --no-verify") == (0, "", "")
        assert_right(folder / "out", {"a.bak": expected["a.onnx"], "b.onnx": expected["b.onnx"]})
        assert seed or (folder / "out/a.bak").read_bytes() == copied.read_bytes()
