"""A folder goes in, and the same tree comes out."""

import onnx
import pytest
from api.models import cluttered, operators, saved
from helpers import assert_agree, parse, rand, run
from onnx.external_data_helper import set_external_data

import shapeopt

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
    (export / "tokenizer").rename(folder / "elsewhere")
    (export / "tokenizer").symlink_to(folder / "elsewhere")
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
