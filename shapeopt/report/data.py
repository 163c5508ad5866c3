"""A report is plain data. Its field names are the keys of the JSON form, which docs/report.md describes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from shapeopt.errors import ShapeoptError
from shapeopt.report.wording import some
from shapeopt.runtime.benchmark import Benchmark, Estimate
from shapeopt.verification.outcome import Verification

if TYPE_CHECKING:
    from shapeopt.schedule.listing import KernelEntry

INTERNAL_ERROR = 70  # EX_SOFTWARE


@dataclass
class Figures:
    nodes: int
    operators: dict[str, int]
    file_bytes: int
    kernels: int
    bytes_moved: int
    peak_bytes: int
    all_kernels: int  # of the nodes as they stand in the file, size computations included
    sizes_known: bool = True  # if not, the bytes rest on guesses at sizes that only the running model knows


@dataclass(frozen=True)
class Blame:
    """The first rewrite after which the result is wrong."""

    number: int
    rule: str
    nodes: list[str]
    skip_helps: bool

    def __str__(self) -> str:
        remedy = "avoids it" if self.skip_helps else "leaves another fault"
        where = f" at {some(self.nodes)}" if self.nodes else ""
        return f"rewrite {self.number}, {self.rule}{where}, is at fault, and --skip {self.rule} {remedy}"


@dataclass(frozen=True)
class Omission:
    """What was left out so that the result verifies."""

    scope: Literal["rewrite", "rule", "inexact", "rest"]
    mismatch: str  # of the result that had it
    rule: str | None = None
    nodes: list[str] = field(default_factory=list)
    number: int | None = None

    def __str__(self) -> str:
        where = f" at {some(self.nodes)}" if self.nodes else ""
        return {
            "rewrite": f"one rewrite by {self.rule}{where}",
            "rule": f"the rule {self.rule}, first at fault{where or f' in rewrite {self.number}'}",
            "inexact": "every rule that is not exact",
            "rest": "every rewrite" + f" from number {self.number} on" * (self.number != 1),
        }[self.scope]


@dataclass(frozen=True)
class Box:
    """One operator in a piece of a graph, or a value that enters the piece."""

    operator: str
    type: str
    sources: list[int]  # positions in the same list of boxes


@dataclass(frozen=True)
class Rewrite:
    """Firings of one rule that differ only in their sizes and place, as in repeated layers."""

    count: int
    bytes_saved: int
    nodes: list[list[str]]  # the original nodes of each firing
    before: list[Box]  # of the firing that saved the most
    after: list[Box]


@dataclass(frozen=True)
class RuleEffect:
    rule: str
    count: int
    bytes_saved: int
    rewrites: list[Rewrite]


@dataclass(frozen=True)
class NearMiss:
    rule: str
    reason: str
    nodes: list[str]


@dataclass(frozen=True)
class Movement:
    """Copies of one kind that are still in the result."""

    operators: str
    source: str
    result: str
    reason: str
    count: int
    bytes_moved: int
    nodes: list[str]


@dataclass(frozen=True)
class LostSizes:
    """Nodes of one operator, after which sizes are known only while the model runs."""

    operator: str
    nodes: list[str]
    type: str  # of the first one's result


@dataclass(frozen=True)
class AddedNodes:
    """A rule that leaves more nodes than it found, and what it is for."""

    rule: str
    count: int
    purpose: str


@dataclass(frozen=True)
class Machine:
    processor: str
    runtime: str
    provider: str
    threads: int  # 0 if onnxruntime chose


@dataclass(frozen=True)
class TimedAlternative:
    """The time of the kernels that it changes, at all the places of its site."""

    name: str
    milliseconds_without: float
    milliseconds: float
    extra_bytes: int


@dataclass(frozen=True)
class TunedSite:
    key: str
    rule: str
    count: int
    nodes: list[str]
    default: str
    picked: str
    alternatives: list[TimedAlternative]


@dataclass(frozen=True)
class Deployment:
    """What `--deploy` took beyond the default."""

    sites: dict[str, int]  # by rule
    extra_bytes: int  # of the constants, once they are loaded
    wanted_bytes: int  # with which it would gain clearly more; otherwise 0


@dataclass
class Tuning:
    machine: Machine
    feed: dict[str, list[int]] = field(default_factory=dict)
    replayed: bool = False
    changed: int = 0  # the sites that do not take their default
    speedup: Estimate | None = None  # over the untuned result
    extra_bytes: int = 0
    seconds: float = 0.0
    trials: int = 0
    ran_out: bool = False
    sites: list[TunedSite] = field(default_factory=list)
    improved: bool = False  # it surely beats the result of `--deploy`


@dataclass
class Report:
    model: str | None = None
    output: str | None = None
    target: str | None = None
    status: Literal["optimized", "unchanged", "failed"] = "failed"
    exit_status: int = 0
    error: str | None = None
    before: Figures | None = None
    after: Figures | None = None
    rules: dict[str, int] = field(default_factory=dict)
    fixed_axes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    verification: Verification | None = None
    blame: Blame | None = None
    benchmarks: list[Benchmark] = field(default_factory=list)
    rewrites: list[RuleEffect] | None = None
    near_misses: list[NearMiss] | None = None
    movement: list[Movement] | None = None
    kernels: list[KernelEntry] | None = None
    uops: str | None = None
    left_out: list[Omission] = field(default_factory=list)
    tuning: Tuning | None = None
    batch_axes: list[str] = field(default_factory=list)
    assumed_sizes: dict[str, int] = field(default_factory=dict)
    added_nodes: list[AddedNodes] = field(default_factory=list)
    lost_sizes: list[LostSizes] | None = None
    guessed_sizes: list[str] = field(default_factory=list)  # those of `assumed_sizes` that the user did not give
    bench_command: str | None = None
    deployment: Deployment | None = None
    resized_axes: list[str] = field(default_factory=list)

    def fail(self, error: Exception) -> None:
        self.status = "failed"
        if isinstance(error, ShapeoptError):
            self.exit_status, self.error = error.exit_status, str(error)
        else:
            self.exit_status, self.error = INTERNAL_ERROR, f"a bug in shapeopt: {error!r}"


@dataclass(frozen=True)
class RuleInfo:
    name: str
    stage: str
    exact: bool
    doc: str
