"""The outcome of timing, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Timing:
    """One model on one provider, with onnxruntime's optimizations on."""

    milliseconds: Estimate
    runs: int
    operators: dict[str, float]
    """Milliseconds per run in each type of kernel, the largest first. Profiling adds a little to each call."""
    providers: dict[str, int]
    """How many nodes each provider ran."""
    load_milliseconds: float | None = None
    """The time to make a session, in a new process."""
    resident_bytes: int | None = None
    """What that process has grown by once it has loaded the model and run it. None except on Linux."""


@dataclass(frozen=True)
class Benchmark:
    provider: str
    feed: dict[str, list[int]]
    timings: list[Timing]
    speedup: Estimate | None
    """The first model's time divided by the second's."""
