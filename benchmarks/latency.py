"""Time models side by side, as they are deployed: under onnxruntime with its own optimizations on."""

import os
import random
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort


def session(model: Path | bytes, threads: int, *, blocked: bool = True) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # an idle session leaves the cores free
    without = set() if blocked else {"NchwcTransformer"}  # as on Linux for ARM
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], disabled_optimizers=without)


def latencies(
    models: Mapping[str, Path | bytes],
    feed: Mapping[str, Any],
    seconds: float,
    threads: int = 2,
    *,
    blocked: bool = True,
) -> dict[str, float]:
    """Median seconds a run. The models take turns, in three fresh sets of sessions, so drift affects all alike."""
    samples: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(3):
        sessions = [(name, session(model, threads, blocked=blocked)) for name, model in models.items()]
        end, rounds = time.perf_counter() + seconds / 3, 0
        while rounds < 5 or time.perf_counter() < end:
            for name, each in random.sample(sessions, len(sessions)):
                start = time.perf_counter()
                each.run(None, feed)
                if rounds >= 2:
                    samples[name].append(time.perf_counter() - start)
            rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}
