"""Profile a model so that its kernels can be traced to its nodes, and add its layers to a benchmark."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.model import Model
from shapeopt.runtime.benchmark import Benchmark
from shapeopt.runtime.layers.booking import book
from shapeopt.runtime.layers.needs import Needs
from shapeopt.runtime.layers.pairing import layer_changes, paired
from shapeopt.runtime.layers.peaks import Peaks
from shapeopt.runtime.layers.tags import TaggedModel
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.stopwatch import Profile, Stopwatch, TimedKernel


class TracedProfile(NamedTuple):
    tagged: TaggedModel
    profile: Profile
    unfused: list[TimedKernel]

    @staticmethod
    def of(stopwatch: Stopwatch, model: Model, seconds: float) -> TracedProfile:
        tagged = TaggedModel(inline_functions(model))
        with Runnable(tagged.model, None).on_disk() as path:
            return TracedProfile(tagged, stopwatch.profile(path, seconds, 1), stopwatch.unfused_kernels(path))


def with_layers(found: Benchmark, traces: Sequence[TracedProfile], stopwatch: Stopwatch) -> Benchmark:
    bookings = [
        book(tagged, profile.kernels, unfused, timing.milliseconds.value / 1000)
        for timing, (tagged, profile, unfused) in zip(found.timings, traces)
    ]
    kernels, changes = [bookings[0].kernels], None
    if len(bookings) == 2:
        pieces = paired(*bookings)
        kernels, changes = [*kernels, [each for piece in pieces for each in piece[1]]], layer_changes(pieces)
    input_bytes = sum(value.nbytes for value in stopwatch.feed.values() if isinstance(value, np.ndarray))
    peaks = Peaks(stopwatch)
    needs = (Needs(each, input_bytes, peaks) for each in kernels)
    timings = [replace(timing, layers=each.layers(), limit=each.limit()) for timing, each in zip(found.timings, needs)]
    return replace(found, timings=timings, layer_changes=changes)
