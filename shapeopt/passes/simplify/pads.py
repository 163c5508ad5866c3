"""Pads that join another Pad, or the window that reads them."""

from __future__ import annotations

from dataclasses import replace
from operator import add
from typing import Any

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Pad, Pool, Window
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.maxima import require_poolable_values
from shapeopt.rewrite.stages import simplify


@simplify.rule(Op.PAD)
def merge_pads(u: UOp) -> UOp | None:
    """Two Pads with the same constant are one."""
    inner, outer = u.src[0].arg, u.arg_as(Pad)
    if not isinstance(inner, Pad) or {inner.mode, outer.mode} != {"constant"} or u.src[0].src[1] is not u.src[1]:
        return None
    return u.src[0].src[0].pad(_added(inner.before, outer.before), _added(inner.after, outer.after), u.src[1])


@simplify.rule(Op.CONV, Op.POOL)
def pad_into_window(u: UOp) -> UOp | None:
    """Zeros around a Conv's or an AveragePool's input, or -inf around a MaxPool's, become its own padding."""
    padded, arg = u.src[0], u.arg
    assert isinstance(arg, Conv | Pool)
    if not isinstance(pad := padded.arg, Pad) or pad.mode != "constant" or min(pad.axes, default=0) < 2:
        return None
    window, before, after = arg.window, dim.static(pad.before[2:]), dim.static(pad.after[2:])
    if before is None or after is None or window.auto_pad or padded.src[1].uniform != _blank(u):
        return None
    window = replace(window, before=_added(before, window.before), after=_added(after, window.after))
    if isinstance(arg, Pool):
        _require_poolable(arg, window, padded.shape[2:])
        if arg.kind == "Max":
            require_poolable_values(padded.src[0])
        arg = replace(arg, counts_pads=arg.kind == "Mean")
    return u.arena.make(u.op, (padded.src[0], *u.src[1:]), replace(arg, window=window), u.type)


def _added(a: dim.Shape, b: dim.Shape) -> tuple[Any, ...]:
    return tuple(map(add, a, b))


def _blank(u: UOp) -> float:
    """The value that a window's own padding acts as."""
    if not isinstance(u.arg, Pool) or u.arg.kind == "Mean":
        return 0
    return -np.inf if u.dtype.kind == "f" else np.iinfo(u.dtype).min


def _require_poolable(pool: Pool, window: Window, sizes: dim.Shape) -> None:
    if pool.kind == "Mean" and pool.window.is_padded and not pool.counts_pads:
        raise Declined("the pool's own padding does not count in its divisor, and the Pad's does")
    # With a stride, onnxruntime also pools a window that nearly fits, and its divisor then hangs on the padding.
    fit = (pool.window.strides[a] == 1 or dim.at_most(0, pool.window.slack(a, size)) for a, size in enumerate(sizes))
    if pool.kind == "Mean" and not pool.whole and not all(fit):
        raise Declined("the input may be smaller than the window")
    for kernel, dilation, before, after in zip(window.kernel, window.dilations, window.before, window.after):
        if max(before, after) >= (kernel if dilation == 1 else 1):
            raise Declined("a window could hold nothing but padding")
