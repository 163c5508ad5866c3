import json
import re
from dataclasses import fields
from pathlib import Path

import onnx
import pytest
from api.models import cluttered, layers, operators, plant, saved, wrong_third_tanh
from helpers import parse
from shapeopt_cli import commands

import shapeopt
from shapeopt import pipeline


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_optimize_writes_beside_the_model(command):
    status, out, err = command("optimize m.onnx")
    assert (status, err) == (0, "")
    assert out.startswith("m.onnx -> m.opt.onnx: optimized (target cpu)\n")
    assert "verified on cpu" in out
    assert operators(onnx.load("m.opt.onnx")) == ["MatMul", "Sin"]


@pytest.mark.parametrize(("name", "output"), [("é b.ONNX", "é b.opt.onnx"), ("net.v2", "net.v2.opt.onnx")])
def test_any_file_name_will_do(command, folder, name, output):
    saved(cluttered(), folder / name)
    assert command(f"optimize '{name}' --no-verify -q") == (0, "", "")
    assert (folder / output).exists()


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--input-shape x:1,3,height,-1", {"input_shapes": {"x": (1, 3, "height", -1)}}),
        ("--input-shape x:0:1x3x20 --input-shape y:-1,2", {"input_shapes": {"x:0": (1, 3, 20), "y": (-1, 2)}}),
        ("--dim batch=2 --test-shape scalar:", {"dims": {"batch": 2}, "test_shapes": {"scalar": ()}}),
        ("--input-range x:-1,2.5 --seed 0", {"input_ranges": {"x": (-1, 2.5)}, "seed": 0}),
        ("--provider-option cuda:k=a=b", {"provider_options": {"cuda:k": "a=b"}}),
        (
            "--skip a --no-split --split-divisors 256,8",
            {"skip": ("a", "split_reduction"), "split_divisors": (8, 256)},
        ),
        ("--max-fold-size 1.5kB --max-shard-size 2GiB", {"max_fold_size": 1500, "max_shard_size": 2**31}),
        ("--external-data --exact", {"external_data": True, "exact": True}),
        ("--external-data w.bin --max-fold-size 0", {"external_data": "w.bin", "max_fold_size": 0}),
    ],
)
def test_flags_become_options(command, monkeypatch, flags, keywords):
    def record(model, output, progress, **given):
        seen.append(shapeopt.Options(**given))
        return shapeopt.Result(shapeopt.Report(), list)

    seen = []
    monkeypatch.setattr(shapeopt, "try_optimize", record)
    assert command(f"optimize m.onnx {flags}").status == 0
    assert seen == [shapeopt.Options(**keywords)]


def test_every_option_has_a_flag():
    flags = {param.name for each in (commands.optimize, commands.inspect) for param in each.params}
    assert {field.name for field in fields(shapeopt.Options)} - flags == {"show", "shared_data"}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("optimize gone.onnx", 2, "gone.onnx: no such file"),
        ("optimize .", 2, ".: is a folder"),
        ("inspect text.txt", 2, "text.txt: "),
        ("verify m.onnx text.txt", 2, "text.txt: "),
        ("bench gone.onnx", 2, "gone.onnx: no such file"),
        ("optimize", 2, "Missing argument"),
        ("optimize m.onnx out.onnx", 2, "to name the output of one, use -o"),
        ("optimize m.onnx -o a.onnx --out-dir out", 2, "-o excludes --out-dir"),
        ("optimize m.onnx ./m.onnx --out-dir out", 2, "is needed by both m.onnx and m.onnx"),
        ("optimize .", 2, "is a folder, and so needs --out-dir"),
        ("optimize m.onnx --out-dir text.txt", 2, "text.txt: cannot be made a folder"),
        ("optimize m.onnx -o gone/out.onnx", 2, "gone/out.onnx: cannot be written"),
        ("optimize m.onnx --report gone/r.json", 2, "gone/r.json: cannot be written"),
        ("optimize m.onnx --html other.onnx", 2, "other.onnx: cannot hold a report"),
        ("inspect text.txt --report text.txt", 2, "text.txt: cannot hold a report"),
        ("optimize m.onnx --target tpu", 2, "'tpu' is not one of"),
        ("optimize m.onnx --skip nope", 2, "there is no rule 'nope'"),
        ("optimize m.onnx --input-shape x", 2, "'x' is not [NAME:]SHAPE, such as"),
        ("optimize m.onnx --input-shape x:1,2", 2, "m.onnx: --input-shape: 'x' needs 3 sizes"),
        ("optimize m.onnx --max-fold-size lots", 2, "'lots' is not SIZE"),
        ("optimize m.onnx --split-divisors 0,4", 2, "'0,4' is not LOW,HIGH"),
        ("optimize m.onnx --max-slowdown nan", 2, "nan is not a positive number"),
        ("optimize m.onnx --single-file --external-data", 2, "--single-file excludes"),
        ("optimize m.onnx --input-data text.txt", 2, "text.txt: is not an .npz file"),
        ("optimize m.onnx --provider absent", 3, "the provider absent"),
        ("optimize m.onnx --max-nodes 1 --no-verify", 1, "m.onnx: the result has 2 nodes"),
        ("optimize m.onnx --fail-if-changed", 1, "m.onnx: it can still be optimized"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(command, folder, line, status, message):
    (folder / "text.txt").write_text("not a model")
    outcome = command(line)
    (error,) = outcome.err.splitlines()
    assert outcome.status == status
    assert error.startswith("error: ")
    assert message in error
    assert names(folder) == ["m.onnx", "text.txt"]


def test_a_bug_has_a_status_of_its_own(command, monkeypatch):
    monkeypatch.setattr(pipeline, "rewrite", lambda *_: 1 / 0)
    status, _, err = command("optimize m.onnx --no-verify")
    assert status == 70
    assert err.startswith("Traceback")
    assert err.endswith("error: m.onnx: a bug in shapeopt: ZeroDivisionError('division by zero')\n")


def test_each_of_several_models_stands_alone_and_is_reported(command, folder, monkeypatch):
    plant(monkeypatch, wrong_third_tanh)
    saved(layers(3), folder / "wrong.onnx")
    (folder / "s.md").write_text("earlier")
    status, _, err = command(
        "optimize wrong.onnx gone.onnx m.onnx --strict --out-dir a/b --report r.json --summary s.md --html p.html"
    )
    reports = json.loads((folder / "r.json").read_text())["models"]
    assert (status, len(err.splitlines()), names(folder / "a/b")) == (2, 2, ["m.onnx"])
    assert [(r["model"], r["status"], r["exit_status"]) for r in reports] == [
        ("wrong.onnx", "failed", 1),
        ("gone.onnx", "failed", 2),
        ("m.onnx", "optimized", 0),
    ]
    summary = (folder / "s.md").read_text()
    assert summary.startswith("earlier\n### wrong.onnx: failed")
    assert "| nodes | 4 | 2 | -50% |" in summary
    assert (folder / "p.html").read_text().count("<article>") == 3


def test_inspect_shows_rewrites_and_writes_no_model(command, folder):
    status, out, _ = command("inspect m.onnx")
    assert (status, names(folder)) == (0, ["m.onnx"])
    assert "at /net/there, /net/back" in out
    assert "before  float32[batch, 3, 20] -> Transpose x2 -> float32[batch, 3, 20]" in out
    assert "Movement that remains: none" in command("inspect m.onnx --why").out
    assert "kernel 1: Sin" in command("inspect m.onnx --kernels").out
    (report,) = json.loads(command("inspect m.onnx --uops --json").out)["models"]
    assert (report["after"]["nodes"], report["rewrites"]) == (2, None)
    assert "MatMul(" in report["uops"]


def test_verify(command, folder):
    for name, operator in (("sin", "Sin"), ("cos", "Cos")):
        saved(parse(f"g (float[3] x) => (float[3] y) {{ y = {operator} (x) }}"), folder / f"{name}.onnx")
    assert command("verify sin.onnx sin.onnx -q") == (0, "", "")
    assert json.loads(command("verify sin.onnx sin.onnx --json").out)["verification"]["feeds"][0] == {"x": [3]}
    status, _, err = command("verify sin.onnx cos.onnx")
    assert status == 1
    assert err.startswith("error: the models differ: ")


def test_help_shows_the_usual_flags_and_help_all_the_rest(command):
    usual, whole = (
        set(re.findall(r"^  (?:-., )?(--[\w-]+)", command(f"optimize {flag}").out, re.MULTILINE))
        for flag in ("-h", "--help-all")
    )
    assert {"--output", "--target", "--help-all"} <= usual
    assert len(usual - {"--help", "--help-all"}) <= 12
    assert whole > usual | {"--split-ratio", "--max-nodes"}


def test_bench(command):
    out = command("bench m.onnx m.onnx --seconds 0 --test-shape x:2,3,20 --html page.html").out
    assert out.startswith("cpu: x[2,3,20]\n")
    assert "speedup" in out
    assert "Time by layer" in Path("page.html").read_text()
    (benchmark,) = json.loads(command("bench m.onnx --seconds 0 --json").out)["benchmarks"]
    assert "Sin" in benchmark["timings"][0]["operators"]
    assert benchmark["speedup"] is None
    assert (benchmark["models"], benchmark["timings"][0]["limit"]["multiplications"]) == (["m.onnx"], 1200)
    assert command("bench m.onnx --report m.onnx").status == 2


def test_rules_lists_the_registry(command, monkeypatch):
    def documented(u):
        """It says so."""

    plant(monkeypatch, documented)
    assert "  documented\n    It says so.\n" in command("rules").out
    entry = {"name": "documented", "stage": "simplify", "exact": True, "doc": "It says so."}
    assert entry in json.loads(command("rules --json").out)["rules"]
