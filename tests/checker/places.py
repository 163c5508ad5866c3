"""Take an example to the places that each target promises: other runtimes, WebAssembly and `quantize_static`."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
import other_runtimes
from checker.judge import Trial
from onnxruntime.quantization import QuantType, quantize_static

TARGETS = ["cpu", "portable", "web"]  # and the example's own
TOLERANCE = 1e-3
MOST_NOISE_GROWTH = 2  # in 8 bits
USUAL_NOISE = 0.05  # of a few operators in 8 bits, where the original may have none that the quantizer takes
SPREAD = 3  # of the calibration data, so that an intermediate such as e^x shows its range


def broken_promises(example, runtimes):
    """Each trial whose rule fires, with what goes wrong in a place where the original works."""
    if example.options.get("contrib"):  # which gives up other places
        return
    model, seen = example.model(), set()
    for target in dict.fromkeys([example.options.get("target", "cpu"), *TARGETS]):
        trial = Trial(replace(example, options=example.options | {"target": target}), model)
        if trial.result is model or example.rule not in trial.fired or not trial.keeps_promise:
            continue
        name, expected = next(iter(trial.expected.items()))
        result, feed = trial.result.SerializeToString(), trial.feeds[name]
        for place in [*runtimes, "quantize_static"]:
            if (place == "tract" and target != "portable") or (place, result) in seen:
                continue
            seen.add((place, result))
            if fault := _fault(place, trial, feed, expected):
                yield trial, f"in {place}, {fault}"


def _fault(place, trial, feed, expected):
    if place != "quantize_static":
        tolerance = max(TOLERANCE, trial.tolerance.rtol)
        return other_runtimes.fault(place, trial.original, trial.result, feed, expected, tolerance)
    if not any(each.dtype == np.float32 for each in expected):
        return None
    within_domain = np.abs if any(np.isnan(each).any() for each in expected) else np.asarray  # NaN cannot calibrate
    feed = {name: within_domain(SPREAD * x) if x.dtype == np.float32 else x for name, x in feed.items()}
    if (after := noise_in_8_bits(trial.result, feed)) <= USUAL_NOISE:
        return None
    before = noise_in_8_bits(trial.original, feed)
    return f"the error grows from {before:.1%} to {after:.1%}" if after > MOST_NOISE_GROWTH * before else None


def noise_in_8_bits(model, feed):
    """The largest relative distance of an output once the model is quantized, or infinity if it cannot be."""
    feeds, outputs = iter([feed]), [value.name for value in model.graph.output]
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with TemporaryDirectory() as folder, np.errstate(all="ignore"):
        source, quantized = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        logging.disable()
        try:  # weights get 7 bits, since AVX2's kernels saturate on 8
            quantize_static(source, quantized, reader, activation_type=QuantType.QUInt8, reduce_range=True)
        except Exception:
            return np.inf
        finally:
            logging.disable(logging.NOTSET)
        both = model.SerializeToString(), quantized.read_bytes()
        expected, actual = (other_runtimes.run("onnxruntime", each, feed, outputs) for each in both)
        return np.inf if isinstance(actual, str) else max(map(_distance, expected, actual))


def _distance(want, got):
    want, got = (each[np.isfinite(want)].astype(np.float64) for each in (want, got))
    return np.nan_to_num(np.linalg.norm(got - want) / (np.linalg.norm(want) + 1e-9), nan=np.inf)
