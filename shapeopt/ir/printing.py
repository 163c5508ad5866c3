"""A graph as text, one UOp a line."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from shapeopt.ir.args import Attrs, Conv, Move, Node, Pad, Pool, Ramp, Reduce, Sizes, Type, Window
from shapeopt.ir.graph import Graph, closures, inputs_of
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Tensor
from shapeopt.ir.uop import UOp

MOST_VALUES = 8  # a larger constant is not read
INDENT = "  "


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}, itertools.count()))


def format_type(type: Type) -> str:
    """`float32[batch, 3]`, with `?` for what is not known."""
    return ("?" if type.dtype is None else type.dtype.name) + ("[?]" if type.shape is None else _list(type.shape))


def format_settings(settings: dict[str, object]) -> list[str]:
    return [f"{key}={_value(value)}" for key, value in settings.items() if key != "op_type"]


def _lines(graph: Graph, captured: dict[UOp, str], numbers: Iterator[int]) -> Iterator[str]:
    """A body calls what it captures by its name outside."""
    names = dict(captured)
    for u in (*graph.params, *graph.order):
        if u.op is Op.ABSENT:
            names[u] = "_"
        elif u not in names:
            names[u] = f"%{next(numbers)}"
            yield f"{names[u]} = {_expression(u, [names[source] for source in inputs_of(u)])}"
            for (attribute, body, _), captures in closures(u):
                outer = {param: names[value] for param, value in zip(body.captures, captures)}
                yield f"{INDENT}{attribute}:"
                yield from (2 * INDENT + line for line in _lines(body, outer, numbers))
    yield f"return {', '.join(names[u] for u in graph.outputs)}"


def _expression(u: UOp, sources: list[str]) -> str:
    has_picks = isinstance(u.arg, Node) and len(u.arg.outputs) != 1
    return (
        f"{_operator(u)}({', '.join(sources + format_settings(_details(u)))})"
        + ("" if has_picks else f" : {format_type(u.type)}")
        + (f"  # {u.name}" if u.name else "")
    )


def _operator(u: UOp) -> str:
    if isinstance(u.arg, Node) and u.arg.domain:
        return f"{u.arg.domain}.{u.arg.op_type}"
    return u.op.value if u.op is Op.VIEW or not operators(u) else operators(u)[0]


def _details(u: UOp) -> dict[str, object]:
    match u.arg:
        case Tensor() if u.arg.size <= MOST_VALUES:
            return {"values": list(u.values.reshape(-1))}
        case Sizes(values):
            return {"values": values}
        case Move(view):
            walk = {} if view.is_reshape else {"offset": view.offset, "subs": [f"{n}:{by}" for n, by in view.subs]}
            return {**walk, "steps": operators(u)}
        case Reduce(_, axes):
            return {"axes": axes}
        case Pool(_, window, counts_pads):
            return _window(window) | ({"counts_pads": True} if counts_pads else {})
        case Conv(window, group, padding):
            return _window(window) | {"group": group} | ({"output_padding": padding} if any(padding) else {})
        case Pad(before, after, mode):
            return {"before": before, "after": after, "mode": mode}
        case Ramp(start, step):
            return {"start": start, "step": step}
        case Node():
            return dict(u.arg.attrs)
        case Attrs():
            return u.arg
        case int():
            return {"output": u.arg}
    return {}


def _window(window: Window) -> dict[str, object]:
    """Only what differs from a plain window."""
    plain = vars(Window.plain(window.kernel))
    return {key: value for key, value in vars(window).items() if key == "kernel" or value != plain[key]}


def _value(value: object) -> str:
    if isinstance(value, tuple | list):
        return _list(value)
    return str(np.float32(value) if isinstance(value, float) else value)  # ONNX attributes are single precision


def _list(values: Iterable[object]) -> str:
    return f"[{', '.join(map(str, values))}]"
