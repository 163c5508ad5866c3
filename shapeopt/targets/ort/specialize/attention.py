"""Attention as one of the contrib operators.

GroupQueryAttention is not among them: it refuses a batch of several new tokens after a cache, dies on a batch of 0,
and has no float32 kernel for CUDA. The heads of a group are rows of one MultiHeadAttention head instead.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.dim import Dim, product
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import FLOAT16, FLOAT32, Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.ir.view import View
from shapeopt.passes.patterns import masks
from shapeopt.passes.patterns.attention import HEADS_LAST, Attention, score_bytes, with_heads
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import FURTHEST, folded, is_all, traced
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.ort.contrib import KERNEL_TYPES, contrib, without_bias
from shapeopt.targets.ort.quirks import NONE, Quirk
from shapeopt.targets.ort.target import Ort

LARGEST_HALF_BIAS = 1 << 14  # with a larger one, a float16 score may overflow
LARGEST_SCALED_BIAS = 1e38  # this and the lowest float, when halfway to it, stay finite if multiplied by log2(e)
ALIGNMENT = 16  # the bytes that each row of the bias must be a multiple of, for CUDA's memory-efficient kernel
FEWEST_EFFICIENT = 256  # in float32, that kernel takes over from so many queries or keys


@specialize.regional_rule(Op.MATMUL, types=KERNEL_TYPES, exact=False, contrib=True, target=Ort)
def fuse_attention(u: UOp, users: Users, target: Ort) -> Iterator[Alternative]:
    """With `--contrib`, attention is a MultiHeadAttention with its mask and cache, or an Attention with its weights.

    On the CPU that is faster only without a mask, and if the scores would not fit in the cache.
    """
    if not (found := Attention.of(u)):
        return
    if not 1e-30 < found.scale < 1e30:  # the kernel reads a scale of 0 as its default
        return
    sizes = with_heads(u).shape[1], found.queries.shape[3], u.shape[-1]
    if dim.static(sizes) is None:
        raise Declined("the number or the width of its heads is not known; --trust-dim-names may tell")
    if 0 in sizes or found.keys.shape[3] != sizes[1]:
        return
    if found.bias and found.bias.dtype != u.dtype:
        return
    steps = toposort([found.product], {u}, users.__getitem__)
    if any(map(users.escapes, steps)):
        raise Declined("its scores or weights are used elsewhere")
    is_for_cpu_alone = found.bias and not target.prefers_fusions  # only the clock picks that
    site = _Site(u, found, users, NONE if is_for_cpu_alone else target.quirks)
    if site.projections:
        yield Alternative(site.with_weights, "Attention", target.prefers_fusions)
    is_large = not found.bias and score_bytes(u.src[0]) >= target.fused_attention_bytes
    yield Alternative(site.multi_head, "MultiHeadAttention", target.prefers_fusions or is_large)


@dataclass
class _Site:
    """The kernels broadcast only the batch and the heads of a bias. What else may broadcast is expanded first."""

    root: UOp
    found: Attention
    users: Users
    quirks: Quirk

    def __post_init__(self) -> None:
        found = self.found
        _, self.heads, self.rows, self.width = with_heads(self.root).shape
        operands = [found.queries, *map(_newest, (found.keys, found.values)), *filter(None, [found.bias])]
        self.batch: Dim = reduce(dim.broadcast, (x.shape[0] for x in operands))
        # The last product says that the scores are as long as the values. The keys are too, unless the bias widens.
        length = found.keys.shape[2]
        is_widened = found.bias and dim.broadcast(length, found.bias.shape[3]) != length
        self.length: Dim = found.values.shape[2] if is_widened else length
        self.bias = None if not found.bias or is_all(found.bias, 0) else found.bias

    @cached_property
    def projections(self) -> list[Linear]:
        """Those of the queries, the keys and the values, if they read one value and serve nothing else."""
        operands, linears = (self.found.queries, self.found.keys, self.found.values), []
        for operand in operands:
            source, view = traced(_tokens(operand))
            is_own = view.is_reshape and source.shape[-1:] == view.shape[2:] and self._is_private(source)
            if not is_own or operand.shape[:3] != (operands[0].shape[0], self.heads, self.rows):
                return []
            if not (linear := Linear.ending_in(source, self.users)) or linear.conv:
                return []
            linears.append(linear)
        is_alike = len({(each.x, each.output_axis) for each in linears}) == 1
        return linears if is_alike and len({each.result.shape for each in linears}) == 1 else []

    def with_weights(self) -> Proposal:
        whole = Linear.side_by_side(self.projections)
        weight = whole.matrix(1)
        x = whole.x.reshape((self.found.queries.shape[0], self.rows, weight.shape[0])).expand((self.batch, 1, 1))
        bias = whole.bias or weight.constant(np.zeros(dim.number(weight.shape[1])))
        mask, attrs = self._masking(is_aligned=True)
        (result,) = contrib("Attention", (x, weight, bias, None, None, mask), [self._type], **attrs)
        return {self.root: self._finished(result, attrs)}

    def multi_head(self) -> Proposal:
        queries, keys, values = self.found.queries, self.found.keys, self.found.values
        caches = self._caches()
        if caches:
            keys, values = (cache.src[1] for cache in caches)
        is_as_cached = traced(values)[1].is_reshape and self.heads != 1
        is_as_cached &= not (self.bias and Quirk.MISCOUNTS_KEYS in self.quirks)
        by_head = not caches and is_as_cached and keys.shape[3] == self.width  # there the kernel has one width
        pairs = [self._operand(queries, self.rows)]
        for x, tokens in ((keys, 1 if caches else self.length), (values, 1)):
            pairs.append((self._by_head(x, tokens), None) if by_head else self._operand(x, tokens))
        mask, attrs = self._masking(is_aligned=bool(caches) or (not by_head and self.length == self.rows))
        widths = [dim.number(self.heads * x.shape[3]) for x in (queries, keys, values)]
        biases = [bias.values if bias else np.zeros(width) for (_, bias), width in zip(pairs, widths)]
        bias = queries.constant(np.concatenate(biases)) if any(bias for _, bias in pairs) else None
        inputs = *(x for x, _ in pairs), bias, None, mask, *(cache.src[0] for cache in caches)
        result, *presents = contrib("MultiHeadAttention", inputs, [self._type, *(x.type for x in caches)], **attrs)
        return {self.root: self._finished(result, attrs), **dict(zip(caches, presents))}

    @property
    def _type(self) -> Type:
        return Type(self.root.dtype, (self.root.shape[0], self.rows, self.heads * self.width))

    def _is_private(self, u: UOp) -> bool:
        """Whether `u` leads only to one product, and is not handed out as a cache."""
        reader = self.users.only(u) if u in self.users else None
        return bool(reader and (reader.op is Op.MATMUL or self._is_private(reader)))

    def _by_head(self, x: UOp, tokens: Dim) -> UOp:
        return x.expand((self._batch_for(x), self.heads, tokens, 1))

    def _operand(self, x: UOp, tokens: Dim) -> tuple[UOp, UOp | None]:
        """As [batch, tokens, channels], and the bias that the kernel can add to that."""
        flat, bias = _tokens(x.expand((self.heads, 1, 1))), None
        source, view = traced(flat)
        if view.is_reshape and source.shape[-1:] == flat.shape[2:]:
            source, bias = without_bias(source, self.users)
            flat = source.reshape(flat.shape)
        return flat.expand((self._batch_for(x), tokens, 1)), bias

    def _batch_for(self, x: UOp) -> Dim:
        return 1 if _newest(x).shape[0] == self.batch else self.batch

    def _caches(self) -> list[UOp]:
        """The Concats of past and new keys and values, if the kernel can do them."""
        caches = [self.found.keys, self.found.values]
        new = self.batch, self.heads, self.rows, self.width
        if caches[0] is caches[1] or self.length != caches[0].shape[2]:
            return []
        if not all(_newest(x) is not x and _newest(x).shape == new and x in self.users for x in caches):
            return []
        operands = self.found.queries, *filter(None, [self.bias]), *caches[0].src, *caches[1].src
        return caches if set(caches).isdisjoint(toposort(operands)) else []  # or they would close a cycle

    def _masking(self, is_aligned: bool) -> tuple[UOp | None, dict[str, Dim | float]]:
        """The kernel's bias and attributes. With `is_aligned`, it knows that the queries are the last of the keys."""
        attrs: dict[str, Dim | float] = {"num_heads": self.heads, "scale": self.found.scale}
        if not (bias := self.bias):
            return None, attrs
        if is_aligned and Quirk.IGNORES_CAUSAL not in self.quirks and masks.is_causal(bias, self.rows, self.length):
            return None, attrs | {"unidirectional": 1}
        if Quirk.NEEDS_ALIGNED_BIAS in self.quirks and self._may_be_misaligned():
            raise Declined("CUDA's kernel refuses a mask for some numbers of keys; another --provider may take it")
        if Quirk.SCALES_BIAS in self.quirks and bias.dtype == FLOAT32:
            bias = _scalable(bias)
        outer = (self.batch, self.heads) if Quirk.NEEDS_WHOLE_BIAS in self.quirks else ()
        return bias.expand((*outer, self.rows, self.length)), attrs

    def _may_be_misaligned(self) -> bool:
        """Whether the queries may be so many that CUDA picks its memory-efficient kernel, and the keys not fit it."""
        size, sizes = self.root.dtype.itemsize, (self.rows, self.length)
        is_short = size == 4 and all(dim.at_most(each, FEWEST_EFFICIENT - 1) for each in sizes)
        if is_short or self.width % 8 or (isinstance(self.rows, int) and self.rows % (4 * size)):
            return False
        return all(dim.divide(keys, ALIGNMENT // size) is None for keys in (self.length, self.length - self.rows))

    def _finished(self, result: UOp, attrs: Container[str]) -> UOp:
        """In the shape of the root, and with zeros for a query that may see no key, if the model says so."""
        heads = (self.root.shape[0], self.rows, self.heads, self.width)
        if self.bias and self.found.zeroes_nan and "unidirectional" not in attrs:
            mask = self.bias.expand((self.rows, self.length))
            is_half = mask.dtype == FLOAT16
            if is_half and not masks.magnitude(mask, of_finite=True) <= LARGEST_HALF_BIAS:
                raise Declined("a float16 score may overflow under the mask, and the kernel would not zero its row")
            if not masks.leaves_a_key(mask):
                is_blind = masks.blind_rows(mask).transpose(HEADS_LAST)
                if mask.shape[1] == 1:
                    is_blind = is_blind.reshape((*is_blind.shape[:2], 1))
                result = result if mask.shape[1] == 1 else result.reshape(heads)
                result = is_blind.apply(Op.WHERE, result.constant(0), result)
        return result.reshape(heads).transpose(HEADS_LAST).reshape(self.root.shape)


def _scalable(bias: UOp, depth: int = FURTHEST) -> UOp:
    """With any lower value halfway up to -1e38. Those drown any score as before, and keep their order."""
    if masks.magnitude(bias, of_finite=True) <= LARGEST_SCALED_BIAS:
        return bias
    if depth and bias.op in (Op.WHERE, Op.VIEW, Op.EXPAND):  # a choice among constants then takes no further kernel
        tests, choices = (bias.src[:1], bias.src[1:]) if bias.op is Op.WHERE else ((), bias.src)
        return bias.redo(*tests, *(_scalable(x, depth - 1) for x in choices))
    return folded(bias.apply(Op.MAX, folded(folded(bias * 0.5) - LARGEST_SCALED_BIAS / 2)))


def _newest(x: UOp) -> UOp:
    """What is appended to a cache, which has the batch of the whole. Anything else as it is."""
    return x.src[1] if len(x.parts(2)) == 2 else x


def _tokens(x: UOp) -> UOp:
    view = View.transpose(x.shape, HEADS_LAST)
    return x.view(view.reshape((*view.shape[:2], product(view.shape[2:]))), compose=True)
