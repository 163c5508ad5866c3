"""The model that the user asks for: the file's, with the inputs and outputs that the options give it."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ValueInfoProto

from shapeopt.errors import BadInput
from shapeopt.formats.edits import batch_axes, prepare
from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.exporting.names import SizeNames
from shapeopt.formats.model import Model
from shapeopt.pipeline.configure import lift_model
from shapeopt.rewrite.options import RewriteOptions


def prepared(model: Model, options: RewriteOptions) -> tuple[Model, list[str]]:
    """The model that is rewritten and that the result must equal, and the input axes that were fixed."""
    if model.proto.training_info:
        raise BadInput(f"{model.path or 'the model'}: holds training graphs, which refer to its weights by name")
    is_frozen = model.proto.ir_version < 4 or freezes(model, options)
    is_cut = bool(options.inputs or options.outputs)
    fixed: list[str] = []
    if is_frozen or is_cut or options.input_shapes or options.dims:
        model = model.copy()
        graph = model.proto.graph
        if is_frozen:
            prepare.freeze_initializers(model.proto)
        if is_cut:
            _cut(model, options)
        names = prepare.input_size_names(graph)
        with batch_axes.remembered(graph):
            fixed = prepare.fix_dims(graph, options.dims) + prepare.fix_shapes(graph, options.input_shapes)
        kept = prepare.input_size_names(graph)
        prepare.forget_output_names(graph, lambda name: name in names - kept or (bool(fixed) and not kept))
    prepare.require_tensors(model.proto.graph, options.keep_tensors, "--keep-tensor")
    return model, fixed


def freezes(model: Model, options: RewriteOptions) -> bool:
    """Whether the inputs that have defaults become constants."""
    asked = options.freeze_initializers
    return prepare.lists_weights_by_habit(model.proto) if asked is None else asked


def with_sizes(freed: Model, sizes: Mapping[str, int]) -> Model:
    """A model whose sizes were freed under these names, with them fixed anew."""
    model = freed.copy()
    graph = model.proto.graph
    with batch_axes.remembered(graph):
        prepare.fix_dims(graph, sizes)
    prepare.forget_output_names(graph, lambda text: any(name in text for name in sizes))
    graph.ClearField("value_info")
    return model


def _cut(model: Model, options: RewriteOptions) -> None:
    graph = model.proto.graph
    prepare.require_tensors(graph, options.inputs, "--inputs")
    prepare.require_tensors(graph, options.outputs, "--outputs")
    names = list(dict.fromkeys((*options.inputs, *options.outputs)))
    lifted, _ = lift_model(inline_functions(model), RewriteOptions(keep_tensors=names))
    sizes = SizeNames(graph, lifted)
    declared = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
    interface = {value.name for value in (*graph.input, *graph.output)}
    for name, u in zip(names, lifted.outputs[len(graph.output) :]):
        if name not in interface and u.type.dtype is not None and (u.is_typed or name not in declared):
            sizes.describe(declared.setdefault(name, ValueInfoProto(name=name)), u.type)
        elif name not in declared:
            raise BadInput(f"cannot cut at {name!r}: its type is neither declared nor known")
    inputs, outputs = ([declared[name] for name in dict.fromkeys(side)] for side in (options.inputs, options.outputs))
    prepare.cut(graph, inputs, outputs or list(graph.output))
