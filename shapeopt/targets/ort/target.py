"""What onnxruntime does on every provider."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Dialect
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.target import Target
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort.quirks import quirks_of

OTHER_DIVISORS = ((2, 4), (8, 16), (64, 256))


@dataclass(frozen=True)
class Splitting:
    """When a reduction becomes two stages."""

    ratio: int  # the least number of inputs for each output
    divisors: tuple[int, int]  # the range that the number of partial results is taken from
    largest_intermediate: int = 1 << 22
    least_elements: int = CPU.least_for_stages


class Ort(Target):
    has_contrib = True
    splitting: Splitting
    prefers_fusions = False  # whether a contrib operator is taken wherever it leaves fewer kernels
    fused_attention_bytes = 0  # the least size of the scores at which the contrib kernel is faster

    def __init__(self, options: RewriteOptions) -> None:
        self.quirks = quirks_of(options.providers)
        given: dict[str, Any] = {
            "ratio": options.split_ratio,
            "divisors": options.split_divisors,
            "largest_intermediate": options.split_max_intermediate,
        }
        self.splitting = replace(self.splitting, **{name: value for name, value in given.items() if value is not None})

    def other_splittings(self, elements: int) -> Iterator[tuple[str, Self]]:
        """This target with the other numbers of partial results that `--tune` times, unless the user has set any."""
        for least, most in OTHER_DIVISORS if self.splitting == type(self).splitting else ():
            other = copy.copy(self)
            ratio, fewest = min(self.splitting.ratio, 4 * most), min(self.splitting.least_elements, elements)
            other.splitting = replace(self.splitting, ratio=ratio, divisors=(least, most), least_elements=fewest)
            yield f"{least} to {most} pieces", other

    def dialect(self, opset: int, has_allowzero: bool) -> Dialect:
        return Dialect(opset, allowzero=opset >= 14, fuses_norms=True)

    def is_worth_timing(self, trade: Trade) -> bool:
        """Whether it makes a pool where there was none: how fast one is depends much on its window and layout."""
        return any(u.op is Op.POOL for u in trade.born) and all(u.op is not Op.POOL for u in trade.dead)
