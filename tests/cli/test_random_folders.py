"""Wherever a run on a random folder stops, each model that gave an answer still gives it, or its new source's."""

import os
import random
import shutil
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import parse
from onnx.external_data_helper import set_external_data

from shapeopt.formats.writing.readers import data_of

SEEDS = range(*map(int, os.environ.get("SHAPEOPT_TEST_FOLDER_SEEDS", "0:30").split(":")))
FOLDERS = ["", "", "part", "part/deep", "other"]
NAMES = ["a.onnx", "b.onnx", "c.onnx", "a.onnx", "b.onnx", "copied", ".hidden.onnx"]
DATA = ["w", "w", "a.onnx.data", "b.onnx.data", "b.onnx_data", "part/w", "deep/w", None]
FLAGS = ["", "", "", "--single-file", "--external-data", "--external-data w", "--max-shard-size 1", "--max-nodes 3"]
WIDTH = 20  # so that a weight is too large to be moved into its model


def write_model(rng, path, location):
    """Its answer tells which weights it read. A rule changes one of them, unless it ends in a Sin."""
    last = rng.choice(["Mul(q, k)", "Mul(q, k)", "Sin(q)"])
    weights = np.random.default_rng(rng.getrandbits(32)).standard_normal((2, WIDTH, WIDTH), np.float32) / 4
    signature = f"(float[1, {WIDTH}] x) => (float[1, {WIDTH}] y) <float k = {{{rng.randint(2, 9)}}}>"
    nodes = f"p = MatMul(x, v)  t = Tanh(p)  q = MatMul(t, w)  y = {last}"
    model = parse(f"g {signature} {{ {nodes} }}", v=weights[0], w=weights[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    if location:
        if not (data := path.parent / location).exists():
            data.parent.mkdir(exist_ok=True)
            data.write_bytes(weights.tobytes())
        for tensor, index in zip(model.graph.initializer[1:], rng.sample([0, 1], 2)):
            set_external_data(tensor, location, index * weights[0].nbytes, weights[0].nbytes)
            tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def files_below(folder):
    return sorted(Path(top, name) for top, _, names in os.walk(folder) for name in names if ".shapeopt-" not in top)


def link(path, target):
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))


def fill(rng, root):
    """Models that share data and read into each other's folders, with further names for some, perhaps as a snapshot."""
    models = [root / "a.onnx", *(root / rng.choice(FOLDERS) / rng.choice(NAMES) for _ in range(rng.randint(1, 4)))]
    for model in dict.fromkeys(models):
        write_model(rng, model, rng.choice(DATA))
    (root / "config.json").write_text(str(rng.random()))
    model = rng.choice(models)
    match rng.randrange(8):
        case 0:
            link(model.with_name("link.onnx"), model)
        case 1:
            model.with_name("twin.onnx").hardlink_to(model)
        case 2 if all(file.parent == model.parent for file in data_of(model)):
            for file in (model, *data_of(model)):
                link(root / "mirror" / file.relative_to(model.parent), file)
        case 3 if model.parent != root:
            link(root / "alias", model.parent)
        case 4 | 5:
            for file in files_below(root):
                blob = Path("blobs", f"{rng.getrandbits(64):x}")
                blob.parent.mkdir(exist_ok=True)
                link(file, file.rename(blob))


def damage(rng, root):
    """Returns the file that was damaged, and what it held."""
    file = rng.choice([file for file in files_below(root) if file.suffix == ".onnx" and file.name[0] != "."])
    whole = file.read_bytes()
    file.resolve().write_bytes(rng.choice([whole[:-40], whole[: len(whole) // 3], b""]))
    return file, whole


def answer(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with suppress(Exception):
        return onnxruntime.InferenceSession(path, options).run(None, {"x": np.ones((1, WIDTH), np.float32)})[0]


def answers(*folders):
    models = (
        file for folder in folders for file in files_below(folder) if file.suffix == ".onnx" or file.name == "copied"
    )
    return {model: value for model in models if (value := answer(model)) is not None}


def is_among(value, allowed):
    return value is not None and any(each is not None and np.allclose(value, each, atol=1e-4) for each in allowed)


class Killed(BaseException):
    pass


@contextmanager
def stopping(step, error):
    """Raise at that change to the disk. After a kill nothing is tidied up, so every later one fails as well."""
    steps = count()

    def guarded(change):
        def call(*arguments, **keywords):
            if (now := next(steps)) == step or (now > step and error is Killed):
                raise error
            return change(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("replace", "unlink"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield


@pytest.mark.parametrize("seed", SEEDS)
def test_every_model_keeps_its_answer(command, folder, seed):
    rng, source = random.Random(seed), Path("in")
    out = Path(rng.choice(["in", "in", "out", "out", "in/out"]))
    fill(rng, source)
    if out != source and rng.random() < 0.8:  # old outputs: of other models, or of these or their last export
        if rng.random() < 0.4:
            fill(rng, out)
        else:
            command(f"optimize in --out-dir {out} --no-verify {rng.choice(FLAGS)}")
            if rng.random() < 0.5 and out.parent != source:
                shutil.rmtree(source)
                fill(rng, source)
    sound = answers(source, out)
    damaged, whole = damage(rng, source) if rng.random() < 0.3 else (None, b"")
    before = answers(source, out)

    def allowed(model):
        """An old output may become its new source, and so may a link to it."""
        ends = (model, model.resolve().relative_to(folder.resolve()))
        sources = [source / end.relative_to(out) for end in ends if end.is_relative_to(out)]
        return [sound.get(model), *map(answer, sources)]

    expected = {model: allowed(model) for model in before}
    flags = rng.choice(FLAGS)
    lines = [f"optimize in --out-dir {out} --no-verify {flags}"] * 2
    if rng.random() < 0.25 and not damaged and not (source / "mirror").exists() and not (out / "mirror").exists():
        lines[0] = f"optimize in/a.onnx -o {out}/a.onnx --no-verify {flags}"
    with stopping(rng.randrange(14), rng.choice([Killed, Killed, KeyboardInterrupt, OSError(28, "No space")])):
        command(lines[0])
    assert [model for model in before if not is_among(answer(model), expected[model])] == []

    status, _, errors = command(lines[1])
    assert [model for model in before if not is_among(answer(model), expected[model])] == []
    if damaged:
        assert status == 2 or damaged.is_relative_to(out)
        damaged.resolve().write_bytes(whole)
        assert is_among(answer(damaged), [sound[damaged]]) or (out != source and damaged.is_relative_to(out))
    elif flags in FLAGS[:5]:
        assert status == 0, errors
        inputs = [model for model in before if model.is_relative_to(source) and model.name[0] != "."]
        for model in (model for model in inputs if out == source or not model.is_relative_to(out)):
            assert is_among(answer(out / model.relative_to(source)), [before[model]]), model
