"""One rounding can flip a discrete result, and all that follows. Then both models are fed the original's."""

from collections.abc import Sequence

from onnx import NodeProto, helper

from shapeopt.errors import CannotVerify
from shapeopt.runtime.cut import cut
from shapeopt.runtime.dataflow import Dataflow, same_operation
from shapeopt.runtime.probes import SELECTIONS
from shapeopt.runtime.reference import Reference
from shapeopt.runtime.rig import Rig
from shapeopt.runtime.session import Refused, Values

_DECISIONS = SELECTIONS | {
    "Ceil", "DynamicQuantizeLinear", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "QuantizeLinear",
    "Round", "Sign",
}  # fmt: skip


def shared(original: Dataflow, candidate: Dataflow) -> list[NodeProto]:
    """The original's decisions that the candidate makes too, under the same names."""
    return [
        node
        for node in original.graph.node
        if node.op_type in _DECISIONS
        and node.output[0] in original.varying
        and node.output[0] in candidate.varying
        and (twin := candidate.maker.get(node.output[0])) is not None
        and same_operation(node, twin)
        and node.output == twin.output
        # A comparison may rightly read other operands, since it broadcasts them.
        and ("Quantize" in node.op_type or node.input[0] == twin.input[0])
    ]


def pinned_reference(free: Reference, decisions: Sequence[NodeProto]) -> Reference:
    """The original with `decisions` cut out, and feeds that hold what it decided."""
    names = {name: name for node in decisions for name in node.output}
    records = free.rig.watching(names).run(free.home, free.settings, free.feeds).results
    feeds = []
    for feed, record in zip(free.feeds, records):
        if isinstance(record, Refused):
            raise CannotVerify(f"the original does not run with its discrete results watched: {record}")
        feeds.append(feed | {name: record[name] for name in names if name in record})
    return Reference(pinned(free.rig, decisions, feeds[0]), feeds, free.settings, free.home)


def pinned(rig: Rig, decisions: Sequence[NodeProto], feed: Values) -> Rig:
    """Cut out the decisions that `feed` holds. What each would have been made from is compared."""
    held = [node for node in decisions if all(name in feed for name in node.output)]
    types = {name: helper.np_dtype_to_tensor_dtype(feed[name].dtype) for node in held for name in node.output}
    return cut(rig, held, held, {name: helper.make_tensor_value_info(name, t, None) for name, t in types.items()})
