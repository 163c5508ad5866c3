"""Tell a decoder's cache, new tokens and masks by what reads them, and tie their sizes.

Guessing would not do: GroupQueryAttention takes a mask that is no longer than the new tokens, and then reads no cache.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnx import NodeProto

from shapeopt.runtime.dataflow import Dataflow, attribute, moves
from shapeopt.runtime.feeds.sizes import Axis, Tying
from shapeopt.runtime.inputs import Input, Shape

# The operands that take past keys and values, whose last axes are heads, tokens and a head's size.
_PAST = {
    "Attention": (4, 5), "DecoderMaskedMultiHeadAttention": (5, 6), "GroupQueryAttention": (3, 4),
    "MultiHeadAttention": (6, 7), "SparseAttention": (3, 4),
}  # fmt: skip
_PAST_BESIDE_WEIGHTS = {"Attention": (4,), "DecoderMaskedSelfAttention": (4,), "QAttention": (8,)}  # onnxruntime's own
_PRODUCTS = {"Einsum", "FusedMatMul", "MatMul", "MatMulInteger", *_PAST}
_KEEPS_AXES = {"Cast", "DequantizeLinear", "Identity"}
_KEEPS_VALUES = {"Div", "DynamicQuantizeLinear", "Mul", "QuantizeLinear", "RotaryEmbedding"}
_KEEPS_WIDTH = {"Add", "Clip", "Neg", "Relu", "Sub", "Tanh", *_KEEPS_AXES, *_KEEPS_VALUES}
_MOST_MASKS = 4
_BATCH, _NEW, _CACHED, _TOTAL, _CONTEXT = "#batch", "#new", "#cached", "#total", "#context"

_Dims = tuple[int | str, ...]


@dataclass(frozen=True)
class _Cache:
    dims: _Dims
    """With the sizes that its reader fixes."""
    axis: int
    """Of its tokens."""
    reader: NodeProto


class Decoder:
    """Has no `tyings` unless the model appends to a cache."""

    def __init__(self, inputs: Sequence[Input], flow: Dataflow) -> None:
        self._flow, self._inputs = flow, inputs
        self._caches = self._find_caches()
        self._tokens = self._find_tokens()

    def reads_cache(self, node: NodeProto) -> bool:
        return any(cache.reader is node for cache in self._caches.values())

    def head_axes(self, tying: Tying) -> set[int | Axis]:
        """Those of the caches that count neither rows nor tokens."""
        counts = (tying.batch, *(tying.tokens or ()))
        return {dim for name in self._caches for dim in tying.dims[name] if dim not in counts}

    def tyings(self, fixed: Mapping[str, Shape]) -> list[Tying]:
        """The likeliest first. Which masks cover the cache, and which an encoder's output, only a run can tell."""
        if not self._tokens or any(spec.dims is None for spec in self._inputs):
            return []
        masks = [spec.name for spec in self._inputs if self._may_cover_cache(spec)]
        choices = [masks, *([name] for name in masks[::-1][:_MOST_MASKS]), []]
        found = [self._tying(chosen, fixed, by_name) for chosen in choices for by_name in (True, False)]
        return [tying for index, tying in enumerate(found) if tying not in found[:index]]

    def _find_caches(self) -> dict[str, _Cache]:
        """Where the new keys are an input too, the cache is the one with more axes, or else the first."""
        found: dict[str, _Cache] = {}
        joins: dict[int, list[tuple[Input, int, NodeProto]]] = {}
        for spec in (spec for spec in self._inputs if len(spec.dims or ()) > 2 and not spec.is_mask):
            for node, position in self._flow.uses(spec.name, lambda n, at: moves(n, at) and n.op_type != "Concat"):
                if position in past_operands(node) and len(dims := spec.dims or ()) > 3:
                    found[spec.name] = _Cache(self._with_heads(dims, node), len(dims) - 2, node)
                elif self._appends(node) and spec.dtype.kind == "f":
                    joins.setdefault(id(node), []).append((spec, position, node))
        for operands in joins.values():
            spec, _, node = min(operands, key=lambda each: (-len(each[0].dims or ()), each[1]))
            found.setdefault(spec.name, _Cache(spec.dims or (), self._token_axis(spec, node), node))
        return found

    def _appends(self, node: NodeProto) -> bool:
        """A Concat on the way to attention or an output, or beside a mask. What a function does cannot be seen."""
        if node.op_type != "Concat":
            return any(
                (each.domain, each.name) == (node.domain, node.op_type) for each in self._flow.model.proto.functions
            )
        uses = self._flow.uses(node.output[0], lambda n, at: moves(n, at) or n.op_type in _KEEPS_VALUES)
        readers = [node, *(reader for reader, _ in uses)]
        outputs = {value.name for value in self._flow.graph.output}
        return any(spec.is_mask and len(spec.dims or ()) == 2 for spec in self._inputs) or any(
            (each.op_type in _PRODUCTS and not any(map(self._flow.constant, each.input[:2])))
            or (each.op_type in ("Concat", *_KEEPS_AXES) and each.output[0] in outputs)
            for each in readers
        )

    def _token_axis(self, spec: Input, join: NodeProto) -> int:
        rank = len(dims := spec.dims or ())
        direct = (node for node, _ in self._flow.uses(spec.name, lambda node, _: node.op_type in _KEEPS_AXES))
        if join.op_type == "Concat" and any(node is join for node in direct):
            return int(attribute(join, "axis")) % rank
        return next((axis for axis in (rank - 2, *range(rank - 1, 1, -1)) if isinstance(dims[axis], str)), rank - 2)

    def _with_heads(self, dims: _Dims, node: NodeProto) -> _Dims:
        """Exporters leave these sizes free, and under one name even where the layers differ."""
        weights = self._flow.weight_shape(node.input[1]) if _has_weights(node) else None
        width = weights[-1] if weights else self._width(node.input[0])
        known = {
            -3: attribute(node, "kv_num_heads", attribute(node, "num_heads")),
            -1: width and head_size(node, width),
        }
        return tuple(
            dim if isinstance(dim, int) else known.get(axis) or dim for axis, dim in enumerate(dims, -len(dims))
        )

    def _width(self, name: str) -> int | None:
        """The size of the last axis, where a weight or a constant shape on the way gives it."""

        def sets_width(tensor: str) -> bool:
            op_type = self._flow.maker[tensor].op_type
            return op_type not in _KEEPS_WIDTH and "Normalization" not in op_type

        declared = {spec.name: spec.dims[-1] for spec in self._inputs if len(spec.dims or ()) == 3 and spec.dims}
        for tensor in self._flow.ancestors([name], sets_width):
            width = declared.get(tensor)
            if (node := self._flow.maker.get(tensor)) and node.op_type == "MatMulNBits":
                width = attribute(node, "N")
            elif node and ("MatMul" in node.op_type or node.op_type == "Gather"):
                weights = self._flow.weight_shape(node.input[node.op_type != "Gather"])
                width = weights[-1] if weights and len(weights) == 2 else None
            elif node and node.op_type in ("Reshape", "Split") and (sizes := self._flow.constant(node.input[-1])):
                width = int(sizes.array().flat[list(node.output).index(tensor) if node.op_type == "Split" else -1])
            if isinstance(width, int) and width > 1:
                return width
        return None

    def _find_tokens(self) -> list[Input]:
        """The inputs from which the first layer computes what it appends."""
        if not (first := next(filter(self.reads_cache, self._flow.nodes), None)):
            return []
        operands = first.input[:1] if past_operands(first) else first.input
        sources = set(self._flow.ancestors(operands, lambda name: self._flow.maker[name].op_type == "Shape"))
        others = (spec for spec in self._inputs if spec.name not in self._caches and not spec.is_mask)
        return sorted(
            (spec for spec in others if spec.name in sources and spec.dims), key=lambda s: len(s.dims or ()) < 2
        )

    def _new_axis(self, spec: Input) -> int:
        rank, cache = len(dims := spec.dims or ()), next(iter(self._caches.values()))
        if rank == len(cache.dims):
            return cache.axis
        return max((axis for axis in range(1, rank) if isinstance(dims[axis], str)), default=min(rank - 1, 1))

    @property
    def _new(self) -> int | str:
        return (self._tokens[0].dims or ())[self._new_axis(self._tokens[0])]

    def _may_cover_cache(self, spec: Input) -> bool:
        if spec.name in self._caches or spec in self._tokens or len(dims := spec.dims or ()) < 2:
            return False
        return isinstance(dims[-1], str) and (spec.is_mask or not dims[-1].strip("?") or dims[-1] != self._new)

    def _roles(self, spec: Input, covers_cache: bool, by_name: bool) -> Iterator[int | str]:
        """A name for each free axis, which it shares with those of the same size."""
        cache = self._caches.get(spec.name)
        rank = len(dims := cache.dims if cache else spec.dims or ())
        if cache:
            certain = {int(rank > 4 or cache.axis == 0): _BATCH, cache.axis: _CACHED}
        elif spec in self._tokens:
            certain = {int(self._new_axis(spec) == 0): _BATCH, self._new_axis(spec): _NEW}
        elif covers_cache:
            certain = {0: _BATCH, rank - 2: _NEW if self._has_row_for_each_token(spec) else _BATCH, rank - 1: _TOTAL}
        else:
            is_like_tokens = spec.dtype.kind in "iu" and not spec.is_mask and rank == 2  # as positions are
            certain = {1: _NEW} if is_like_tokens and not by_name else {}
        for axis, dim in enumerate(dims):
            if isinstance(dim, int):
                yield dim
            elif axis in certain:
                yield certain[axis]
            elif dim.strip("?") and dim == self._new:
                yield _NEW
            elif axis == 0:
                yield _BATCH
            else:
                yield dim if by_name and dim.strip("?") else f"#{axis - rank}" if cache else _CONTEXT

    def _has_row_for_each_token(self, mask: Input) -> bool:
        """A matrix has one for each sample, unless the standard Attention reads it."""
        dims, readers = mask.dims or (), (node for node, _ in self._flow.readers[mask.name])
        is_named_so = isinstance(dims[0], str) and bool(dims[0].strip("?")) and dims[0] == self._new
        return len(dims) > 2 or is_named_so or any((n.domain, n.op_type) == ("", "Attention") for n in readers)

    def _tying(self, masks: Collection[str], fixed: Mapping[str, Shape], by_name: bool) -> Tying:
        named = {spec.name: tuple(self._roles(spec, spec.name in masks, by_name)) for spec in self._inputs}
        fixed = {name: shape for name, shape in fixed.items() if name in named}
        groups: dict[int | str, int | Axis] = {
            role: size for name, shape in fixed.items() for role, size in zip(named[name], shape)
        }
        if _TOTAL in groups and _CACHED not in groups:  # the user's mask leaves room for one choice
            groups.setdefault(_NEW, 1)
        ordered = [(name, named[name]) for name in (self._tokens[0].name, *self._caches, *named)]
        for name, roles in ordered:
            for axis, role in enumerate(roles):
                groups.setdefault(role, role if isinstance(role, int) else (name, axis))
        name, cache = next(iter(self._caches.items()))
        new = groups[named[self._tokens[0].name][self._new_axis(self._tokens[0])]]
        cached, total, batch = groups[named[name][cache.axis]], groups.get(_TOTAL), groups.get(_BATCH)
        sums: dict[Axis, tuple[int | Axis, int | Axis]] = {}
        if isinstance(total, tuple):
            sums[total] = (0 if _is_written_in_place(cache.reader) else new, cached)
        elif total and isinstance(new, int) and isinstance(cached, tuple) and total >= new:
            sums[cached] = (total, -new)
        dims = {name: tuple(groups[role] for role in roles) for name, roles in ordered}
        dims |= fixed
        return Tying(dims, batch if isinstance(batch, tuple) else None, sums, (new, cached))


def past_operands(node: NodeProto) -> tuple[int, ...]:
    return (_PAST_BESIDE_WEIGHTS if _has_weights(node) else _PAST).get(node.op_type, ())


def head_size(node: NodeProto, width: int) -> int | None:
    """Of fused attention, from the last size of its queries, which may have the keys and values beside them."""
    if not (heads := attribute(node, "num_heads") or attribute(node, "q_num_heads")):
        return None  # the queries have an axis for the heads
    is_packed = _has_weights(node) or not any(node.input[1:2])
    return int(width // (heads + 2 * attribute(node, "kv_num_heads", heads) * is_packed))


def _has_weights(node: NodeProto) -> bool:
    return bool(node.domain) and node.op_type in _PAST_BESIDE_WEIGHTS


def _is_written_in_place(node: NodeProto) -> bool:
    """The cache then has room for the new tokens already."""
    return bool(attribute(node, "past_present_share_buffer"))
