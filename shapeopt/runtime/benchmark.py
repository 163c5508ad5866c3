"""The outcome of timing, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["faster", "no faster", "failed", "out of time"]


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Layer:
    """Kernels of one operator and the same shapes, as in repeated blocks. The figures are of all of them together."""

    nodes: list[str]
    """The first model's name for each."""
    operator: str
    """What onnxruntime runs, after its own fusions."""
    inputs: list[str]
    outputs: list[str]
    milliseconds: float
    multiplications: int
    needed_milliseconds: float
    """The time of their multiplications, or of reading and writing their bytes, at this machine's best rate."""
    one_thread: bool
    """They leave the other threads idle."""


@dataclass(frozen=True)
class Limit:
    """The time that a model's convolutions and matrix products need on this machine, if all else took none."""

    milliseconds: float
    bound: Literal["multiplications", "memory"]
    multiplications: int
    multiplications_per_second: float
    bytes_read: int
    """Of their weights, and of the model's inputs."""
    bytes_per_second: float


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
    layers: list[Layer] | None = None
    """The costliest first. They add up to the latency. None if the provider does not time its kernels."""
    limit: Limit | None = None


@dataclass(frozen=True)
class LayerChange:
    """A piece of the first model, with its repetitions, beside the piece of the second that does its work."""

    nodes: list[str]
    """The first model's name for the costliest node of each repetition."""
    inputs: list[str]
    operators_before: list[str]
    operators_after: list[str]
    milliseconds_before: float
    milliseconds_after: float


@dataclass(frozen=True)
class Step:
    """One way to run `optimize`, which was tried. Its command includes the earlier steps that were faster."""

    name: str
    command: str
    outcome: Outcome
    speedup: float | None
    """Over the model as it is. None if it was not timed, as when it changes nothing."""
    price: str
    """What the step gives up."""


@dataclass(frozen=True)
class Benchmark:
    provider: str
    feed: dict[str, list[int]]
    timings: list[Timing]
    speedup: Estimate | None
    """The first model's time divided by the second's."""
    models: list[str | None] = field(default_factory=list)
    """The paths that `bench` was given."""
    layer_changes: list[LayerChange] | None = None
    advice: list[Step] | None = None
    """For the last model."""
    guessed_inputs: list[str] = field(default_factory=list)
    """Those of `feed` with a size that neither the model nor the user gave."""
