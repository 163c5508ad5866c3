"""What only a whole process shows."""

import os
import subprocess
import sys

import pytest
from api.models import cluttered, saved

MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"


def launch(arguments, prelude="", stream=subprocess.PIPE, **environment):
    command = [sys.executable, "-c", f"{prelude}\nfrom shapeopt_cli.main import main\nmain()", *arguments.split()]
    return subprocess.run(command, stdout=stream, stderr=stream, env=os.environ | environment)


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        ("--version", {"numpy", "onnx"}),
        ("optimize --help", {"numpy", "onnx"}),
        ("optimize m.onnx --no-verify", {"onnxruntime", "shapeopt.report.explain", "shapeopt.report.html"}),
    ],
)
def test_only_what_is_needed_is_imported(folder, arguments, absent):
    done = launch(arguments, MODULES)
    modules = set(done.stdout.decode().splitlines()[-1].split())
    assert (done.returncode, "click" in modules, modules & absent) == (0, True, set())


def test_output_survives_a_cp1252_pipe(folder):
    model = cluttered()
    model.graph.node[0].name = "é模型"
    saved(model, folder / "m.onnx")
    done = launch("inspect m.onnx --summary s.md", PYTHONIOENCODING="cp1252")
    assert (done.returncode, done.stderr) == (0, b"")
    assert r"é\u6a21\u578b" in done.stdout.decode("cp1252")
    assert b"\x1b" not in done.stdout
    assert "é模型" in (folder / "s.md").read_text(encoding="utf-8")


def test_sigterm_leaves_nothing_behind(folder):
    prelude = (
        "import signal; from shapeopt.formats.save import Staged; Staged.commit = lambda _: signal.raise_signal(15)"
    )
    done = launch("optimize m.onnx --no-verify", prelude)
    assert (done.returncode, done.stderr) == (143, b"")
    assert [path.name for path in folder.iterdir()] == ["m.onnx"]


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_color_and_progress_unless_told_otherwise(folder, no_color):
    ours, theirs = os.openpty()
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb") as terminal:
        launch("optimize m.onnx --no-verify", stream=terminal, NO_COLOR=no_color, TERM="xterm")
        shown = b""
        terminal.write(b"END")
        terminal.flush()
        while not shown.endswith(b"END"):
            shown += screen.read(4096)
    assert b"optimized (target cpu)" in shown
    assert (b"\x1b" in shown, b"m.onnx: rewriting..." in shown) == (not no_color, not no_color)


@pytest.mark.parametrize(
    ("words", "offer"), [("optimize --target p", "portable"), ("inspect --skip simpl", "simplify")]
)
def test_completion(words, offer):
    done = launch("", _SHAPEOPT_COMPLETE="bash_complete", COMP_WORDS=f"shapeopt {words}", COMP_CWORD="3")
    assert f"plain,{offer}" in done.stdout.decode().split()
