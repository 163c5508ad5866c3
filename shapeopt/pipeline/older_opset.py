"""Write a model for an older opset: lift it, and spell it again with what that opset has."""

from __future__ import annotations

from collections.abc import Sequence

from shapeopt.emit.spell import spell
from shapeopt.formats.edits import opsets
from shapeopt.formats.exporting.export import emit
from shapeopt.formats.model import Model
from shapeopt.ir.args import Attrs, Node
from shapeopt.ir.graph import Graph, with_bodies
from shapeopt.ir.operators import is_spelled_out
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.configure import lift_to_edit

OLDEST_SPELLED = 11  # onnx's converter takes over from here


def at_opset(model: Model, opset: int, keep: Sequence[str]) -> Model:
    opsets.require_known(model.proto, opset)
    if (version := max(opset, OLDEST_SPELLED)) < opsets.opset_of(model.proto):
        graph, arena = lift_to_edit(model, keep)
        arena.dialect = arena.dialect._replace(opset=version, allowzero=arena.dialect.allowzero and version >= 14)
        respelled = spell(_older(graph, version, opsets.opset_of(model.proto)), arena)
        model = opsets.restated(emit(respelled, model, keep), version, asked=opset)
    return opsets.convert_opset(model, opset)


def _older(graph: Graph, opset: int, old: int) -> Graph:
    new: dict[UOp, UOp] = {}
    for u in graph.order:
        if u.as_read and opsets.has_other_form(u.as_read.op_type, opset, old):
            u.as_read = None
        result = u.with_sources(tuple(new[source] for source in u.src))
        if isinstance(u.arg, Node) and u.arg.bodies:
            result = with_bodies(result, lambda body, captured: (_older(body, opset, old), captured))
        new[u] = (_parts(result, opset) or result).labelled_like(u)
    return graph.mapped(new.__getitem__)


def _parts(u: UOp, opset: int) -> UOp | None:
    """What lowering does not spell out by itself, since no rule makes it where the opset lacks it."""
    if u.op in (Op.LAYER_NORM, Op.RMS_NORM) and is_spelled_out(u) and u.dtype.itemsize < 4:  # squares would overflow
        wide = (x if x.op is Op.ABSENT else x.apply(Op.CAST, to=FLOAT32) for x in u.src)
        return u.redo(*wide).from_nodes_of(u).apply(Op.CAST, to=u.dtype)
    if u.op is Op.LAYER_NORM and is_spelled_out(u) and _is_fed(x := u.src[0]):
        # Raw values may lie far from 0, where a plain mean rounds and the operator's running mean does not.
        centred = x.apply(Op.SUB, x.reduce("Mean", range(u.attrs["axis"], u.rank)))
        return u.redo(centred, *u.src[1:])
    if u.op in (Op.LESS_EQUAL, Op.GREATER_EQUAL) and opset < 12:
        strict = Op.LESS if u.op is Op.LESS_EQUAL else Op.GREATER
        return u.src[0].apply(strict, u.src[1]).apply(Op.OR, u.src[0].apply(Op.EQUAL, u.src[1]))
    if u.op in (Op.SOFTMAX, Op.LOG_SOFTMAX) and opset < 13:  # it covers all the axes from its own on
        swap = list(range(u.rank))
        swap[u.attrs["axis"]], swap[-1] = swap[-1], u.attrs["axis"]
        x = u.src[0].transpose(swap)
        return u.arena.make(u.op, (x,), Attrs(axis=-1), x.type).from_nodes_of(u).transpose(swap)
    match u.attrs["op_type"] if u.op is Op.MAP else "":
        case "Mish" if opset < 18:
            return u.src[0].apply(Op.MUL, u.src[0].apply(Op.MAP, op_type="Softplus").apply(Op.TANH))
        case "Swish" if opset < 24:
            return u.src[0].apply(Op.MUL, u.src[0].apply(Op.MUL, u.attrs.get("alpha", 1.0)).apply(Op.SIGMOID))
    return None


def _is_fed(x: UOp) -> bool:
    while x.op in (Op.VIEW, Op.CAST):
        x = x.src[0]
    return x in x.arena.inputs
