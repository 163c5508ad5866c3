"""An ONNX model whose large tensors live beside its proto."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shapeopt.formats.walk import all_graphs
from shapeopt.ir.tensor import Tensor

SMALL_BYTES = 1024  # tensors up to this size stay in the proto, where shape inference can read them


@dataclass
class Model:
    """A hollow tensor in `proto` is marked external, with a location `#n` that is its key in `weights`."""

    proto: onnx.ModelProto
    weights: dict[str, Tensor] = field(default_factory=dict)

    def tensor(self, proto: onnx.TensorProto) -> Tensor:
        """The data of any tensor of this model."""
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            return self.weights[proto.external_data[0].value]
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(proto.data_type))
        return Tensor(dtype, tuple(proto.dims), lambda: numpy_helper.to_array(proto))

    def store(self, name: str, tensor: Tensor) -> onnx.TensorProto:
        """A proto for `tensor` to be put in this model: hollow, unless it is small or holds strings."""
        if tensor.nbytes <= SMALL_BYTES or tensor.dtype.hasobject:
            return numpy_helper.from_array(tensor.array(), name)
        key = f"#{len(self.weights)}"
        self.weights[key] = tensor
        proto = onnx.TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(tensor.dtype), dims=tensor.shape)
        proto.data_location = onnx.TensorProto.EXTERNAL
        proto.external_data.add(key="location", value=key)
        return proto

    def to_proto(self) -> onnx.ModelProto:
        """A whole, standalone copy."""
        whole = onnx.ModelProto()
        whole.CopyFrom(self.proto)
        for graph in all_graphs(whole.graph):
            values = (a.t for node in graph.node for a in node.attribute if a.HasField("t"))
            for tensor in (*graph.initializer, *values):
                if tensor.data_location == onnx.TensorProto.EXTERNAL:
                    tensor.CopyFrom(numpy_helper.from_array(self.tensor(tensor).array(), tensor.name))
        return whole
