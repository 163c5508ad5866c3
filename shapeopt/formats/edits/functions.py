"""Inline a model's local functions."""

from __future__ import annotations

import itertools
from dataclasses import replace

from onnx import FunctionProto, ModelProto, inliner

from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes

RUNTIME_DOMAINS = (*DEFAULT_DOMAIN, "ai.onnx.ml", "com.microsoft")  # where a kernel may take a function's place


def inline_functions(model: Model) -> Model:
    """Inline those that onnxruntime would. One that needs another opset stays, with all that it calls.

    Callers go first, a layer at a time: only then is it known which attributes a call leaves to their defaults.
    """
    while chosen := _outermost(model.proto):
        source = model.copy().proto
        _pass_defaults(source)
        inlined = inliner.inline_selected_functions(source, list({(f.domain, f.name) for f in chosen}))
        if len(inlined.functions) == len(source.functions):
            break
        imported = {entry.domain for entry in inlined.opset_import}
        needed = {entry.domain: entry for function in chosen for entry in function.opset_import}
        inlined.opset_import.extend(entry for domain, entry in needed.items() if domain not in imported)
        model = replace(model, proto=inlined)
    return model


def _outermost(model: ModelProto) -> list[FunctionProto]:
    """The functions that can be inlined and that no other calls. Overloads go together."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    staying = {key for function in model.functions for key in _calls(function) - {(function.domain, function.name)}}
    for function in sorted(model.functions, key=lambda function: (function.domain, function.name) in staying):
        fits = all(versions.setdefault(entry.domain, entry.version) == entry.version for entry in function.opset_import)
        if function.domain in RUNTIME_DOMAINS or not fits:
            staying.add((function.domain, function.name))
    return [function for function in model.functions if (function.domain, function.name) not in staying]


def _calls(function: FunctionProto) -> set[tuple[str, str]]:
    return {(node.domain, node.op_type) for node in all_nodes(function)}


def _pass_defaults(model: ModelProto) -> None:
    """onnx's inliner leaves out the attributes that a call leaves to their defaults."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in itertools.chain(all_nodes(model.graph), *map(all_nodes, model.functions)):
        given = {attribute.name for attribute in node.attribute}
        fallbacks = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(attribute for attribute in fallbacks if attribute.name not in given)
