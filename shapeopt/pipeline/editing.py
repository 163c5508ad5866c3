"""Change a lifted graph value by value, before any rule runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import AttributeProto, helper

from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph, bodies, with_bodies
from shapeopt.ir.uop import UOp


def attributes(node: Node) -> dict[str, Any]:
    return dict(node.attrs) | {
        a.name: helper.get_attribute_value(a) for a in map(AttributeProto.FromString, node.encoded)
    }


def edited(graph: Graph, change: Callable[[UOp, UOp], UOp]) -> Graph:
    """`change` gets each value, in bodies too, as it was and with its new sources. It returns an equal value."""
    new: dict[UOp, UOp] = {}
    for u in graph.order:
        result = u.with_sources(tuple(new[source] for source in u.src))
        if bodies(u):
            result = with_bodies(result, lambda body, captured: (edited(body, change), captured))
        new[u] = change(u, result).labelled_like(u)
    return graph.mapped(new.__getitem__)
