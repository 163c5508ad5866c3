"""One rounding can flip a discrete result, and all that follows. So both models decide from the original's numbers."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shapeopt.errors import CannotVerify
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.probes import SELECTIONS, last_shared, operands_of
from shapeopt.runtime.reference import Reference
from shapeopt.runtime.rig import Rig
from shapeopt.runtime.session import Refused, Values

_QUANTIZERS = {"DynamicQuantizeLinear", "QuantizeLinear"}
_STEPS = SELECTIONS | {"Ceil", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "Sign"}
_WHOLE = {code for name, code in TensorProto.DataType.items() if "INT" in name}


def grounds(original: Dataflow, candidate: Dataflow) -> list[str]:
    """The last tensors that both models have before each of the original's decisions."""
    return last_shared(original, candidate, operands_of(original, lambda n: n.op_type in _QUANTIZERS or _is_coarse(n)))


def coarse_grounds(original: Dataflow, candidate: Dataflow) -> list[str]:
    """Those of decisions with such large steps that a wrong operand may flip none."""
    return last_shared(original, candidate, operands_of(original, _is_coarse))


def pinned_reference(free: Reference, names: Sequence[str]) -> Reference:
    """The original with the floats among `names` pinned, and feeds that hold its own values of them."""
    records = free.rig.watching({name: name for name in names}).run(free.home, free.settings, free.feeds).results
    feeds = []
    for feed, record in zip(free.feeds, records):
        if isinstance(record, Refused):
            raise CannotVerify(f"the original does not run with its inner tensors watched: {record}")
        arrays = (name for name in names if isinstance(record.get(name), np.ndarray))
        feeds.append(with_pins(feed, {name: record[name] for name in arrays if record[name].dtype.kind == "f"}))
    return Reference(pinned(free.rig, names, feeds[0]), feeds, free.settings, free.home, set(map(_pin, names)))


def pinned(rig: Rig, names: Sequence[str], feed: Values) -> Rig:
    """Each tensor that `feed` holds is still computed and compared, but its readers take it from the feed."""
    held, rig = [name for name in names if _pin(name) in feed], rig.copy()
    for name in held:
        kind = helper.np_dtype_to_tensor_dtype(feed[_pin(name)].dtype)
        rig.model.proto.graph.input.append(helper.make_tensor_value_info(_pin(name), kind, None))
        rig.flow.redirect(name, _pin(name))
    return rig.probing(held)


def with_pins(feed: Values, tensors: Values) -> Values:
    return feed | {_pin(name): value for name, value in tensors.items()}


def _is_coarse(node: NodeProto) -> bool:
    return node.op_type in _STEPS or any(a.name == "to" and a.i in _WHOLE for a in node.attribute)


def _pin(name: str) -> str:
    return f"{name}#pinned"
