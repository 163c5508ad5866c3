"""The mark of a model that `--deploy` or `--tune` has written. Another run would undo what they picked."""

from __future__ import annotations

import hashlib

from shapeopt.formats.lift.statements import opset_versions
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.rewrite.options import RewriteOptions

KEY = "shapeopt.final"  # in the model's metadata


def sealed(model: Model, options: RewriteOptions) -> Model:
    model = model.copy()
    entries = model.proto.metadata_props
    entry = next((entry for entry in entries if entry.key == KEY), None) or entries.add(key=KEY)
    entry.value = _mark(model, options)
    return model


def is_sealed(model: Model, options: RewriteOptions) -> bool:
    """A mark no longer counts once the model is edited, or is wanted for another target or opset."""
    return any(entry.key == KEY and entry.value == _mark(model, options) for entry in model.proto.metadata_props)


def _mark(model: Model, options: RewriteOptions) -> str:
    graph, opset = model.proto.graph, options.opset or opset_versions(model.proto).get("")
    inputs = [(value.name, [size.dim_value for size in value.type.tensor_type.shape.dim]) for value in graph.input]
    outline = opset, inputs, [value.name for value in graph.output], sorted(node.op_type for node in all_nodes(graph))
    return f"{options.target} {hashlib.sha256(ascii(outline).encode()).hexdigest()[:16]}"
