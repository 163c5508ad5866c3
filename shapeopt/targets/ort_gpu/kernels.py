"""The operators, types and opsets for which CUDA has a kernel. Any other node falls back to the CPU, between copies."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from shapeopt.ir.args import Node
from shapeopt.ir.operators import written_operators
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.target import Limit

_TYPED_BY_RESULT = ("Where", "ConstantOfShape", "Range")  # any other goes by the type of its first input


def lacks_kernel(op_type: str, dtype: str, opset: int) -> bool:
    """An operator that is not listed has no kernel on the CPU either: onnxruntime puts its parts in its place."""
    rows = [types for since, types in _table().get(op_type, ()) if since <= opset]
    return bool(rows) and dtype not in rows[-1]


@cache
def _table() -> dict[str, list[tuple[int, list[str]]]]:
    table = defaultdict(list)
    for line in files(__package__).joinpath("cuda_kernels.txt").read_text(encoding="utf-8").splitlines()[1:]:
        op_type, since, *types = line.split()
        table[op_type].append((int(since), types))
    return table


def _falling_back(values: Iterable[UOp]) -> Counter[tuple[str, str]]:
    found: Counter[tuple[str, str]] = Counter()
    for u in (u for u in values if not u.is_constant):  # onnxruntime folds the others as it loads
        domain = f"{u.arg.domain}." if isinstance(u.arg, Node) and u.arg.domain else ""
        for name in written_operators(u):
            dtype = (u if name in _TYPED_BY_RESULT or not u.src else u.src[0]).type.dtype
            if dtype is not None and lacks_kernel(domain + name, dtype.name, u.arena.dialect.opset):
                found[domain + name, dtype.name] += 1
    return found


def _adds_fallback(trade: Trade) -> bool:
    return bool((added := _falling_back(trade.born)) and added - _falling_back(trade.dead))


CUDA_KERNELS = Limit(
    "CUDA, by the lists of 1.23 and 1.32", "CUDA has no kernel for an operator that it adds", set(Op), _adds_fallback
)
