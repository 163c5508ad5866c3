"""One rounding can flip a discrete result, and all that follows. So both models decide from the original's numbers."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shapeopt.errors import CannotVerify
from shapeopt.runtime.dataflow import Dataflow, counterparts
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Refused, Values
from shapeopt.verification.probes import SELECTIONS, last_shared, operands_of
from shapeopt.verification.reference import Reference, pin_name

_QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QuantizeLinear"}
_STEPS = SELECTIONS | {
    "Bernoulli", "Binarizer", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "LinearClassifier",
    "MaxRoiPool", "Mod", "Multinomial", "RoiAlign", "Round", "Shrink", "Sign", "SVMClassifier", "ThresholdedRelu",
    "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor",
}  # fmt: skip
_WHOLE = {code for name, code in TensorProto.DataType.items() if "INT" in name}


def grounds(original: Dataflow, candidate: Dataflow) -> list[str]:
    """The last tensors that both models have before each of the original's decisions."""
    return last_shared(original, candidate, [*operands_of(original, _is_quantizer), *_coarse_operands(original)])


def coarse_grounds(original: Dataflow, candidate: Dataflow) -> list[str]:
    """Those of decisions with such large steps that a wrong operand may flip none."""
    return last_shared(original, candidate, _coarse_operands(original))


def with_operands_named(candidate: Runnable, original: Dataflow) -> Runnable | None:
    """`candidate`, where each decision reads its operands under the original's names. None if it does already.

    Else the models are pinned some nodes earlier, and a rounding in those nodes still breaks a tie otherwise.
    """
    runnable = candidate.copy()
    graph, taken = runnable.flow.graph, {name for name in (*runnable.flow.readers, *runnable.flow.maker) if name}
    old, new = ([n for n in flow.graph.node if _is_coarse(n) or _is_quantizer(n)] for flow in (original, runnable.flow))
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


def pinned_reference(free: Reference, names: Sequence[str]) -> Reference:
    """The original with the floats among `names` pinned, and feeds that hold its own values of them."""
    records = free.runnable.watching({name: name for name in names}).run(free.home, free.settings, free.feeds).results
    feeds = []
    for feed, record in zip(free.feeds, records):
        if isinstance(record, Refused):
            raise CannotVerify(f"the original does not run with its inner tensors watched: {record}")
        arrays = (name for name in names if isinstance(record.get(name), np.ndarray))
        feeds.append(with_pins(feed, {name: record[name] for name in arrays if record[name].dtype.kind == "f"}))
    return Reference(pinned(free.runnable, names, feeds[0]), feeds, free.settings, free.home, set(map(pin_name, names)))


def pinned(runnable: Runnable, names: Sequence[str], feed: Values) -> Runnable:
    """Each tensor that `feed` holds is still computed and compared, but its readers take it from the feed."""
    held, runnable = [name for name in names if pin_name(name) in feed], runnable.copy()
    for name in held:
        kind = helper.np_dtype_to_tensor_dtype(feed[pin_name(name)].dtype)
        runnable.model.proto.graph.input.append(helper.make_tensor_value_info(pin_name(name), kind, None))
        runnable.flow.redirect(name, pin_name(name))
    return runnable.probing(held)


def with_pins(feed: Values, tensors: Values) -> Values:
    return feed | {pin_name(name): value for name, value in tensors.items()}


def _is_quantizer(node: NodeProto) -> bool:
    """A MatMulNBits of the lowest accuracy rounds its operand to int8."""
    return node.op_type in _QUANTIZERS or any(a.name == "accuracy_level" and a.i == 4 for a in node.attribute)


def _coarse_operands(flow: Dataflow) -> list[str]:
    """A Resize only moves its data, but it rounds the sizes and places that its other operands give."""
    resizes = (node for node in flow.graph.node if node.op_type in ("Resize", "Upsample"))
    return [*operands_of(flow, _is_coarse), *(name for n in resizes for name in n.input[1:] if name in flow.varying)]


def _is_coarse(node: NodeProto) -> bool:
    attributes = {a.name: a for a in node.attribute}
    match node.op_type:
        case "GridSample":
            return "mode" in attributes and attributes["mode"].s == b"nearest"
        case "MaxPool":
            return any(node.output[1:])  # the place of each maximum
    return node.op_type in _STEPS or ("to" in attributes and attributes["to"].i in _WHOLE)
