"""The sizes that a value reads while the model runs, and those that no rewrite may read.

A size is *misinferred* if onnx's shape inference has a wrong number for it, as after some pools with `ceil_mode`.
onnxruntime's kernel makes the right size, but a Shape node is folded to the wrong one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Pad, Ramp, Sizes
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Arena, UOp


def readings(values: Iterable[UOp]) -> dict[Hashable, Shape]:
    """Each part of `values` that needs sizes as an operand, with the sizes that it may need."""
    found: dict[Hashable, Shape] = {}
    for u in values:
        match u.arg:
            case Move(_, steps):
                found |= {step: step.source + step.shape for step in steps if step.computes_sizes}
            case Sizes(sizes):
                found[u.arg] = sizes
            case Ramp(start, _, length):
                found[u.arg] = start, length
            case Pad(before, after):
                found[u.arg] = before + after
            case _ if u.op is Op.EXPAND:
                found[u.arg] = u.attrs["shape"]
    return {part: sizes for part, sizes in found.items() if dim.static(sizes) is None}


def note_misinferred(arena: Arena, sizes: Iterable[Dim]) -> None:
    arena.misinferred.update(_serials(sizes))


def has_misinferred(arena: Arena, sizes: Iterable[Dim]) -> bool:
    return bool(arena.misinferred) and not _serials(sizes).isdisjoint(arena.misinferred)


def _serials(sizes: Iterable[Dim]) -> set[int]:
    return {symbol.serial for size in sizes for symbol in dim.symbols(size)}
