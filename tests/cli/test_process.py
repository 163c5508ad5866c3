"""What only a whole process shows."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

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
        ("optimize --help", {"numpy", "onnx", "rich"}),
        ("optimize m.onnx --no-verify", {"onnxruntime", "rich", "shapeopt.report.explain", "shapeopt.report.html"}),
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


def signal_before(method, number):
    return f"""
import pathlib, signal
from shapeopt.formats.writing import serialize
real = {method}
{method} = lambda *arguments: (signal.raise_signal({number}), real(*arguments))[1]"""


def test_sigterm_leaves_nothing_behind(folder):
    done = launch("optimize m.onnx --no-verify --external-data", signal_before("serialize.shard_contents", 15))
    assert (done.returncode, done.stderr) == (143, b"")
    assert [path.name for path in folder.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("number", [2, 15])
def test_a_signal_during_the_commit_comes_too_late(folder, number):
    done = launch("optimize m.onnx --no-verify --report r.json", signal_before("pathlib.Path.replace", number))
    assert (done.returncode, done.stderr, (folder / "m.opt.onnx").exists()) == (0, b"", True)
    assert json.loads((folder / "r.json").read_text())["models"][0]["output"] == "m.opt.onnx"


def test_such_a_signal_still_stops_the_next_model(folder):
    saved(cluttered(), folder / "n.onnx")
    done = launch("optimize m.onnx n.onnx --out-dir out --no-verify", signal_before("pathlib.Path.replace", 2))
    assert (done.returncode, [path.name for path in (folder / "out").iterdir()]) == (130, ["m.onnx"])


@pytest.mark.parametrize(("flags", "status"), [("", 0), ("--max-nodes 1", 1)])
def test_a_closed_pipe_does_not_change_the_status(folder, flags, status):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = launch(f"optimize m.onnx --no-verify {flags}", stream=pipe)
    assert (done.returncode, (folder / "m.opt.onnx").exists()) == (status, not status)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full device")
@pytest.mark.parametrize(("command", "status"), [("optimize", 0), ("inspect", 2)])
def test_a_full_disk_under_the_reports_does_not_deny_the_model(folder, command, status):
    with Path("/dev/full").open("wb") as full:
        done = launch(f"{command} m.onnx --no-verify --report /dev/full --summary s.md", stream=full)
    assert (done.returncode, (folder / "m.opt.onnx").exists()) == (status, not status)
    assert "optimized" in (folder / "s.md").read_text()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full device")
@pytest.mark.parametrize("arguments", ["--help", "--version", "rules -h"])
def test_a_full_disk_under_the_help_is_no_bug(arguments):
    with Path("/dev/full").open("wb") as full:
        assert launch(arguments, stream=full).returncode == 2


ENDLESS = """
import onnx.parser, pathlib, pickle, sys, threading
from shapeopt.runtime import isolation
from shapeopt.runtime.session import Engine
from shapeopt.runtime.settings import VerifySettings
onnx.save(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]> g () => (bool y) {
    on = Constant <value = bool {1}> ()
    y = Loop ("", on, on) <body = b (int64 i, bool c, bool v) => (bool d, bool w) { d = Identity (c) w = Not (v) }>
}'''), "endless.onnx")
sessions = []
arguments = pathlib.Path("endless.onnx"), Engine(), VerifySettings(max_run_seconds=60), 0
thread = threading.Thread(target=lambda: sessions.append(isolation.IsolatedSession(*arguments)))
thread.start()
thread.join()
worker = sessions[0]._worker
worker.call("open", *arguments)  # it has outlived the thread that asked for it
pickle.dump(("run", ({},)), worker._process.stdin)
worker._process.stdin.flush()
print(worker._process.pid, flush=True)
sys.stdin.read()
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.recent_runtime
def test_a_busy_worker_dies_with_its_parent(folder):
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        parent.kill()
    deadline = time.monotonic() + 30
    while is_running(worker):
        assert time.monotonic() < deadline
        time.sleep(0.01)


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


def test_wildcards_are_expanded_where_the_shell_does_not(folder):
    as_on_windows = "import click, os, types; click.core.os = types.SimpleNamespace(**vars(os) | {'name': 'nt'})"
    assert launch("inspect m*.onnx", as_on_windows).returncode == 0
    assert launch("inspect m*.onnx").returncode == 2
