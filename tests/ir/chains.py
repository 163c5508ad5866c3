"""Random chains of data movement: as steps, run by numpy, and written as ONNX."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from ir.sizes import SYMBOLS, evaluate, m, n
from onnx import TensorProto, helper, numpy_helper

from shapeopt.ir import dim
from shapeopt.ir.steps import END, Cut, Expand, Gather, Reshape, Slice, Step, Tile, Transpose

POINTS = [dict(zip(SYMBOLS, sizes)) for sizes in ((2, 5), (7, 4), (1, 1), (3, 1), (1, 6), (0, 3), (4, 0), (0, 0))]
MOST_RANK, MOST_ELEMENTS = 6, 20_000


class Measured(NamedTuple):
    """An operand that the model computes: the product of some axes of the node's input, divided by a number."""

    axes: tuple[int, ...]
    divisor: int = 1

    def of(self, shape):
        return dim.product(shape[axis] for axis in self.axes) // self.divisor


class Link(NamedTuple):
    step: Step
    operator: str
    operands: dict  # inputs, or attributes where the opset has them so


def _size(entry, shape):
    return entry.of(shape) if isinstance(entry, Measured) else entry


def _reshape(rng, shape, opset):
    cuts = sorted({0, len(shape), *(axis for axis in range(len(shape)) if rng.randrange(3))})
    entries = []
    for start, end in itertools.pairwise(cuts):
        whole = Measured(tuple(range(start, end)))
        factor = rng.choice([k for k in (1, 1, 2, 3, 4) if dim.divide(whole.of(shape), k) is not None])
        pair = [whole._replace(divisor=factor), factor][: 1 + (factor > 1 or rng.randrange(6) == 0)]
        entries += pair[:: rng.choice((1, -1))]
    if rng.randrange(5) == 0:
        rng.shuffle(entries)
    target, inferred = tuple(_size(entry, shape) for entry in entries), rng.randrange(len(entries) + 1)
    for axis, size in enumerate(target):
        if shape[axis : axis + 1] == (size,) and rng.randrange(2):
            entries[axis] = 0
        elif axis == inferred or isinstance(size, int):
            entries[axis] = -1 if axis == inferred else size
    return Link(Reshape(shape, target), "Reshape", {"shape": entries}) if 0 not in shape else None


def _flatten(rng, shape, opset):
    axis = rng.randint(0, len(shape))
    return Link(Reshape(shape, (dim.product(shape[:axis]), dim.product(shape[axis:]))), "Flatten", {"axis": axis})


def _squeeze(rng, shape, opset):
    axes = [axis for axis, size in enumerate(shape) if size == 1 and rng.randrange(3)]
    target = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    return Link(Reshape(shape, target), "Squeeze", {"axes": axes}) if axes else None


def _unsqueeze(rng, shape, opset):
    axis = rng.randint(0, len(shape))
    return Link(Reshape(shape, (*shape[:axis], 1, *shape[axis:])), "Unsqueeze", {"axes": [axis]})


def _transpose(rng, shape, opset):
    perm = rng.sample(range(len(shape)), len(shape))
    return Link(Transpose(shape, tuple(perm)), "Transpose", {"perm": perm}) if shape else None


def _expand(rng, shape, opset):
    padded = (1,) * rng.randrange(2) + shape
    choices = [1, 2, 3, *(Measured((axis,)) for axis in range(len(shape)))]
    entries = [rng.choice(choices) if size == 1 else 1 for size in padded]
    target = tuple(size * _size(entry, shape) for size, entry in zip(padded, entries))
    return Link(Expand(shape, target), "Expand", {"shape": entries})


def _tile(rng, shape, opset):
    repeats = [rng.choice((1, 1, 2, 3)) for _ in shape]
    return Link(Tile(shape, tuple(repeats)), "Tile", {"repeats": repeats}) if shape else None


def _slice(rng, shape, opset):
    if not shape:
        return None
    axes, bounds = sorted({rng.randrange(len(shape)) for _ in range(2)}), []
    for _ in axes:
        step = rng.choice((1, 1, 1, 2, 3, -1, -2)) if opset >= 10 else 1
        measured = [Measured((rng.randrange(len(shape)),), rng.randint(1, 2))] * (opset >= 10)
        if step > 0:
            bounds.append(
                (rng.choice((0, 0, 1, 2, -1, -3, *measured)), rng.choice((END, END, -1, -2, 2, 5, *measured)), step)
            )
        else:
            bounds.append((rng.choice((-1, -1, END, -2, 3, -9)), rng.choice((-END, -END, -END - 1, 0, -4)), step))
    cuts = tuple(Cut(axis, _size(start, shape), _size(end, shape), by) for axis, (start, end, by) in zip(axes, bounds))
    starts, ends, strides = map(list, zip(*bounds))
    operands = {"starts": starts, "ends": ends, "axes": axes} | ({"steps": strides} if opset >= 10 else {})
    return Link(Slice(shape, cuts), "Slice", operands) if all(cut.resolve(shape[cut.axis]) for cut in cuts) else None


def _gather(rng, shape, opset):
    if not shape:
        return None
    axis = rng.randrange(len(shape))
    taps = tuple((rng.randint(1, 3), rng.choice((1, 1, 2, 0, -1))) for _ in range(rng.randrange(3)))
    spread = Gather(shape, axis, 0, taps).indices
    start = rng.randrange(2) - spread.min() if opset < 11 or rng.randrange(3) else -1 - rng.randrange(2) - spread.max()
    step = Gather(shape, axis, int(start), taps)
    needed = max(step.indices.max() + 1, -step.indices.min())
    return Link(step, "Gather", {"indices": step.indices, "axis": axis}) if needed <= dim.high(shape[axis]) else None


LINKS = [_reshape] * 3 + [_transpose] * 3 + [_slice] * 2 + [_flatten, _squeeze, _unsqueeze, _expand, _tile, _gather]


def random_chain(rng, opset=18):
    sizes = (1, 2, 3, 4, 6, 8) + (n, n, m, m) * rng.randrange(2)
    shape = tuple(rng.choice(sizes) for _ in range(rng.randint(1, 4)))
    links = []
    for _ in range(rng.randint(2, 7)):
        link = rng.choice(LINKS)(rng, shape, opset)
        if link and len(link.step.shape) <= MOST_RANK and _largest(link.step.shape) <= MOST_ELEMENTS:
            links.append(link)
            shape = link.step.shape
    return links


def _largest(shape):
    return max(math.prod(concrete(shape, at)) for at in POINTS)


def concrete(shape, at):
    return tuple(int(evaluate(size, at)) for size in shape)


def arange(shape, at):
    sizes = concrete(shape, at)
    return np.arange(math.prod(sizes), dtype=np.float32).reshape(sizes)


def run_step(step, x, at):
    """What ONNX does with the operands that the step is written with."""
    match step:
        case Reshape() if step.operator == "Reshape" and not step.needs_allowzero and 0 not in step.target:
            return x.reshape([size or x.shape[axis] for axis, size in enumerate(concrete(step.operand, at))])
        case Reshape():
            return x.reshape(concrete(step.target, at))
        case Transpose():
            return x.transpose(step.perm)
        case Expand():
            return np.broadcast_to(x, np.broadcast_shapes(x.shape, concrete(step.operand, at)))
        case Tile():
            return np.tile(x, concrete(step.repeats, at))
        case Gather():
            np.arange(x.shape[step.axis])[step.indices]  # numpy checks no index of an empty tensor; onnxruntime does
            return np.take(x, step.indices, step.axis)
        case Slice():
            index = [slice(None)] * x.ndim
            for axis, start, end, stride in step.cuts:
                start, end = concrete((start, end), at)
                index[axis] = slice(max(start, -x.shape[axis]), end, stride)
            return x[tuple(index)]
    raise AssertionError(step)


def run_steps(steps, x, at):
    for step in steps:
        assert x.shape == concrete(step.source, at)
        x = np.asarray(run_step(step, x, at))
        assert x.shape == concrete(step.shape, at), step
    return x


def accepted(links):
    """Each distinct input that the chain runs on: its point, its values and the result."""
    inputs = {concrete(links[0].step.source, at): at for at in POINTS}
    for at in inputs.values():
        x = arange(links[0].step.source, at)
        try:
            yield at, x, run_steps([link.step for link in links], x, at)
        except IndexError:  # a Gather beyond the end of an axis
            continue


def to_onnx(links, opset):
    nodes, constants = [], []

    def node(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(values):
        constants.append(numpy_helper.from_array(np.array(values, np.int64), f"c{len(constants)}"))
        return constants[-1].name

    def measure(entry, x):
        size = constant([1] if isinstance(entry, Measured) else [entry])
        for axis in entry.axes if isinstance(entry, Measured) else ():
            size = node("Mul", size, node("Gather", node("Shape", x), constant([axis])))
        return node("Div", size, constant([entry.divisor])) if isinstance(entry, Measured) else size

    def operand(values, x):
        if isinstance(values, list) and any(isinstance(entry, Measured) for entry in values):
            return node("Concat", *(measure(entry, x) for entry in values), axis=0)
        return constant(values)

    x = "x"
    for _, operator, operands in links:
        old = opset < {"Slice": 10, "Squeeze": 13, "Unsqueeze": 13}.get(operator, 0)
        attributes = {name: value for name, value in operands.items() if old or name in ("axis", "perm")}
        inputs = [operand(value, x) for name, value in operands.items() if name not in attributes]
        x = node(operator, x, *inputs, **attributes)
    shape = [size if isinstance(size, int) else str(size) for size in links[0].step.source]
    ends = [("x", shape), (x, [None] * len(links[-1].step.shape))]
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes) for name, sizes in ends)
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
