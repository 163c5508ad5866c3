"""A norm together with the residual Add, or the embeddings, before it."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Move, Ramp, Type
from shapeopt.ir.dim import Shape
from shapeopt.ir.graph import Users
from shapeopt.ir.operators import is_spelled_out
from shapeopt.ir.ops import FLOAT32, INT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.match import either_order, folded, keeps_rows, traced
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import fuse
from shapeopt.targets.ort.contrib import KERNEL_TYPES, contrib, without_bias
from shapeopt.targets.ort.quirks import NONE, Quirk
from shapeopt.targets.ort.target import Ort


@fuse.regional_rule(Op.LAYER_NORM, types=[FLOAT32], since=10, exact=False, contrib=True, target=Ort)
def fuse_embedding(u: UOp, users: Users) -> Iterator[Alternative]:
    """With `--contrib`, the norm of word, position and any segment embeddings may be one EmbedLayerNormalization.

    Only `--tune` picks it: WebGPU lacks the kernel, and its ids take as many kernels as it saves.
    """
    total, scale, shift = u.src
    if not _is_norm_of_sum(u, total) or u.rank != 3:
        return
    terms = [y for x in total.src for y in (x.src if x.op is Op.ADD and users.only(x) else [x])]
    lookups = [x for x in terms if _is_lookup(x) and x.shape == u.shape and users.only(x)]
    others = [x for x in terms if x not in lookups]
    if len(others) > 1 or len(terms) > 3 or not lookups:
        return
    if not (positions := _first_rows(others[0], u) if others else lookups[-1].src[0]):
        return
    position_ids = None if others else lookups.pop()

    def propose() -> Proposal:
        words, segments = (*lookups, None)[:2]
        ids = [x and _unsigned_ids(x) for x in (words, segments, position_ids)]
        tables = words and words.src[0], positions, segments and segments.src[0]
        beta = folded(scale.constant(0).expand(scale.shape)) if shift.op is Op.ABSENT else shift
        is_read = users.only(total) is None
        outputs = [u.type, Type(INT32, u.shape[:1]), *[u.type] * is_read]
        inputs = *ids[:2], *tables, scale, beta, None, ids[2]
        results = contrib("EmbedLayerNormalization", inputs, outputs, epsilon=u.attrs["epsilon"])
        return {u: results[0]} | ({total: results[2]} if is_read else {})

    yield Alternative(propose, "EmbedLayerNormalization", keeps_promise=False)


@fuse.regional_rule(Op.LAYER_NORM, Op.RMS_NORM, types=KERNEL_TYPES, exact=False, contrib=True, target=Ort)
def fuse_skip_norm(u: UOp, users: Users, target: Ort) -> Iterator[Alternative]:
    """With `--contrib`, a norm and the Add before it are one SkipLayerNormalization, or its simplified form.

    On the CPU only the simplified one, for an RMS norm, is faster.
    """
    rows, scale, shift = u.src
    total = _picked_from(rows, users) if target.prefers_fusions else rows
    is_rms = u.op is Op.RMS_NORM
    is_default = is_rms or target.prefers_fusions
    quirks = target.quirks if is_default else NONE  # what only the clock picks is for the CPU alone
    if not _is_norm_of_sum(u, total) or (u.dtype != FLOAT32 and (is_rms or Quirk.HALF_VARIANCE in quirks)):
        return
    orders = [(*without_bias(x, users), skip) for x, skip in either_order(total, total.op) if x.shape == total.shape]
    if not orders:
        return
    x, bias, skip = next((order for order in orders if order[1]), orders[0])
    widening = _widening(skip, total, Quirk.NEEDS_WHOLE_SKIP not in quirks)
    if widening and (is_rms or skip.is_constant or not (bias or is_spelled_out(u))):
        return  # an Expand would take the Add's place
    op_type = "SkipSimplifiedLayerNormalization" if is_rms else "SkipLayerNormalization"

    def propose() -> Proposal:
        is_read = users.only(total) is None
        outputs = (total.type, None, None, total.type) if is_read else (total.type,)
        inputs = x, skip.expand(widening) if widening else skip, scale, *([] if is_rms else [shift]), bias
        results = contrib(op_type, inputs, outputs, epsilon=u.attrs["epsilon"])
        return {u: results[0] if total is rows else rows.redo(results[0])} | ({total: results[3]} if is_read else {})

    yield Alternative(propose, op_type, is_default)


def _picked_from(rows: UOp, users: Users) -> UOp:
    """What `rows` picks some rows of, as a classifier does its first token, if both serve only the norm. Or `rows`."""
    is_pick = isinstance(rows.arg, Move) and keeps_rows(rows) and not rows.arg.view.broadcasts
    return rows.src[0] if is_pick and users.only(rows) and users.only(rows.src[0]) else rows


def _widening(skip: UOp, total: UOp, broadcasts: bool) -> Shape | None:
    """What `skip` has to be expanded by, if anything. A kernel that `broadcasts` does so only for a batch of 1."""
    own = (1,) * (total.rank - skip.rank) + skip.shape
    sizes = [1 if dim.are_one_together(*pair) else pair[1] for pair in zip(own, total.shape)]
    if broadcasts and total.rank == 3 and own[0] == 1:
        sizes[0] = 1
    return None if set(sizes) == {1} and skip.rank >= (2 if broadcasts else total.rank) else tuple(sizes)


def _is_norm_of_sum(u: UOp, total: UOp) -> bool:
    weights = u.src[1:]
    if total.op not in (Op.ADD, Op.SUM) or len(total.src) != 2 or total.rank not in (2, 3):
        return False
    # A weight that is computed from the sum would close a cycle.
    are_weights = (
        x.op is Op.ABSENT or (x.shape == u.shape[-1:] and (x.is_constant or x.op is Op.PARAM)) for x in weights
    )
    return u.attrs["axis"] == u.rank - 1 and dim.at_most(1, u.shape[-1]) and all(are_weights)


def _is_lookup(u: UOp) -> bool:
    if u.op is not Op.GATHER or u.attrs["axis"] != 0:
        return False
    return u.src[0].op is Op.CONST and u.src[0].rank == 2 and 0 < dim.number(u.src[0].shape[0]) < 1 << 31


def _first_rows(u: UOp, norm: UOp) -> UOp | None:
    """The table, where `u` is its first rows, one for each token."""
    _, tokens, width = norm.shape
    if u.shape[-1:] != (width,) or u.rank < 2:
        return None
    if _is_lookup(u):
        ids, view = traced(u.src[1])
        is_ramp = isinstance(ids.arg, Ramp) and (ids.arg.start, ids.arg.step, ids.arg.length) == (0, 1, tokens)
        return u.src[0] if is_ramp and view.is_reshape and u.src[1].shape[-1] == tokens else None
    table, view = traced(u)
    if table.op is not Op.CONST or table.shape[-1:] != (width,) or view.offset != 0:
        return None
    rows = table.count // width
    is_prefix = view.subs == ((u.shape[-2] * width, 1),) and u.shape[-2] in (tokens, dim.minimum(rows, tokens))
    return table.reshape((rows, width)) if is_prefix and dim.at_most(2, rows) else None


def _unsigned_ids(lookup: UOp) -> UOp:
    """A Gather counts a negative index from the end, and the kernel refuses it."""
    table, ids = lookup.src
    ids = ids if ids.dtype == INT32 else ids.cast(INT32)
    return ids.apply(Op.MOD, dim.number(table.shape[0]), fmod=0)
