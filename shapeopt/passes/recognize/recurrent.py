"""Steps of a recurrent cell, unrolled or in a loop, as the LSTM, GRU or RNN operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Type
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.loops import Carried
from shapeopt.ir.ops import FLOAT32, Op, broadcast_shapes
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Declined, UOp, concat
from shapeopt.passes.patterns.batching import corner, most_stack_bytes, stack_bytes, stacked, turn_of, widened
from shapeopt.passes.patterns.cells import ENDINGS, TimeStep, step_of
from shapeopt.passes.patterns.hoisting import Hoisting
from shapeopt.passes.patterns.match import FURTHEST, is_all
from shapeopt.passes.patterns.recurrence import Recurrence
from shapeopt.rewrite.facts import is_finite
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.rounding.constants import peak
from shapeopt.rewrite.stages import recognize

FEWEST_STEPS = 3
FAINT = 0.01
# With more, onnxruntime's kernels are slower than the operators that they replace.
MOST_RNN_STATE = 128  # elements
MOST_GRU_ROWS = 16

Matrices = tuple[UOp | None, ...]  # one for each gate


class Cell(NamedTuple):
    """A step that has all its gates, with its matrices sorted into those for inputs and those for the state."""

    step: TimeStep
    inputs: dict[UOp, Matrices]
    recurrent: Matrices

    @staticmethod
    def of(step: TimeStep, hidden: UOp, cell: UOp | None) -> Cell | None:
        """Where `step` goes on from these states."""
        inputs = step.weights
        is_whole = hidden in inputs and len(inputs) > 1 and all(map(all, inputs.values()))
        is_next = step.previous is {"LSTM": cell, "GRU": hidden, "RNN": None}[step.op_type]
        return Cell(step, inputs, inputs.pop(hidden)) if is_whole and is_next else None

    def operands(self, other: TimeStep) -> tuple[list[UOp], UOp | None] | None:
        """The inputs and the hidden state with which `other` is a step of this cell. None is a state of zeros."""
        own = self.step
        if (other.op_type, other.attrs, other.is_complement) != (own.op_type, own.attrs, own.is_complement):
            return None
        biases = [(a.bias, b.bias) for a, b in zip(own.gates, other.gates) if a and b]
        if not all(_is_same(*pair) for pair in (*biases, (own.late_bias, other.late_bias)) if pair[0] is not None):
            return None
        values = {matrices: x for x, matrices in other.weights.items()}
        *inputs, hidden = (
            values.pop(tuple(matrix if gate else None for gate, matrix in zip(other.gates, matrices)), None)
            for matrices in (*self.inputs.values(), self.recurrent)
        )
        is_alike = all(inputs) and len(other.weights) == len(inputs) + bool(hidden)
        is_alike &= other.op_type != "GRU" or other.previous is hidden
        return ([x for x in inputs if x], hidden) if is_alike else None

    def layer(self, inputs: Sequence[UOp], initial: Sequence[UOp | None], count: Dim, *, runs: bool) -> list[UOp]:
        """The stack of the hidden states, and then each last state, from the stacks of the inputs."""
        arena, like = self.step.hidden.arena, self.step.hidden
        if like.op is Op.TANH and self._is_faint:
            raise Declined("its values are small, and the RNN operator's Tanh is exact only to 1e-7")
        width, states = dim.number(like.shape[-1]), [x for x in initial if x]
        if not all(map(is_finite, (*inputs, *states))):
            raise Declined("the graph may make a NaN or an infinity, which the operator would clip")
        shapes = (1,) * (like.rank - 1), *(x.shape[1:-1] for x in inputs), *(x.shape[:-1] for x in states)
        batch = broadcast_shapes(*shapes)
        rows, shape = dim.product(batch), (*batch, width)
        if self.step.op_type == "RNN" and not dim.at_most(rows * width, MOST_RNN_STATE):
            raise Declined("the RNN operator is slow on a large state")
        if self.step.op_type == "GRU" and dim.number(dim.substitute(rows, lambda _: 1)) > MOST_GRU_ROWS:
            raise Declined("the GRU operator is slow on a large batch")
        x = concat((widened(x, x.shape[1:], like.rank).expand((count, *batch, 1)) for x in inputs), like.rank)
        # onnxruntime's kernels end the process if there is no step or no row.
        spare_rows, spare_steps = 1 - dim.minimum(rows, 1), 0 if runs else 1 - dim.minimum(count, 1)
        x = x.reshape((count, rows, x.shape[-1])).pad((0, 0, 0), (spare_steps, spare_rows, 0))
        given = (None if not state or is_all(state, 0) else state.expand(shape) for state in initial)
        starts = [state and state.reshape((1, rows, width)).pad((0, 0, 0), (0, spare_rows, 0)) for state in given]
        steps, padded = x.shape[:2]
        types = Type(FLOAT32, (steps, 1, padded, width)), *[Type(FLOAT32, (1, padded, width))] * len(initial)
        sources, attrs = (x, *self._parameters(), None, *starts), dict(self.step.attrs)
        every, *lasts = arena.operator(self.step.op_type, sources, types, "", hidden_size=width, **attrs)
        every = corner(every.reshape((steps, padded, width)), (count, rows, width)).reshape((count, *shape))
        return [every, *(corner(last, (1, rows, width)).reshape(shape) for last in lasts)]

    @property
    def _is_faint(self) -> bool:
        """Whether the weights of the inputs and the biases say that the states are far below 1."""
        weights = (peak(matrix) for matrices in self.inputs.values() for matrix in matrices if matrix)
        return bool(max(*weights, *(np.abs(gate.bias).max() for gate in self.step.gates if gate)) < FAINT)

    def _parameters(self) -> list[UOp]:
        """W, R and B. An update gate that weighs the new value is the usual one with the other sign."""
        step, gates = self.step, len(self.recurrent)
        width = dim.number(step.hidden.shape[-1])
        signs = np.repeat([-1 if step.is_complement else 1, *[1] * (gates - 1)], width).astype(FLOAT32)

        def joined(*blocks: Array) -> Array:
            rows = [list(blocks[start : start + gates]) for start in range(0, len(blocks), gates)]
            return np.asarray((np.block(rows) * signs).T)

        def matrix(rows: Sequence[Matrices]) -> UOp:
            blocks = [block for row in rows for block in row if block]
            shape = 1, gates * width, dim.total(block.shape[0] for block in blocks[::gates])
            return step.hidden.arena.derive(joined, blocks, shape, ("gates", gates, step.is_complement))

        bias = np.zeros((2, gates * width))
        bias[0] = np.concatenate([gate.bias for gate in step.gates if gate]) * signs
        bias[1, -width:] = 0 if step.late_bias is None else step.late_bias
        return [matrix([*self.inputs.values()]), matrix([self.recurrent]), step.hidden.constant(bias.reshape(1, -1))]


@recognize.regional_rule(*ENDINGS, types=[FLOAT32], since=11, exact=False, must_pay=True)
def recognize_unrolled_cell(u: UOp, users: Users) -> Iterator[Proposal]:
    """Steps that share their weights and hand on their state are one LSTM, GRU or RNN."""
    if (Cell, u) in users.tried or not (first := step_of(u)):
        return
    cells = (Cell.of(step, u, first.cell) for step in _steps_after(u, users))
    cell, start = next(((cell, start) for cell in cells if cell and (start := cell.operands(first))), (None, None))
    if not cell or not start:
        return
    steps, inputs = [first], [start[0]]
    while found := _next_step(cell, steps[-1], users):
        steps.append(found[0])
        inputs.append(found[1])
    users.tried.update((Cell, step.hidden) for step in steps)
    columns = list(zip(*inputs))
    if len(steps) < FEWEST_STEPS or any(x.type != column[0].type for column in columns for x in column):
        return
    if not {u, first.cell}.isdisjoint(toposort(x for column in columns for x in column)):
        raise Declined("a step's input is computed from an earlier step")
    _require_room(cell, len(steps))
    initial = [start[1], *[first.previous] * (first.op_type == "LSTM")]
    every, *lasts = cell.layer([*map(stacked, columns)], initial, len(steps), runs=True)
    if all(step.hidden.shape == every.shape[1:] for step in steps):
        proposal = {step.hidden: turn_of(every, index) for index, step in enumerate(steps)}
        last = steps[-1].cell
        yield proposal | ({last: lasts[1]} if last and last.shape == lasts[1].shape else {})


@recognize.regional_rule(Op.NODE, since=11, exact=False)
def recognize_looped_cell(u: UOp, users: Users) -> Iterator[Proposal]:
    """A Loop or a Scan whose states are those of an LSTM, a GRU or an RNN leaves them to that operator."""
    if not (loop := Recurrence.of(u, users)) or (count := loop.count) is None:
        return
    by_following = {state.following: state for state in loop.states}
    for state in loop.states:
        if not (step := step_of(state.following)) or (step.cell and step.cell not in by_following):
            continue
        states = [state, *([by_following[step.cell]] if step.cell else [])]
        if not (cell := Cell.of(step, state.param, states[-1].param)):
            continue
        _require_room(cell, count)
        hoisting = Hoisting(loop)
        inputs = [stack for x in cell.inputs if (stack := hoisting.stack_of(x))]
        if len(inputs) == len(cell.inputs):
            every, *lasts = cell.layer(inputs, [each.initial for each in states], count, runs=loop.runs)
            is_shaped = all(_first_shape(each.following, states) == last.shape for each, last in zip(states, lasts))
            if is_shaped and (proposal := hoisting.without(dict(zip(states, lasts)), {step.hidden: every})):
                yield proposal


def _first_shape(u: UOp, states: Sequence[Carried]) -> Shape:
    """The shape that `u` has in the first turn. That of a state is a symbol if it may broadcast to more."""
    pairs = (pair for state in states for pair in zip(state.param.shape, state.initial.type.shape or ()))
    sizes = {own: first for own, first in pairs if own != first}
    return tuple(dim.substitute(size, lambda symbol: sizes.get(own := dim.symbol(symbol), own)) for size in u.shape)


def _steps_after(hidden: UOp, users: Users) -> Iterator[TimeStep]:
    """The nearest steps that may read `hidden`."""
    reached, edge = {hidden}, [hidden]
    for _ in range(FURTHEST + 4):
        edge = [*dict.fromkeys(user for x in edge for user in users[x] if user not in reached)]
        reached.update(edge)
        yield from (step for x in edge if (step := step_of(x)) and hidden in step.weights)


def _next_step(cell: Cell, before: TimeStep, users: Users) -> tuple[TimeStep, list[UOp]] | None:
    for step in _steps_after(before.hidden, users):
        found = Cell.of(step, before.hidden, before.cell) and cell.operands(step)
        if found and found[1] is before.hidden:
            return step, found[0]
    return None


def _require_room(cell: Cell, count: Dim) -> None:
    """The operator holds every step's gates at once."""
    hidden = cell.step.hidden
    held = stack_bytes(hidden, count) * len(cell.recurrent)
    if held > most_stack_bytes([hidden, *cell.inputs], count):
        raise Declined("the gates of all steps would take too much memory")


def _is_same(a: Array | None, b: Array | None) -> bool:
    """To within one rounding, since the biases of a first step may have been added up already."""
    if a is None or b is None or np.shape(a) != np.shape(b):
        return False
    return bool(np.allclose(a, b, rtol=np.finfo(FLOAT32).eps, atol=0))
