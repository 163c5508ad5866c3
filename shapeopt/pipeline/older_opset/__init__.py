"""Write a model for another opset. For an older one it is lifted, and each node is taken back through its forms."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import FunctionProto, NodeProto, defs

from shapeopt.emit.spell import spell
from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.formats.edits import opsets
from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.exporting.export import emit
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.ir.uop import Declined
from shapeopt.pipeline.configure import lift_to_edit
from shapeopt.pipeline.older_opset import forms  # noqa: F401 (it registers its steps)
from shapeopt.pipeline.older_opset.drafts import with_older_nodes
from shapeopt.pipeline.older_opset.parts import in_parts

OLDEST_SPELLED = 7  # onnx's converter takes over from here


def at_opset(model: Model, opset: int, keep: Sequence[str]) -> Model:
    opsets.require_known(model.proto, opset)
    if opset >= opsets.opset_of(model.proto):
        return opsets.convert_opset(model, opset)
    if (version := max(opset, OLDEST_SPELLED)) < opsets.opset_of(model.proto):
        try:
            older = _older(_without_functions(model), version, keep)
        except Declined as error:
            raise opsets.refusal(opset, str(error)) from None
        opsets.require_valid(older.proto, model.proto, opset)
        model = older
    model = opsets.convert_opset(model, opset)
    model.proto.ir_version = opsets.least_ir_version(model.proto)
    return model


def _older(model: Model, opset: int, keep: Sequence[str]) -> Model:
    graph, arena = lift_to_edit(model, keep)
    dialect = arena.dialect._replace(allowzero=arena.dialect.allowzero and opset >= 14)
    arena.dialect = dialect._replace(opset=opset)
    graph = in_parts(graph, opset, dialect.opset)
    arena.dialect = dialect
    result = emit(with_older_nodes(spell(graph, arena), dialect.opset, opset), model, keep)
    for function in result.proto.functions:
        if node := _changed_node(function, opset):
            raise Declined(f"the function {function.name!r} cannot be inlined, and its {node.op_type} differs there")
    for entry in (*result.proto.opset_import, *(each for f in result.proto.functions for each in f.opset_import)):
        entry.version = opset if entry.domain in DEFAULT_DOMAIN else entry.version
    return result


def _without_functions(model: Model) -> Model:
    """A function that names another opset than the model is inlined too, if its nodes are the same in both."""
    if not model.proto.functions:
        return model
    model, opset = model.copy(), opsets.opset_of(model.proto)
    for function in model.proto.functions:
        for entry in function.opset_import:
            if entry.domain in DEFAULT_DOMAIN and not _changed_node(function, opset):
                entry.version = opset
    return inline_functions(model)


def _changed_node(function: FunctionProto, opset: int) -> NodeProto | None:
    """One whose operator is not the same in `opset` as in the function's own."""

    def since(op_type: str, opset: int) -> int:
        return defs.get_schema(op_type, opset).since_version if defs.has(op_type, opset) else 0

    own = next((entry.version for entry in function.opset_import if entry.domain in DEFAULT_DOMAIN), opset)
    standard = (node for node in all_nodes(function) if node.domain in DEFAULT_DOMAIN)
    return next((node for node in standard if since(node.op_type, own) != since(node.op_type, opset)), None)
