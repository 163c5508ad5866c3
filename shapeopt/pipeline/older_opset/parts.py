"""Spell out the operators that an older opset lacks."""

from __future__ import annotations

from dataclasses import replace

from shapeopt.emit.spelled_out import spelled_out
from shapeopt.formats.edits import opsets
from shapeopt.ir import dim
from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph, toposort
from shapeopt.ir.operators import is_spelled_out
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.editing import attributes, edited


def in_parts(graph: Graph, opset: int, newer: int) -> Graph:
    """The arena's dialect must have `opset`. An operator whose form has changed forgets how it was written."""

    def change(_: UOp, u: UOp) -> UOp:
        if u.as_read and opsets.has_other_form(u.as_read.op_type, opset, newer):
            u.as_read = None
        result = _parts(u, opset) or u
        for part in toposort([result], u.src):
            part.from_nodes_of(u)
        return result

    return edited(graph, change)


def _parts(u: UOp, opset: int) -> UOp | None:
    if u.op in (Op.LAYER_NORM, Op.RMS_NORM) and is_spelled_out(u) and u.dtype.itemsize < 4:  # squares would overflow
        wide = (x if x.op is Op.ABSENT else x.cast(FLOAT32) for x in u.src)
        norm = u.redo(*wide)
        return (_parts(norm, opset) or norm).cast(u.dtype)
    if u.op is Op.LAYER_NORM and is_spelled_out(u) and _is_fed(x := u.src[0]):
        # Raw values may lie far from 0, where a plain mean rounds and the operator's running mean does not.
        centred = x - x.reduce("Mean", range(u.attrs["axis"], u.rank))
        return spelled_out(u.redo(centred, *u.src[1:]))
    if u.op in (Op.LESS_EQUAL, Op.GREATER_EQUAL) and opset < 12:
        strict = Op.LESS if u.op is Op.LESS_EQUAL else Op.GREATER
        return u.src[0].apply(strict, u.src[1]).apply(Op.OR, u.src[0].apply(Op.EQUAL, u.src[1]))
    if isinstance(u.arg, Node) and u.arg.op_type == "Split" and opset < 18:
        return _split_by_sizes(u, u.arg)
    match u.attrs["op_type"] if u.op is Op.MAP else "":
        case "Mish" if opset < 18:
            return u.src[0] * u.src[0].apply(Op.MAP, op_type="Softplus").apply(Op.TANH)
        case "Swish" if opset < 24:
            return u.src[0] * (u.src[0] * float(u.attrs.get("alpha", 1.0))).apply(Op.SIGMOID)
    return spelled_out(u)


def _split_by_sizes(u: UOp, node: Node) -> UOp | None:
    """Before opset 18 a Split without sizes makes equal parts, and the last cannot be shorter."""
    attrs, count = attributes(node), len(node.outputs)
    if node.domain or "num_outputs" not in attrs or not u.src[0].is_typed:
        return None
    size = u.src[0].shape[axis := attrs.get("axis", 0)]
    chunk = dim.ceildiv(size, count)
    sizes = [u.arena.sizes([*[chunk] * (count - 1), size - chunk * (count - 1)])] * (chunk * count != size)
    plain = replace(node, encoded=(), attrs=(("axis", axis),))
    return u.arena.make(Op.NODE, (u.src[0], *sizes), plain, u.type)


def _is_fed(x: UOp) -> bool:
    while x.op in (Op.VIEW, Op.CAST):
        x = x.src[0]
    return x in x.arena.inputs
