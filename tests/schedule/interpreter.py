"""Runs a schedule with numpy. Each range is an axis of its own, so a statement is one array operation."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from ir.sizes import evaluate

from shapeopt.ir import dim
from shapeopt.ir.args import Node
from shapeopt.ir.ops import Op
from shapeopt.schedule.build import schedule
from shapeopt.schedule.kernel import Accumulate, Apply, Call, Let, Load, Lookup, Number, Select, Store, inner_ranges

ELEMENTWISE = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Sin": np.sin,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Clip": np.clip,
    "Cast": lambda x, to: x,
    "Where": np.where,
    "Less": np.less,
    "Greater": np.greater,
}
REDUCTIONS = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Mean": lambda x, **over: np.sum(x, **over) / np.sum(np.ones_like(x), **over),
    "Max": lambda x, **over: np.max(x, initial=-np.inf, **over),
    "Min": lambda x, **over: np.min(x, initial=np.inf, **over),
    "L2": lambda x, **over: np.sqrt(np.sum(x * x, **over)),
}


class Value(NamedTuple):
    data: np.ndarray
    valid: np.ndarray  # False where it hangs on a load outside a buffer


def interpret(graph, policy, feed):
    scheduled, machine = schedule(graph, policy), Machine()
    for param in graph.params:
        machine.set(scheduled.buffers[param], feed[param.name])
    return machine.run(scheduled, graph)


class Machine:
    def __init__(self):
        self.memory, self.shapes, self.sizes = {}, {}, {}

    def set(self, buffer, array):
        assert buffer not in self.memory
        self.memory[buffer] = np.ravel(array)
        self.note(buffer.value, array)

    def note(self, u, array):
        self.shapes[u] = np.shape(array)
        for size, actual in zip(u.type.shape or (), np.shape(array)):
            if (atom := dim.atom_of(size)) and atom.symbol:
                self.sizes[atom.symbol] = actual

    def flat(self, buffer, sizes):
        if buffer.kind == "sizes":
            return np.array([evaluate(size, sizes) for size in buffer.value.dims], buffer.value.dtype)
        return buffer.value.values.ravel() if buffer.kind == "constant" else self.memory[buffer]

    def shaped(self, u, buffer):
        shape = self.shapes[u] if u in self.shapes else [evaluate(size, self.sizes) for size in u.shape]
        return self.flat(buffer, self.sizes).reshape(shape)

    def run(self, scheduled, graph):
        for kernel in scheduled.kernels:
            # A kernel sees only the sizes that it binds, and the buffers that it lists.
            sizes = {symbol: self.shapes[value][axis] for symbol, (value, axis) in kernel.sizes.items()}
            if isinstance(kernel.statements[0], Call):
                self.call(kernel)
            else:
                self.loop(kernel, sizes)
        return [self.shaped(u, scheduled.buffers[u]) for u in graph.outputs]

    def call(self, kernel):
        """onnxruntime runs an opaque kernel, except for an If, whose bodies have schedules."""
        root, arena = kernel.root, kernel.root.arena
        operands = [
            None if param is None else self.shaped(source, kernel.params[param])
            for source, param in zip(root.src, kernel.statements[0].operands, strict=True)
        ]
        if kernel.bodies:
            taken = [body.attribute for body in root.arg.bodies].index("then_branch" if operands[0] else "else_branch")
            results = self.run(kernel.bodies[taken], root.arg.bodies[taken].graph)
        else:
            results = arena.evaluate(
                root.with_sources(tuple(arena.absent if x is None else arena.const(x) for x in operands))
            )
        for buffer in kernel.writes:
            self.set(buffer, results[buffer.value.arg if buffer.value.op is Op.PICK else 0])
        if isinstance(root.arg, Node) and not kernel.writes:
            self.note(root, results[0])

    def loop(self, kernel, bound):
        ranges = [*kernel.ranges, *inner_ranges(kernel.statements)]
        axes = {r.variable: axis for axis, r in enumerate(ranges)}
        grids = np.indices([evaluate(r.length, bound) for r in ranges], sparse=True)
        bound |= {r.variable.atom.symbol: grid for r, grid in zip(ranges, grids)}
        everywhere = np.ones([1] * len(ranges), bool)
        done = {}

        def holds(guards):
            inside = ((evaluate(i, bound) >= 0) & (evaluate(i, bound) < evaluate(n, bound)) for i, n in guards)
            return reduce(np.logical_and, inside, everywhere)

        def spread(over, *arrays):
            return np.broadcast_arrays(*arrays, everywhere, *(grids[axes[r.variable]] for r in over))[: len(arrays)]

        for statement in kernel.statements:
            match statement:
                case Let(variable, value):
                    bound[variable.atom.symbol] = evaluate(value, bound)
                case Lookup(variable, position, size):
                    bound[variable.atom.symbol] = done[position].data % max(evaluate(size, bound), 1)
                case Number(value, dtype):
                    number = value if isinstance(value, float) else evaluate(value, bound)
                    done[statement] = Value(np.asarray(number, dtype), everywhere)
                case Load(param, address, dtype):
                    flat, at = self.flat(kernel.params[param], bound), np.asarray(evaluate(address, bound))
                    valid = (at >= 0) & (at < flat.size)
                    done[statement] = Value(np.append(flat, np.zeros(1, dtype))[np.where(valid, at, -1)], valid)
                case Apply(operator, operands, attrs, dtype):
                    settings = {key: value for key, value in attrs.items() if key != "op_type"}
                    with np.errstate(all="ignore"):
                        data = ELEMENTWISE[operator](*(x and done[x].data for x in operands), **settings)
                    valid = reduce(np.logical_and, (done[x].valid for x in operands if x))
                    done[statement] = Value(np.asarray(data).astype(dtype), valid)
                case Select(guards, inside, outside):
                    done[statement] = Value(
                        *(np.where(holds(guards), *pair) for pair in zip(done[inside], done[outside]))
                    )
                case Accumulate(kind, operand, over, guards):
                    data, valid, where = spread(over, *done[operand], holds(guards))
                    how = {"axis": tuple(axes[r.variable] for r in over), "where": where, "keepdims": True}
                    with np.errstate(all="ignore"):
                        done[statement] = Value(REDUCTIONS[kind](data, **how).astype(data.dtype), np.all(valid, **how))
                case Store(address, value):
                    data, valid, at = spread(kernel.ranges, *done[value], evaluate(address, bound))
                    assert valid.all() and data.dtype == kernel.root.dtype
                    assert np.array_equal(at.ravel(), np.arange(evaluate(kernel.root.count, self.sizes)))
                    self.set(kernel.params[0], data.reshape([evaluate(size, self.sizes) for size in kernel.root.shape]))
