"""A target is data: what a runtime can do, and what it does fast."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    """When a reduction becomes two stages."""

    ratio: int = 32768  # the least number of inputs for each output
    divisors: tuple[int, int] = (8, 256)  # the range that the number of partial results is taken from
    largest_intermediate: int = 1 << 22


@dataclass(frozen=True)
class Target:
    name: str
    onnxruntime: bool  # lowering may rely on its habits
    splitting: Splitting | None
    contrib: bool = False

    @property
    def cpu(self) -> bool:
        return self.name == "cpu"


TARGETS = {
    "cpu": Target("cpu", onnxruntime=True, splitting=Splitting(ratio=32, divisors=(4, 32))),
    "gpu": Target("gpu", onnxruntime=True, splitting=Splitting()),
    "portable": Target("portable", onnxruntime=False, splitting=None),
}
