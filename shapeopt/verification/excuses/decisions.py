"""One rounding can flip a discrete result, and all that follows. So both models decide from the original's numbers."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shapeopt.errors import CannotVerify
from shapeopt.runtime.dataflow import Dataflow, counterparts, operands
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Refused, Values
from shapeopt.verification.comparing.parts import PINNED
from shapeopt.verification.comparing.probes import SELECTIONS, descendants, holds, last_shared
from shapeopt.verification.excuses.reference import Reference

_QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QuantizeLinear"}
_STEPS = SELECTIONS | {
    "Bernoulli", "Binarizer", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "LinearClassifier",
    "MaxRoiPool", "Mod", "Multinomial", "RoiAlign", "Round", "Shrink", "Sign", "SVMClassifier", "ThresholdedRelu",
    "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor",
}  # fmt: skip
_WHOLE = {code for name, code in TensorProto.DataType.items() if "INT" in name}


def grounds(original: Dataflow, candidate: Dataflow) -> list[str]:
    """The last tensors that both models have before each of the original's decisions."""
    return last_shared(original, candidate, _operands(original, _is_decision))


def coarse_grounds(original: Dataflow, candidate: Dataflow) -> list[str]:
    """Those of decisions with such large steps that a wrong operand may flip none."""
    return last_shared(original, candidate, _operands(original, _is_coarse))


def decided(flow: Dataflow) -> set[str]:
    """The tensors that follow from a decision. A flipped one can excuse no others."""
    deciding = (node for node in flow.graph.node if _decided_by(node, flow, _is_decision))
    return descendants(flow, (name for node in deciding for name in node.output))


def bystanders(names: Sequence[str], *flows: Dataflow) -> frozenset[str]:
    """What is made from one of `names`, and in no model leads to a decision or follows from one."""
    made = {output for name in names for node, _ in flows[0].readers[name] for output in node.output}
    made &= flows[0].varying  # which leaves out the bodies
    for flow in flows:
        made -= decided(flow).union(flow.ancestors(_operands(flow, _is_decision)))
    return frozenset(made)


def with_operands_named(candidate: Runnable, original: Dataflow) -> Runnable | None:
    """`candidate`, where each decision reads its operands under the original's names. None if it does already.

    Else the models are pinned some nodes earlier, and a rounding in those nodes still breaks a tie otherwise.
    """
    runnable = candidate.copy()
    graph, taken = runnable.flow.graph, {name for name in (*runnable.flow.readers, *runnable.flow.maker) if name}
    old, new = ([n for n in flow.graph.node if _is_decision(n)] for flow in (original, runnable.flow))
    aliases: dict[str, str] = {}
    for node, twin in zip(old, counterparts(old, new)):
        if twin is None or twin.op_type != node.op_type:
            continue
        for position, (name, own) in enumerate(zip(node.input, twin.input)):
            lost = name in original.varying and name not in taken and own in runnable.flow.varying
            if lost and aliases.setdefault(name, own) == own:
                twin.input[position] = name
    for name, own in aliases.items():
        first = next(index for index, node in enumerate(graph.node) if name in node.input)
        graph.node.insert(first, helper.make_node("Identity", [own], [name]))
    return Runnable(runnable.model, None, runnable.watched) if aliases else None


def pinned_reference(free: Reference, names: Sequence[str], spared: Collection[str]) -> Reference:
    """The original with the floats among `names` pinned, and feeds that hold its own values of them."""
    records = free.runnable.watching({name: name for name in names}).run(free.home, free.settings, free.feeds).results
    feeds = []
    for feed, record in zip(free.feeds, records):
        if isinstance(record, Refused):
            raise CannotVerify(f"the original does not run with its inner tensors watched: {record}")
        arrays = (name for name in names if isinstance(record.get(name), np.ndarray))
        feeds.append(with_pins(feed, {name: record[name] for name in arrays if record[name].dtype.kind == "f"}))
    runnable = pinned(free.runnable, names, feeds[0], spared)
    return Reference(runnable, feeds, free.settings, free.home, {name + PINNED for name in names})


def pinned(runnable: Runnable, names: Sequence[str], feed: Values, spared: Collection[str] = ()) -> Runnable:
    """Each tensor that `feed` holds is still computed and compared, but its readers take it from the feed.

    The readers that make one of `spared` do not.
    """
    held, runnable = [name for name in names if name + PINNED in feed], runnable.copy()
    for name in held:
        kind = helper.np_dtype_to_tensor_dtype(feed[name + PINNED].dtype)
        runnable.model.proto.graph.input.append(helper.make_tensor_value_info(name + PINNED, kind, None))
        for node, position in runnable.flow.readers[name]:
            if not any(output in spared for output in node.output):
                node.input[position] = name + PINNED
    return runnable.probing(held)


def with_pins(feed: Values, tensors: Values) -> Values:
    return feed | {name + PINNED: value for name, value in tensors.items()}


def _is_quantizer(node: NodeProto) -> bool:
    """A MatMulNBits of the lowest accuracy rounds its operand to int8."""
    return node.op_type in _QUANTIZERS or any(a.name == "accuracy_level" and a.i == 4 for a in node.attribute)


def _is_decision(node: NodeProto) -> bool:
    return _is_quantizer(node) or _is_coarse(node)


def _operands(flow: Dataflow, wanted: Callable[[NodeProto], bool]) -> list[str]:
    return [name for node in flow.graph.node for name in _decided_by(node, flow, wanted)]


def _decided_by(node: NodeProto, flow: Dataflow, wanted: Callable[[NodeProto], bool]) -> list[str]:
    """A Resize only moves its data, but it rounds the sizes and places that its other operands give."""
    resizing = node.input[1:] if node.op_type in ("Resize", "Upsample") else ()
    return [name for name in (operands(node) if holds(node, wanted) else resizing) if name in flow.varying]


def _is_coarse(node: NodeProto) -> bool:
    attributes = {a.name: a for a in node.attribute}
    match node.op_type:
        case "GridSample":
            return "mode" in attributes and attributes["mode"].s == b"nearest"
        case "MaxPool":
            return any(node.output[1:])  # the place of each maximum
    return node.op_type in _STEPS or ("to" in attributes and attributes["to"].i in _WHOLE)
