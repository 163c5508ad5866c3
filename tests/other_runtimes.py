"""Models in OpenVINO, OpenCV, tract, WebAssembly and onnxruntime, in child processes because each crashes on some.

Each of the first three is used if it is installed, unless SHAPEOPT_TEST_ORT_ONLY is set.
"""

import atexit
import os
import pickle
import subprocess
import sys
from contextlib import closing
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from shapeopt.runtime.refusals import Refused
from shapeopt.runtime.session import Engine, open_session
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.comparing.compare import compare
from shapeopt.verification.comparing.tolerance import Tolerance

from onnxruntime import SessionOptions  # isort: skip (after shapeopt, which turns its telemetry off)

INSTALLED = [] if os.environ.get("SHAPEOPT_TEST_ORT_ONLY") else list(filter(find_spec, ["openvino", "cv2", "tract"]))
RUNTIMES = [name for name in INSTALLED if name != "tract"]  # those that every target promises


def faults(*case):
    """The `fault` in each of `RUNTIMES` that has one."""
    return {runtime: found for runtime in RUNTIMES if (found := fault(runtime, *case))}


def fault(runtime, original, result, feed, expected, tolerance):
    """What goes wrong with `result` where `original` works."""
    if any(0 in tensor.dims for tensor in result.graph.initializer if tensor.name in _outputs(result)):
        return None  # the limit that docs/targets.md states
    found = _difference(runtime, result, feed, expected, tolerance)
    return found if found and not _difference(runtime, original, feed, expected, tolerance) else None


def _outputs(model):
    return [value.name for value in model.graph.output]


def _difference(runtime, model, feed, expected, tolerance):
    actual = run(runtime, model.SerializeToString(), feed, _outputs(model))
    if isinstance(actual, str):
        return actual
    for name, want, got in zip(_outputs(model), map(np.asarray, expected), map(np.asarray, actual)):
        if got.size == want.size:  # OpenCV pads small ranks, and several narrow some types
            got = got.astype(want.dtype).reshape(want.shape)
        # Whether a NaN gets through a clamp differs among the kernels of each.
        if found := compare(want, got, Tolerance(tolerance), mask=want == want).fault:
            return f"{name} {found}"
    return None


@cache
def _child():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen([sys.executable, "-P", Path(__file__).with_name("runtime_server.py")], **pipes)
    atexit.register(lambda: child.poll() is None and child.communicate())
    return child


def run(runtime, model, feed, outputs):
    """The values of `outputs` in a serialized model, or the reason why there are none."""
    if runtime == "wasm":
        return _in_wasm(model, feed, outputs)
    child = _child()
    pickle.dump((runtime, model, feed, outputs), child.stdin)
    child.stdin.flush()
    try:
        return pickle.load(child.stdout)
    except EOFError:
        child.communicate()
        _child.cache_clear()
        return f"it crashes with status {child.returncode}"


def _in_wasm(model, feed, outputs):
    with NamedTemporaryFile(suffix=".onnx", buffering=0) as file:
        file.write(model)
        engine, settings = Engine("wasm", optimized=True), VerifySettings()
        try:
            with closing(open_session(Path(file.name), engine, settings, SessionOptions())) as session:
                return list(map(session.run(feed).get, outputs))
        except Refused as refusal:
            return str(refusal)
