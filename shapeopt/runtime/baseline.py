"""Get the original to run: cut out what onnxruntime cannot load, and find feeds that it accepts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from onnx import NodeProto, ValueInfoProto

from shapeopt.errors import CannotVerify
from shapeopt.formats.domains import operator_name
from shapeopt.formats.walk import all_nodes
from shapeopt.runtime import cut, decisions, given, prepare, probes
from shapeopt.runtime.inputs import inputs_of
from shapeopt.runtime.reference import Reference
from shapeopt.runtime.rig import Rig
from shapeopt.runtime.search import Search, Trial
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings


@dataclass(frozen=True)
class Baseline:
    rig: Rig
    engine: Engine
    settings: VerifySettings
    trials: list[Trial]
    foreign: Sequence[NodeProto]
    """The nodes that were cut out."""
    stand_ins: dict[str, ValueInfoProto]
    _references: dict[tuple[tuple[str, ...], ...], Reference] = field(default_factory=dict)

    def reference(self, inner: Sequence[str]) -> Reference:
        """The original's outputs, and the tensors `inner`."""
        if (key := (tuple(inner),)) not in self._references:
            reference = Reference(self.rig.probing(inner), [t.feed for t in self.trials], self.settings, self.engine)
            # In the search, feeds that were not kept drew random numbers too.
            if not inner and not any(map(prepare.is_random, self.rig.flow.nodes)):
                reference.known[self.engine] = [self.rig.labelled(trial.outputs) for trial in self.trials]
            self._references[key] = reference
        return self._references[key]

    def pinned_reference(self, inner: Sequence[str], held: Sequence[str]) -> Reference:
        if (key := (tuple(inner), tuple(held))) not in self._references:
            self._references[key] = decisions.pinned_reference(self.reference(inner), held)
        return self._references[key]

    @cached_property
    def blind(self) -> list[str]:
        """The outputs that could hide a fault."""
        names = (name for name in self.rig.watched.values() if name in self.trials[0].outputs)
        varying = (name for name in names if name in self.rig.flow.varying)
        return [name for name in varying if probes.is_blind([trial.outputs[name] for trial in self.trials])]

    @cached_property
    def unreached(self) -> dict[str, int]:
        """The branches of the main graph that no feed took, and how many nodes each has."""
        return {
            f"{branch.name} of {cut.describe(node)}": len(list(all_nodes(branch.g)))
            for node in _branchings(self.rig)
            for branch in node.attribute
            if all(trial.outputs[node.input[0]].all() != (branch.name == "then_branch") for trial in self.trials)
        }


def establish(original: Rig, engine: Engine, settings: VerifySettings) -> Baseline:
    """Raises CannotVerify if the original does not run, and BadInput if `settings` do not fit it."""
    feeds = given.read_feeds(settings, inputs_of(original.model.proto))
    unknown: set[str] = set()
    free = False  # whether outputs of unknown shape are searched for, or taken to be like an operand
    while True:
        foreign = [node for node in original.flow.graph.node if operator_name(node) in unknown]
        stand_ins = cut.stand_ins(original, foreign, settings.test_shapes, free=free)
        rig = cut.cut(original, foreign, foreign, stand_ins)
        try:
            return Baseline(rig, engine, settings, _trials(rig, feeds, engine, settings), foreign, stand_ins)
        except Refused as refusal:
            if (operator := cut.unknown_operator(refusal)) and operator not in unknown:
                unknown.add(operator)
            elif foreign and not operator and not free:
                free = True
            else:
                raise cannot_run(refusal, settings) from None


def cannot_run(refusal: Refused, settings: VerifySettings, model: str = "the original") -> CannotVerify:
    return CannotVerify(f"{model} does not run: {str(refusal).rstrip('.')}{_advice(refusal, settings)}")


def _trials(rig: Rig, feeds: Sequence[Values], engine: Engine, settings: VerifySettings) -> list[Trial]:
    conditions = list(dict.fromkeys(node.input[0] for node in _branchings(rig)))
    with rig.probing(conditions).session(engine, settings) as session:
        search = Search(rig.flow, settings, session.run)
        return [search.complete(feed) for feed in feeds] or search.generate(conditions)


def _branchings(rig: Rig) -> list[NodeProto]:
    return [node for node in rig.flow.graph.node if node.op_type == "If"]


def _advice(refusal: Refused, settings: VerifySettings) -> str:
    reason = str(refusal)
    if "Available memory" in reason or "too large" in reason:
        return f"; a run is limited to {settings.max_memory:g} GiB: give a smaller --test-shape, or more --max-memory"
    if cut.unknown_operator(refusal):
        return "; give its library with --custom-ops"
    if "Could not find an implementation" in reason:
        return "; choose a --provider that has this kernel"
    if "while running" not in reason:
        return ""
    if settings.input_data:
        return "; check --input-data"
    return "; say what it accepts with --test-shape, --input-range or --input-data"
