"""Compute constants with the kernels that will run the model."""

import numpy as np
import onnx

from shapeopt.ir.tensor import Array
from shapeopt.runtime.session import Engine, Refused, Session, bounded_options
from shapeopt.runtime.settings import VerifySettings


def evaluate(model: onnx.ModelProto) -> list[Array] | None:
    """The outputs of a model without inputs, or None unless onnxruntime gives an array for each."""
    settings = VerifySettings()
    options = bounded_options(settings)
    options.intra_op_num_threads = 1
    try:
        values = Session(model.SerializeToString(), Engine(), settings, options).run({})
    except Refused:
        return None
    # An output that is not copied keeps all the memory of its session alive.
    arrays = [array.copy() for output in model.graph.output if isinstance(array := values.get(output.name), np.ndarray)]
    return arrays if len(arrays) == len(model.graph.output) else None
