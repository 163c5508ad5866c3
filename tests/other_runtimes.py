"""OpenVINO, OpenCV and onnxruntime, in a child process because each crashes on some models.

Each of the first two is used if it is installed, unless SHAPEOPT_TEST_ORT_ONLY is set.
"""

import atexit
import os
import pickle
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from shapeopt.verification.comparing.compare import compare
from shapeopt.verification.comparing.tolerance import Tolerance

RUNTIMES = [name for name in ("openvino", "cv2") if find_spec(name) and not os.environ.get("SHAPEOPT_TEST_ORT_ONLY")]


def faults(original, result, feed, expected, tolerance, runtimes=RUNTIMES):
    """By runtime, what goes wrong with `result` where `original` works."""
    if any(0 in tensor.dims for tensor in result.graph.initializer if tensor.name in _outputs(result)):
        return {}  # the limit that docs/targets.md states
    found = ((runtime, _fault(runtime, result, feed, expected, tolerance)) for runtime in runtimes)
    return {name: fault for name, fault in found if fault and not _fault(name, original, feed, expected, tolerance)}


def _outputs(model):
    return [value.name for value in model.graph.output]


def _fault(runtime, model, feed, expected, tolerance):
    actual = run(runtime, model.SerializeToString(), feed, _outputs(model))
    if isinstance(actual, str):
        return actual
    for name, want, got in zip(_outputs(model), map(np.asarray, expected), map(np.asarray, actual)):
        if got.size == want.size:  # OpenCV pads small ranks, and several narrow some types
            got = got.astype(want.dtype).reshape(want.shape)
        # Whether a NaN gets through a clamp differs among the kernels of each.
        if fault := compare(want, got, Tolerance(tolerance), mask=want == want).fault:
            return f"{name} {fault}"
    return None


@cache
def _child():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen([sys.executable, "-P", Path(__file__).with_name("runtime_server.py")], **pipes)
    atexit.register(lambda: child.poll() is None and child.communicate())
    return child


def run(runtime, model, feed, outputs):
    """The values of `outputs` in a serialized model, or the reason why there are none."""
    child = _child()
    pickle.dump((runtime, model, feed, outputs), child.stdin)
    child.stdin.flush()
    try:
        return pickle.load(child.stdout)
    except EOFError:
        child.communicate()
        _child.cache_clear()
        return f"it crashes with status {child.returncode}"
