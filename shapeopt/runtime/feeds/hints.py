"""What an input's values must be like, judged by what reads them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from onnx import NodeProto

from shapeopt.runtime.dataflow import MOVES, Dataflow, attribute, moves
from shapeopt.runtime.feeds import masks, structural
from shapeopt.runtime.inputs import Input

_Use = tuple[NodeProto, int]

# (operator, position of the indices) -> position of the table
_LOOKUPS = {
    ("Gather", 1): 0, ("GatherElements", 1): 0, ("GatherBlockQuantized", 1): 0, ("ScatterElements", 1): 0,
    ("EmbedLayerNormalization", 0): 2, ("EmbedLayerNormalization", 1): 4, ("EmbedLayerNormalization", 8): 3,
    ("QEmbedLayerNormalization", 0): 2, ("QEmbedLayerNormalization", 1): 4, ("RotaryEmbedding", 1): 2,
}  # fmt: skip
_LENGTHS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)}
_COUNTS: dict[tuple[str, int], Callable[[int, int], int]] = {
    ("GroupQueryAttention", 5): lambda new, cached: cached + new - 1,
    ("GroupQueryAttention", 6): lambda new, cached: cached + new,
    # These write into the cache, after this many tokens.
    ("DecoderMaskedMultiHeadAttention", 7): lambda new, cached: max(cached - new, 0),
    ("MultiHeadAttention", 8): lambda new, cached: max(cached - new, 0),
}
_SIZES = {
    ("ConstantOfShape", 0), ("Expand", 1), ("Loop", 0), ("Pad", 1), ("Range", 1), ("Range", 2), ("Reshape", 1),
    ("Resize", 2), ("Resize", 3), ("Tile", 1), ("TopK", 1), ("Upsample", 1),
}  # fmt: skip
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_KEEPS_AXES = {"Add", "Cast", "Div", "Identity", "Mul", "Sub"}
_VOCABULARY = re.compile(r"(cats|keys|pool|classes)_(strings|int64s)|(string|int64)_vocabulary")
_UNKNOWN_TABLE = 2  # rows that a computed table is taken to have


@dataclass(frozen=True)
class Hint:
    """The first field that is set decides."""

    bounds: tuple[float, float] | None = None
    mask: bool = False
    length: bool = False
    count: Callable[[int, int], int] | None = None
    """Its value, from the number of a decoder's new tokens and the length of its cache."""
    switches: tuple[Any, ...] = ()
    """Values of a single number that lead to different branches."""
    words: tuple[Any, ...] = ()
    sentences: bool = False


def hint(value: Input, flow: Dataflow) -> Hint:
    uses = list(flow.uses(value.name, moves))
    places = {(node.op_type, position) for node, position in uses}
    single = value.dims is not None and all(dim == 1 for dim in value.dims)
    if value.dtype.hasobject or value.container == "map":
        reached = list(flow.uses(value.name, lambda node, _: not _words(node)))
        words = [word for node, _ in reached for word in _words(node)] + _compared_with(uses, flow)
        splits = any(node.op_type in ("Tokenizer", "StringSplit") for node, _ in reached)
        kept = (word for word in words if isinstance(word, str) or value.container == "map")
        return Hint(words=tuple(dict.fromkeys(kept)), sentences=splits)
    if value.is_mask and not single:
        return Hint(mask=True)
    if value.dtype.kind == "b":
        return Hint(switches=(True, False) if single else ())
    if counts := places & _COUNTS.keys():
        return Hint(count=_COUNTS[min(counts)])
    if rows := [count for use in uses if (count := _table_rows(use, flow))]:
        return Hint(bounds=(0, min(rows) - 1))
    if single and (switches := _switches(value, uses, flow)):
        return Hint(switches=switches)
    if places & _SIZES:
        return Hint(bounds=(1, 3))
    if structural.scales_a_size(value, flow, _SIZES):
        return Hint(bounds=(1, 1.5))
    if value.dtype.kind not in "iu":
        return Hint(bounds=_split_points(uses))
    if places & _LENGTHS or (len(value.dims or ()) <= 1 and ("len" in value.name.lower() or _ends_a_range(uses, flow))):
        return Hint(length=True)
    if words := [word for node, _ in uses for word in _words(node) if isinstance(word, int)]:
        return Hint(words=tuple(words))
    known = [number for number in _compared_with(uses, flow) if abs(number) < 2**31]
    return Hint(bounds=(min(known), max(known)) if len(set(known)) > 2 else None)


def as_read(value: Input, flow: Dataflow) -> Input:
    """`value`, with what its readers tell of it."""
    return replace(_with_channels(value, flow), is_mask=masks.is_mask(value, flow))


def _with_channels(value: Input, flow: Dataflow) -> Input:
    """Exporters often leave the channels free, though the first convolution fixes them."""
    dims = value.dims or ()
    if len(dims) < 3 or isinstance(dims[1], int):
        return value
    for node, position in flow.uses(value.name, lambda node, _: node.op_type in _KEEPS_AXES):
        if (node.op_type, position) == ("Conv", 0) and (kernel := flow.constant(node.input[1])):
            return replace(value, dims=(dims[0], attribute(node, "group", 1) * kernel.shape[1], *dims[2:]))
    return value


def _table_rows(use: _Use, flow: Dataflow) -> int | None:
    node, position = use
    if (node.op_type, position) == ("OneHot", 0):
        depth = flow.constant(node.input[1])
        return int(depth.array().item()) if depth else _UNKNOWN_TABLE
    if (node.op_type, position) not in _LOOKUPS:
        return None
    table = flow.weight_shape(node.input[_LOOKUPS[node.op_type, position]])
    axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
    return table[axis] if table else _UNKNOWN_TABLE


def _ends_a_range(uses: list[_Use], flow: Dataflow) -> bool:
    """As in `arange(T) < lengths`."""

    def is_computed(name: str) -> bool:
        return flow.maker[name].op_type not in MOVES

    others = [node.input[1 - position] for node, position in uses if node.op_type in _COMPARISONS]
    return any(
        name in flow.maker and flow.maker[name].op_type == "Range" for name in flow.ancestors(others, is_computed)
    )


def _compared_with(uses: list[_Use], flow: Dataflow) -> list[Any]:
    others = (flow.constant(node.input[1 - position]) for node, position in uses if node.op_type in _COMPARISONS)
    return [item for other in others if other and other.size <= 4096 for item in other.array().reshape(-1).tolist()]


def _switches(value: Input, uses: list[_Use], flow: Dataflow) -> tuple[Any, ...]:
    """Each constant that the number is compared with, and a value on either side of them."""
    known = [number for number in _compared_with(uses, flow) if math.isfinite(number)]
    if not known:
        return (1, 0) if any(node.op_type == "If" for node, _ in uses) else ()
    sides = [max(known) + 1, min(known) - 1]
    return tuple(dict.fromkeys(n for n in (*known[:6], *sides) if n >= 0 or value.dtype.kind != "u"))


def _split_points(uses: list[_Use]) -> tuple[float, float] | None:
    """The span of a tree ensemble's thresholds: outside it, every row falls in the same leaves."""
    points = [point for node, _ in uses for a in node.attribute if a.name == "nodes_values" for point in a.floats]
    return (min(points) - 1, max(points) + 1) if points else None


def _words(node: NodeProto) -> list[Any]:
    lists = (attribute for attribute in node.attribute if _VOCABULARY.fullmatch(attribute.name))
    return [word for a in lists for word in [s.decode(errors="replace") for s in a.strings] or a.ints]
