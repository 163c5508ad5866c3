"""Products of one value as one product, where there are so few rows that each kernel's start is what costs."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.siblings import is_decode_step, merged, siblings_of
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort.target import Ort


@lower.regional_rule(Op.MATMUL, target=Ort)
def merge_sibling_products(u: UOp, users: Users, target: Ort) -> Iterator[Alternative]:
    """The queries, keys and values of a decoding step come from one product and a Split.

    On a CPU that gains 1% and takes more memory, so only `--tune` may take it there.
    """
    x = u.src[0]
    if x.is_constant or len(linears := siblings_of(u, users)) < 2:
        return
    is_small = min(elements(each.weight) for each in linears) <= CPU.most_merged_weights
    if is_decode_step(linears, users):
        yield Alternative(lambda: merged(linears), pays=is_small and target.prefers_fusions)
