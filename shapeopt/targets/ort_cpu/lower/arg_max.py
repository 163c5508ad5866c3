"""ArgMax and ArgMin, which the CPU runs as scalar loops.

Rejected: any axis but the last. A Transpose, or a Max with a comparison and a ramp, takes as long as the loop.
"""

from __future__ import annotations

from shapeopt.ir import dim
from shapeopt.ir.args import Node, Type
from shapeopt.ir.ops import FLOAT32, INT64
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.maxima import require_no_nan
from shapeopt.rewrite.facts import may_make_nan
from shapeopt.rewrite.stages import lower
from shapeopt.targets.cpu import CPU, computes
from shapeopt.targets.ort_cpu.target import AnyCpu

LEAST_LENGTH = 256
BLOCK_COST = 4  # starting the Max of a block and looking at its result, in steps of the scalar loop
LEAST_GAIN = 3  # in those steps


# GatherND has a batch from opset 12.
@lower.rule("ArgMax", "ArgMin", types=[INT64], since=12, pays=lambda u: _is_large(u.src[0]), target=AnyCpu)
def split_arg_max(u: UOp) -> UOp | None:
    """On the CPU, an ArgMax or ArgMin of long rows finds the best block by a vectorized Max, and looks only there."""
    if not (x := u.src[0]).is_typed or x.dtype != FLOAT32 or x.rank < 2:  # the kernel for a vector is vectorized
        return None
    node = u.arg_as(Node)
    if node.given.get("axis", 0) not in (-1, x.rank - 1) or not _block_length(x):
        return None
    require_no_nan(x)
    if may_make_nan(x):
        raise Declined("the graph may make a NaN, which this operator skips and a Max does not")
    return _index_in_rows(x.reshape((dim.product(x.shape[:-1]), x.shape[-1])), node, is_first=True).reshape(u.shape)


def _is_large(x: UOp) -> bool:
    return computes(CPU.least_for_stages)(x)


def _block_length(x: UOp) -> int | None:
    length = x.shape[-1]
    if not isinstance(length, int) or length < LEAST_LENGTH:
        return None
    candidates = (n for n in range(CPU.vector, min(length // LEAST_GAIN, 1 << 14)) if length % n == 0)
    steps, block = min(((n + BLOCK_COST * length // n, n) for n in candidates), default=(length, 0))
    return block if steps * LEAST_GAIN <= length else None


def _index_in_rows(rows: UOp, node: Node, *, is_first: bool = False) -> UOp:
    """Of equal values, the first is in the first block that has one, and the last in the last."""
    (count, length), arena = rows.shape, rows.arena
    if not (block := _block_length(rows)) or not (is_first or _is_large(rows)):
        ties = [(name, value) for name, value in node.given.items() if name == "select_last_index"]
        return arena.node(Node(node.op_type, (Type(INT64, (count, 1)),), (("axis", 1), *ties)), (rows,))[0]
    per_row = dim.number(length) // block
    blocks = rows.reshape((count, per_row, block))
    best = _index_in_rows(blocks.reduce(node.op_type.removeprefix("Arg"), [2]).reshape((count, per_row)), node)
    (chosen,) = arena.node(Node("GatherND", (Type(rows.dtype, (count, block)),), (("batch_dims", 1),)), (blocks, best))
    return best * block + _index_in_rows(chosen, node)
