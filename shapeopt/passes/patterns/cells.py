"""One step of an LSTM, a GRU or an RNN, however its gates are ordered, split and added up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Move
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp, memoized
from shapeopt.ir.view import Sub, View
from shapeopt.passes.patterns.formula import matches
from shapeopt.passes.patterns.linear import Linear
from shapeopt.passes.patterns.match import FURTHEST, either_order, folded, is_all, keeps_rows, traced

ENDINGS = (Op.MUL, Op.ADD, Op.SUB, Op.TANH, Op.RELU)  # the last operator of a step


@dataclass
class Gate:
    """What an activation reads: values times matrices, a bias, and terms of any other kind."""

    bias: Array
    weights: dict[UOp, UOp] = field(default_factory=dict)
    others: list[UOp] = field(default_factory=list)

    def __add__(self, other: Gate) -> Gate:
        if self.weights.keys() & other.weights.keys():
            raise Declined
        return Gate(self.bias + other.bias, self.weights | other.weights, self.others + other.others)


class TimeStep(NamedTuple):
    op_type: str
    gates: Sequence[Gate | None]  # in ONNX's order. A first step may lack the one that forgets
    hidden: UOp
    cell: UOp | None = None
    previous: UOp | None = None  # an LSTM's cell state or a GRU's hidden state, unless it is zero
    attrs: tuple[tuple[str, int | tuple[str, ...]], ...] = ()
    late_bias: Array | None = None  # what a GRU adds before its reset gate applies
    is_complement: bool = False  # a GRU's update gate weighs the new value, not the old

    @property
    def weights(self) -> dict[UOp, tuple[UOp | None, ...]]:
        """For each value that the gates multiply, its matrix in each of them."""
        values = {x: None for gate in self.gates if gate for x in gate.weights}
        return {x: tuple(gate.weights.get(x) if gate else None for gate in self.gates) for x in values}


@memoized
def step_of(u: UOp) -> TimeStep | None:
    """The step whose hidden state `u` is."""
    if u.op not in ENDINGS or u.dtype != FLOAT32 or u.is_constant or not u.rank or not isinstance(u.shape[-1], int):
        return None
    try:
        steps = _rnn(u) if u.op in (Op.TANH, Op.RELU) else (*_lstm(u), *_gru(u))
        return next((step for step in steps if not any(gate and gate.others for gate in step.gates)), None)
    except Declined:
        return None


def _rnn(u: UOp) -> Iterator[TimeStep]:
    if u.src[0].op in (Op.ADD, Op.GEMM, Op.MATMUL) and (gate := _read_by(u, u)).weights:
        yield TimeStep("RNN", [gate], u, attrs=(("activations", (u.op.value,)),))


def _lstm(u: UOp) -> Iterator[TimeStep]:
    for output, cell in matches(u, lambda o, c: o * c.apply(Op.TANH)):
        if output.op is not Op.SIGMOID:
            continue
        terms = [(*found,) for found in matches(cell, lambda i, g, f, old: i * g + f * old)]
        for keep, new, *rest in terms or matches(cell, lambda i, g: i * g):
            forget, old = rest or (None, None)
            if (keep.op, new.op) == (Op.SIGMOID, Op.TANH) and (not forget or forget.op is Op.SIGMOID):
                gates = [_read_by(gate, u) if gate else None for gate in (keep, output, forget, new)]
                yield TimeStep("LSTM", gates, u, cell, None if not old or is_all(old, 0) else old)


def _blends(u: UOp) -> Iterator[tuple[UOp, UOp | None, UOp | None]]:
    """Each `(z, a, b)` with `u == z * a + (1 - z) * b`. None stands for zero."""
    yield from ((z, a, b) for z, a, b in matches(u, lambda z, a, b: z * a + (1 - z) * b))
    yield from ((z, a, b) for z, a, b in matches(u, lambda z, a, b: b + z * (a - b)))
    yield from ((z, a, b) for z, a, b in matches(u, lambda z, a, b: b - z * (b - a)))
    yield from ((z, None, b) for z, b in (*matches(u, lambda z, b: (1 - z) * b), *matches(u, lambda z, b: b + z * -b)))
    yield from ((z, None, b) for z, b in matches(u, lambda z, b: b - z * b))
    yield from ((z, a, None) for z, a in either_order(u, Op.MUL))


def _gru(u: UOp) -> Iterator[TimeStep]:
    for update, a, b in _blends(u):
        for new, old, is_complement in ((b, a, False), (a, b, True)) if update.op is Op.SIGMOID else ():
            if new and new.op is Op.TANH and new.src[0].op in (Op.ADD, Op.GEMM, Op.MATMUL):
                updating = _read_by(update, u)
                old = None if not old or is_all(old, 0) else old
                old = old and next((x for x in updating.weights if _is_alike(x, old)), old)
                for reset, gate, late_bias in _resets(_read_by(new, u), old, u):
                    gates = [updating, _read_by(reset, u), gate]
                    attrs = (("linear_before_reset", int(late_bias is not None)),)
                    yield TimeStep("GRU", gates, u, None, old, attrs, late_bias, is_complement)


def _is_alike(a: UOp, b: UOp) -> bool:
    """Whether they are one value, but for a broadcast that a product spells out and a Mul does by itself."""

    def narrow(u: UOp) -> UOp:
        x, view = traced(u)
        return x if x.rank <= u.rank and x.shape[-1:] == u.shape[-1:] and view == View.expand(x.shape, u.shape) else u

    return narrow(a) is narrow(b)


def _resets(gate: Gate, old: UOp | None, like: UOp) -> Iterator[tuple[UOp, Gate, Array | None]]:
    """The reset gate of a GRU's new value, that value's gate as if nothing were reset, and the bias that is reset."""
    for reset, x in either_order(gate.others[0], Op.MUL) if len(gate.others) == 1 else ():
        late = _gate(x, 0, dim.number(like.shape[-1])) if reset.op is Op.SIGMOID else None
        if late and not late.others and late.weights.keys() == ({old} if old else set()):
            yield reset, Gate(gate.bias, gate.weights) + Gate(0 * gate.bias, late.weights), late.bias
    for product, matrix in gate.weights.items():
        for reset, x in either_order(product, Op.MUL):
            if reset.op is Op.SIGMOID and (_is_alike(x, old) if old else is_all(x, 0)):
                inputs = Gate(gate.bias, {x: w for x, w in gate.weights.items() if x is not product}, gate.others)
                yield reset, inputs + Gate(0 * gate.bias, {old: matrix} if old else {}), None


def _read_by(activation: UOp, like: UOp) -> Gate:
    if activation.shape[-1:] != like.shape[-1:] or activation.rank > like.rank:
        raise Declined
    return _gate(activation.src[0], 0, dim.number(like.shape[-1]))


def _gate(u: UOp, start: int, width: int, depth: int = FURTHEST) -> Gate:
    """Some columns of `u`."""
    zeros, source = np.zeros(width), traced(u)[0]
    if u.op is Op.CONST or (source.op is Op.CONST and (u := _first_row(u)).op is Op.CONST):
        if u.count == 1 or u.count == u.shape[-1]:
            return Gate(zeros + (u.values.item() if u.count == 1 else u.values.reshape(-1)[start : start + width]))
        raise Declined
    if not depth:
        raise Declined
    if u.op is Op.ADD and all(x.shape[-1:] == u.shape[-1:] or x.is_constant for x in u.src):
        return _gate(u.src[0], start, width, depth - 1) + _gate(u.src[1], start, width, depth - 1)
    if u.op in (Op.MATMUL, Op.GEMM) and (linear := Linear.of(u)):
        bias = linear.bias.values[start : start + width] if linear.bias else 0
        return sum(_products(linear.x, linear.matrix(1).narrow(1, start, start + width)), Gate(zeros + bias))
    if picked := _columns(u):
        return _of_rows(_gate(u.src[0], start + picked[0], width, depth - 1), u, picked[1])
    if (start, width) != (0, *u.shape[-1:]):
        raise Declined
    return Gate(zeros, others=[u])


def _first_row(u: UOp) -> UOp:
    """Of a view of a constant, if all its rows are alike."""
    source, view = traced(u)
    if not view.axes or any(sub.stride for subs in view.axes[:-1] for sub in subs):
        return u
    return folded(source.view(View.of_axes(view.extent, view.axes[-1:], view.offset)))


def _products(x: UOp, matrix: UOp) -> Iterator[Gate]:
    parts = x.parts(x.rank - 1)
    if (widths := dim.static(part.shape[-1] for part in parts)) is None:
        raise Declined
    for part, width, end in zip(parts, widths, accumulate(widths)):
        if not is_all(part, 0):
            yield Gate(np.zeros(()), {part: matrix.narrow(0, end - width, end)})


def _columns(u: UOp) -> tuple[int, View | None] | None:
    """Where `u` holds neighbouring columns of some rows of its source: the first column, and a view of the rows."""
    if u.op is Op.GATHER:
        return (0, None) if keeps_rows(u) else None
    if not isinstance(u.arg, Move) or not (axes := u.arg.view.axes) or not u.src[0].rank:
        return None
    view, length = u.arg.view, u.src[0].shape[-1]
    if not isinstance(length, int) or axes[-1] != (Sub(u.shape[-1], 1),):
        return None
    (row, column), outer = dim.long_division(view.offset, length), [sub for subs in axes[:-1] for sub in subs]
    if not isinstance(column, int) or not dim.at_most(column + u.shape[-1], length):
        return None
    if any(dim.divide(sub.stride, length) is None for sub in outer):
        return None
    subs = (Sub(sub.length, sub.stride // length) for sub in outer)
    return column, View.of(dim.product(u.src[0].shape[:-1]), row, subs, u.shape[:-1])


def _of_rows(gate: Gate, u: UOp, rows: View | None) -> Gate:
    """The gate for the rows that `u` picks of its source."""
    if rows and rows.is_reshape and rows.shape == u.src[0].shape[:-1]:
        return gate

    def picked(x: UOp) -> UOp:
        if x.shape[:-1] != u.src[0].shape[:-1]:
            raise Declined
        if not rows:
            return u.redo(x, u.src[1])
        width = x.shape[-1]
        subs = (*(Sub(sub.length, sub.stride * width) for sub in rows.subs), Sub(width, 1))
        return x.view(View.of(x.count, rows.offset * width, subs, (*rows.shape, width)), compose=True)

    return Gate(gate.bias, {picked(x): matrix for x, matrix in gate.weights.items()}, [*map(picked, gate.others)])
