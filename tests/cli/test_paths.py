"""No flag makes a run write over a file that it needs."""

import numpy as np
import onnx
import pytest
from api.models import cluttered, saved
from helpers import rand
from onnx.external_data_helper import set_external_data


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def files(folder):
    saved(cluttered(), folder / "e.onnx", save_as_external_data=True, location="e.onnx_data")
    saved(cluttered(), folder / "old.onnx", save_as_external_data=True, location="old.bin")
    saved(cluttered(), folder / "sub/e.onnx_data")
    np.savez(folder / "feed.npz", x=rand(2, 3, 20))
    (folder / "set").mkdir()
    tensor = onnx.numpy_helper.from_array(rand(2, 3, 20), "x")
    (folder / "set/x.bin").write_bytes(tensor.raw_data)
    set_external_data(tensor, "x.bin")
    tensor.ClearField("raw_data")
    onnx.save_tensor(tensor, folder / "set/input_0.pb")
    (folder / "ops.so").write_text("a library")
    (folder / "soft").symlink_to("e.onnx_data")
    (folder / "hard").hardlink_to(folder / "feed.npz")
    (folder / "twin").hardlink_to(folder / "m.onnx")
    (folder / "dangling").symlink_to("m.opt.onnx")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("optimize e.onnx --report e.onnx_data", "external data of e.onnx"),
        ("inspect e.onnx --html soft", "external data of e.onnx"),
        ("optimize e.onnx --fail-if-changed --summary sub/../e.onnx_data", "external data of e.onnx"),
        ("optimize e.onnx -o soft", "external data of e.onnx"),
        ("optimize e.onnx sub/e.onnx_data --out-dir .", "external data of e.onnx"),
        ("optimize e.onnx --report e.opt.onnx_data", "external data of e.opt.onnx"),
        ("optimize m.onnx --max-shard-size 1 --external-data w --report w_1", "external data of m.opt.onnx"),
        ("optimize m.onnx -o old.onnx --report old.bin", "external data of old.onnx"),
        ("optimize m.onnx --report old.bin", "old.onnx"),
        ("optimize m.onnx -o old.bin", "external data of old.onnx"),
        ("inspect m.onnx --report twin", "it is a model"),
        ("optimize m.onnx --report dangling", "it is an output"),
        ("optimize m.onnx --report r --html ./r", "another report"),
        ("optimize m.onnx --input-data feed.npz --summary hard", "--input-data"),
        ("optimize m.onnx --input-data feed.npz -o feed.npz", "--input-data"),
        ("optimize m.onnx --input-data feed.npz --external-data feed.npz", "--input-data"),
        ("inspect m.onnx --input-data set --report set/input_0.pb", "--input-data"),
        ("optimize m.onnx --input-data set -o set/x.bin", "--input-data"),
        ("optimize m.onnx --custom-ops ops.so --html ops.so", "--custom-ops"),
        ("optimize m.onnx --custom-ops ops.so -o ops.so --no-verify", "--custom-ops"),
        ("optimize m.onnx -o x.ORT", "onnxruntime takes .ort for its own format"),
        ("optimize m.onnx -o caf\udce9.onnx", "not UTF-8"),
        ("optimize m.onnx --external-data caf\udce9", "not UTF-8"),
    ],
)
def test_refused(command, folder, line, cause):
    before = contents(folder)
    status, _, err = command(line)
    assert (status, contents(folder)) == (2, before)
    assert cause in err


def test_new_files_may_stand_beside_a_feed(command):
    for _ in range(2):
        assert command("optimize e.onnx --input-data set -o set/e.onnx --report set/r.json -q") == (0, "", "")


def test_an_input_may_have_any_name_that_is_utf8(command, folder):
    saved(cluttered(), folder / "m.ort")
    assert command("verify m.ort m.onnx -q") == (0, "", "")
    saved(cluttered(), folder / "caf\udce9.onnx")
    status, _, err = command("verify m.onnx caf\udce9.onnx")
    assert (status, "not UTF-8" in err) == (2, True)


def test_a_damaged_archive_is_refused_whatever_byte_is_hit(command, folder):
    np.savez_compressed(folder / "feed.npz", x=np.ones((1, 3, 20), np.float32))
    whole = (folder / "feed.npz").read_bytes()
    directory = whole.rindex(b"PK\x01\x02")
    for place in (0, 30, 55, 56, 70, 100, directory + 6, directory + 8, directory + 10, directory + 16, len(whole) - 4):
        (folder / "feed.npz").write_bytes(whole[:place] + bytes([whole[place] ^ 0x7F]) + whole[place + 1 :])
        status, _, err = command("optimize m.onnx --input-data feed.npz")
        assert (status, "feed.npz: " in err) == (2, True), place
