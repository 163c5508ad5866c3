"""The element types that the installed onnx can hold in numpy. Before 1.19 it gives bfloat16 as float32, and so on."""

from collections.abc import Iterator
from itertools import chain

from onnx import ModelProto, TensorProto, TypeProto, helper

from shapeopt.formats.domains import DEFAULT_DOMAIN
from shapeopt.formats.walk import all_graphs, all_nodes, all_tensors

_ALL = {code: helper.tensor_dtype_to_np_dtype(code) for code in TensorProto.DataType.values() if code}
DTYPES = {code: dtype for code, dtype in _ALL.items() if helper.np_dtype_to_tensor_dtype(dtype) == code}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def unsupported_type(model: ModelProto) -> str | None:
    """One that the model uses and that is not among `DTYPES`."""
    if _ALL.keys() == DTYPES.keys():
        return None
    if not (code := min(set(_codes(model)) - DTYPES.keys() - {0}, default=0)):
        return None
    return TensorProto.DataType.Name(code).lower() if code in _ALL else f"number {code}"


def _codes(model: ModelProto) -> Iterator[int]:
    yield from (tensor.data_type for tensor, _ in all_tensors(model))
    for graph in all_graphs(model.graph):
        yield from (_element(value.type) for value in (*graph.input, *graph.output, *graph.value_info))
    for node in chain(all_nodes(model.graph), *map(all_nodes, model.functions)):
        yield from (
            each.i for each in node.attribute if each.name in _TYPE_ATTRIBUTES and node.domain in DEFAULT_DOMAIN
        )


def _element(type: TypeProto) -> int:
    kind = type.WhichOneof("value")
    return (
        _element(getattr(type, kind).elem_type)
        if kind in ("sequence_type", "optional_type")
        else type.tensor_type.elem_type
    )
