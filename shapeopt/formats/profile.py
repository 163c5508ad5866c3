"""The size profile: what a model's dynamic sizes are taken to be, for costs, tuning, the summary and timing.

It chooses among right answers, and never decides what is right.
"""

import math
from collections.abc import Mapping, Sequence

from onnx import GraphProto, TensorProto, TensorShapeProto, ValueInfoProto

Profile = dict[str, tuple[int, ...]]

BATCH, LENGTH = 1, 128
SIDES = {1: 16000, 2: 256, 3: 64}  # of a waveform, a picture and a volume


def size_profile(graph: GraphProto, given: Mapping[str, Sequence[int]]) -> Profile:
    """The shape of each input tensor whose rank is known. A `given` size also goes to the axes of the same name."""
    tensors = {value.name: value for value in graph.input if value.type.tensor_type.HasField("shape")}
    shapes = {name: tuple(shape) for name, shape in given.items() if name in tensors}
    shapes = {name: shape for name, shape in shapes.items() if len(shape) == len(_axes(tensors[name]))}
    named = {_name(axis): size for name, shape in shapes.items() for axis, size in zip(_axes(tensors[name]), shape)}
    takes_sound = any(node.op_type == "STFT" for node in graph.node)

    def size(value: ValueInfoProto, index: int, axis: TensorShapeProto.Dimension) -> int:
        if _is_fixed(axis):
            return axis.dim_value
        guess = _guess(value, index, takes_sound)
        return named.setdefault(_name(axis), guess) if _name(axis) else guess

    return {
        name: shapes.get(name) or tuple(size(value, index, axis) for index, axis in enumerate(_axes(value)))
        for name, value in tensors.items()
    }


def _axes(value: ValueInfoProto) -> Sequence[TensorShapeProto.Dimension]:
    return value.type.tensor_type.shape.dim


def _name(axis: TensorShapeProto.Dimension) -> str:
    return axis.dim_param.strip("?")


def _is_fixed(axis: TensorShapeProto.Dimension) -> bool:
    return axis.HasField("dim_value") and axis.dim_value >= 0


def _guess(value: ValueInfoProto, index: int, takes_sound: bool) -> int:
    axes = _axes(value)
    if "batch" in _name(axes[index]).lower() or (index == 0 and len(axes) > 1):
        return BATCH
    if value.type.tensor_type.elem_type not in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8):
        return LENGTH
    free = sum(not _is_fixed(axis) for axis in axes[1:])
    if len(axes) == 4 and free == 3:  # a picture whose channels are declared free too
        return 3 if index == 1 else SIDES[2]
    channels = math.prod(axis.dim_value for axis in axes[1:] if _is_fixed(axis))
    is_signal = channels <= 3 and (len(axes) == free + 2 or (takes_sound and len(axes) <= 2))
    return SIDES.get(max(free, 1), LENGTH) if is_signal else LENGTH
