"""Get the original to run: cut out what onnxruntime cannot load, and find feeds that it accepts."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import NodeProto, ValueInfoProto

from shapeopt.errors import CannotVerify
from shapeopt.runtime import cut, given, probes
from shapeopt.runtime.inputs import inputs_of
from shapeopt.runtime.rig import Rig, tensor_label
from shapeopt.runtime.search import Search, Trial
from shapeopt.runtime.session import WORKING_MEMORY, Engine, Refused
from shapeopt.runtime.settings import VerifySettings


@dataclass(frozen=True)
class Baseline:
    rig: Rig
    trials: list[Trial]
    foreign: Sequence[NodeProto]
    """The nodes that were cut out."""
    stand_ins: dict[str, ValueInfoProto]


def establish(original: Rig, engine: Engine, settings: VerifySettings) -> Baseline:
    unknown: set[str] = set()
    free = False
    while True:
        foreign = [node for node in original.flow.graph.node if cut.operator_name(node) in unknown]
        stand_ins = cut.stand_ins(original, foreign, settings.test_shapes, free=free)
        rig = cut.cut(original, foreign, foreign, stand_ins)
        try:
            return Baseline(rig, _trials(rig, original, engine, settings), foreign, stand_ins)
        except Refused as refusal:
            if (operator := cut.unknown_operator(refusal)) and operator not in unknown:
                unknown.add(operator)
            elif foreign and not operator and not free:
                free = True
            else:
                raise CannotVerify(f"the original does not run: {refusal}; {_advice(refusal, settings)}") from None


def _trials(rig: Rig, original: Rig, engine: Engine, settings: VerifySettings) -> list[Trial]:
    feeds = given.read_feeds(settings, inputs_of(original.model.proto))
    conditions = probes.conditions(rig.flow)
    watched = rig.watching({tensor_label(name): name for name in conditions})
    with watched.on_disk() as path:
        inputs = inputs_of(rig.model.proto)
        search = Search(rig.flow, inputs, settings, watched.open(path, engine, settings).run)
        given.check_settings(settings, inputs)
        trials = [search.complete(feed) for feed in feeds] or search.generate(conditions)
        del search  # its session may map the files that are about to be deleted
    return trials


def _advice(refusal: Refused, settings: VerifySettings) -> str:
    reason = str(refusal)
    if "Available memory" in reason:
        return f"a run may use {WORKING_MEMORY >> 30} GiB and twice the weights: give a smaller --test-shape"
    if cut.unknown_operator(refusal):
        return "give its library with --custom-ops"
    if "Could not find an implementation" in reason:
        return "choose a --provider that has this kernel"
    if settings.input_data:
        return "check --input-data"
    if "while running" in reason or "too large" in reason:
        return "say what it accepts with --test-shape, --input-range or --input-data"
    return "--no-verify skips this check"
