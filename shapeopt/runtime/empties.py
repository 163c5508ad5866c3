"""The ways in which a model may treat empty tensors otherwise than its original."""

import numpy as np
from onnx import helper

from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.reference import Reference
from shapeopt.runtime.session import Refused

_WINDOWS = {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "MaxPool"}


def exempt(reference: Reference, candidate: Dataflow, index: int) -> bool:
    """Is the feed at `index` one that `candidate` need not agree on?"""
    outputs = reference.results(reference.home)[index]
    if isinstance(outputs, Refused):
        return False
    shapes = [v.shape for v in (*reference.feeds[index].values(), *outputs.values()) if isinstance(v, np.ndarray)]
    if any(0 in shape[1:] for shape in shapes) and _windows(candidate) - _windows(reference.rig.flow):
        return True  # a window's spatial sizes are at least 1
    return any(0 in shape for shape in shapes) and _is_unsound(reference, index)


def _windows(flow: Dataflow) -> set[tuple[str, str]]:
    return {(node.op_type, node.name) for node in flow.nodes if node.op_type in _WINDOWS}


def _is_unsound(reference: Reference, index: int) -> bool:
    """Does the original return unwritten memory, or take a size that was computed to be 0 for "keep this size"?"""
    rig = reference.rig.copy()
    reshapes = [n for n in rig.flow.graph.node if n.op_type == "Reshape" and not rig.flow.constant(n.input[1])]
    pairs = [(node.input[1], f"{node.output[0]}#shape") for node in reshapes]
    rig.model.proto.graph.node.extend(helper.make_node("Shape", n.output, [f"{n.output[0]}#shape"]) for n in reshapes)
    rig = rig.watching({name: name for pair in pairs for name in pair})
    usual, empty = rig.run(reference.home, reference.settings, [reference.feeds[0], reference.feeds[index]]).results
    if isinstance(usual, Refused) or isinstance(empty, Refused):
        return False
    if reference.difference(index, empty, reference.home).fault:
        return True
    return any(((usual[asked] != 0) & (empty[asked] == 0) & (empty[got] != 0)).any() for asked, got in pairs)
