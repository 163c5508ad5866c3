"""The outcome of a verification, as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Coverage:
    """How much of the original was checked."""

    nodes: int = 0
    nodes_run: int = 0
    """All but those that were cut out, and those in branches that no feed reached."""
    cut_operators: list[str] = field(default_factory=list)
    """Operators that onnxruntime cannot load. They are unchanged, and their operands were compared."""
    inner_tensors: int = 0
    """Tensors that were compared besides the outputs."""
    missing_operators: list[str] = field(default_factory=list)
    """Those of `cut_operators` that claim to be standard, so that onnxruntime loads neither model."""
    unexercised_outputs: list[str] = field(default_factory=list)
    """Outputs of which no feed told anything. They are not verified, and the notes say why."""


@dataclass(frozen=True)
class Drift:
    """How far an output is from the original's, on one feed."""

    output: str
    difference: float = 0.0
    """The largest absolute difference of a finite value. Booleans and strings differ by 1."""
    magnitude: float = 0.0
    """The original's largest absolute value."""
    reshaped: bool = False
    """The shapes differ, as when a detector keeps another number of boxes."""


@dataclass(frozen=True)
class Verification:
    mismatch: str = ""
    """Empty if the models agree, else one line that says where and how they differ."""
    feeds: list[dict[str, list[int]]] = field(default_factory=list)
    """The shape of each input in each feed."""
    largest_error: float = 0.0
    """The largest accepted difference of a float, as a share of the magnitude that `rtol` applies to."""
    providers: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each provider that was asked for, how many nodes of the candidate it and the CPU ran."""
    coverage: Coverage = Coverage()
    notes: list[str] = field(default_factory=list)
    decisions_pinned: bool = False
    """A rounding flipped a decision, so `largest_error` is from runs in which both models decided alike."""
    end_to_end: Drift | None = None
    """The output that moved most for its size, with nothing pinned or excused. None if all are the same."""
    doubt: str = ""
    """Why the feeds cannot tell whether the models agree, though they compute something in different ways."""
