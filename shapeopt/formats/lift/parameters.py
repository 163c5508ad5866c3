"""The types of what a graph is given."""

from __future__ import annotations

from onnx import GraphProto, ValueInfoProto, helper

from shapeopt.formats.lift.guess import PartialType, declared
from shapeopt.formats.profile import Profile
from shapeopt.ir.dim import Dim
from shapeopt.ir.implied import ImpliedSizes


def input_types(graph: GraphProto, implied: ImpliedSizes, trust_names: bool, profile: Profile) -> list[PartialType]:
    """Each dynamic axis has a symbol of its own, unless names are trusted."""
    return [_input_type(value, implied, trust_names, profile) for value in graph.input]


def _input_type(value: ValueInfoProto, implied: ImpliedSizes, trust_names: bool, profile: Profile) -> PartialType:
    guess, axes = declared(value.type), value.type.tensor_type.shape.dim

    def symbol(axis: int) -> Dim:
        name = "" if axes[axis].dim_param == "?" else axes[axis].dim_param
        key = name if name and trust_names else (value.name, axis)
        return implied.size(key, name or f"{value.name}_{axis}", max(profile[value.name][axis], 1))

    if guess.shape is None:
        return guess
    return guess._replace(shape=[symbol(axis) if size is None else size for axis, size in enumerate(guess.shape)])


def sparse_types(graph: GraphProto) -> dict[str, PartialType]:
    """Sparse initializers are parameters, so no rule makes them dense. One that is an input is only a default."""
    inputs = {value.name for value in graph.input}
    return {
        sparse.values.name: PartialType(helper.tensor_dtype_to_np_dtype(sparse.values.data_type), tuple(sparse.dims))
        for sparse in graph.sparse_initializer
        if sparse.values.name not in inputs
    }
