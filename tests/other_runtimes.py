"""OpenVINO, OpenCV and onnxruntime, in a child process because each crashes on some models.

Each of the first two is used if it is installed, unless SHAPEOPT_TEST_ORT_ONLY is set.
"""

import os
import pickle
import signal
import subprocess
import sys
from functools import cache, lru_cache
from importlib.util import find_spec

import numpy as np

RUNTIMES = [name for name in ("openvino", "cv2") if find_spec(name) and not os.environ.get("SHAPEOPT_TEST_ORT_ONLY")]


def faults(original, result, feed, expected, tolerance):
    """By runtime, what goes wrong with `result` where `original` works."""
    if any(0 in tensor.dims for tensor in result.graph.initializer if tensor.name in _outputs(result)):
        return {}  # the limit that docs/targets.md states

    def new_fault(runtime):
        fault = _fault(runtime, result, feed, expected, tolerance)
        return None if not fault or _fault(runtime, original, feed, expected, tolerance) else fault

    # A fault must show twice: these runtimes can fail on a growing Loop in one run and not in the next.
    return {name: fault for name in RUNTIMES if (fault := new_fault(name) and new_fault(name))}


def _outputs(model):
    return [value.name for value in model.graph.output]


def _fault(runtime, model, feed, expected, tolerance):
    actual = run(runtime, model.SerializeToString(), feed, _outputs(model))
    if isinstance(actual, str):
        return actual
    for want, got in zip(expected, actual):
        # OpenCV pads small ranks, and both narrow some types.
        want, got = (np.asarray(value, np.float64).ravel() for value in (want, got))
        margin = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
        # Whether a NaN gets through a clamp differs among the kernels of each.
        if want.size != got.size or not (np.isclose(got, want, rtol=0, atol=margin) | np.isnan(want)).all():
            return f"it gives {got} for {want}"
    return None


@cache
def _child():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-P", __file__], **pipes)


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


@cache
def _core():
    import openvino

    return openvino.Core()


def _in_openvino(model, feed, outputs):
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = _core().compile_model(_core().read_model(model), "CPU", settings)
    # It drops unused inputs, and an input that is an output gets both names.
    given = {port: feed[name] for port in compiled.inputs for name in port.names & feed.keys()}
    return list(compiled(given).values())


def _in_opencv(model, feed, outputs):
    import cv2

    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))
    for name, value in feed.items():
        net.setInput(value, name)
    return list(net.forward(outputs))


@lru_cache(4)
def _session(model, optimized):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


_RUNNERS = {
    "openvino": _in_openvino,
    "cv2": _in_opencv,
    "onnxruntime": lambda model, feed, outputs: _session(model, False).run(outputs, feed),
    "onnxruntime, optimized": lambda model, feed, outputs: _session(model, True).run(outputs, feed),
}


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # both print
    while sys.stdin.buffer.peek(1):
        runtime, *arguments = pickle.load(sys.stdin.buffer)
        signal.alarm(60)  # a hang is a crash
        try:
            answer = _RUNNERS[runtime](*arguments)
        except Exception as error:
            answer = " ".join(str(error).split())
        signal.alarm(0)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
