"""The child process of other_runtimes.py. It imports a runtime when that is first asked for, and never shapeopt."""

import os
import pickle
import signal
import sys
from functools import cache, lru_cache
from tempfile import NamedTemporaryFile

import numpy as np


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


def _in_tract(model, feed, outputs):
    """It is told the shapes of the feed, whose names are in the order of the inputs."""
    import tract

    with NamedTemporaryFile(suffix=".onnx", buffering=0) as file:
        file.write(model)
        loaded = tract.onnx().load(file.name)
    for index, x in enumerate(feed.values()):
        kind = "bool" if x.dtype == bool else f"{x.dtype.kind}{8 * x.itemsize}"
        loaded.set_input_fact(index, ",".join([*map(str, x.shape), kind]))
    for index in range(len(outputs)):
        loaded.set_output_fact(index, None)
    return [output.to_numpy() for output in loaded.into_model().into_runnable().run(list(feed.values()))]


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
    "tract": _in_tract,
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
            answer = " ".join(str(error).partition("Stack backtrace")[0].split())
        signal.alarm(0)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
