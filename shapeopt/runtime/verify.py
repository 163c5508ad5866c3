"""Does a candidate compute what the original does? Nothing here relies on how the candidate was made."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.runtime import baseline, cut, prepare, probes, providers
from shapeopt.runtime.compare import Difference
from shapeopt.runtime.inputs import declared, inputs_of, type_name
from shapeopt.runtime.reference import Reference, shapes_of
from shapeopt.runtime.rig import Rig, tensor_label
from shapeopt.runtime.session import Engine, Refused
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.tolerance import Tolerances
from shapeopt.runtime.verification import Coverage, Verification


class Verifier:
    """Keeps the feeds and the original's results, so that a further `check` runs only the candidate."""

    def __init__(
        self,
        original: Model,
        settings: VerifySettings,
        original_path: Path | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._original, self._settings, self._progress = Rig.of(original, original_path), settings, progress
        self._providers = list(dict.fromkeys(map(providers.find, settings.providers or ["cpu"])))
        self._home = Engine(self._providers[0])
        self._references: dict[tuple[tuple[str, ...], tuple[str, ...]], Reference] = {}

    def check(self, candidate: Model, path: Path | None = None) -> Verification:
        """`path`, if given, holds the candidate already. Raises CannotVerify or BadInput."""
        if change := _interface_change(self._original.model.proto, candidate.proto):
            return Verification(mismatch=change)
        base = self._baseline
        rig = self._prepared(Rig.of(candidate, path))
        try:
            rig = cut.cut(rig, cut.twins(base.foreign, rig), base.foreign, base.stand_ins)
        except cut.Changed as change:
            return Verification(mismatch=str(change))
        inner = probes.inner_tensors(base.rig.flow, rig.flow, self._blind)
        decisions = probes.shared_decisions(base.rig.flow, rig.flow)
        notes, placement, largest = self._notes(inner), {}, Difference()
        for engine in (Engine(provider, on) for provider in self._providers for on in (False, True)):
            self._progress(f"running the result ({engine})")
            watched = [] if engine.optimized else inner  # watching a tensor would stop the runtime from fusing it
            reference = self._reference(watched, [])
            runs = _probed(rig, watched).run(engine, self._settings, reference.feeds)
            if not engine.optimized:
                runs.require(engine.provider)
                placement[providers.short_name(engine.provider)] = runs.placement
            can_pin = decisions and not any(isinstance(result, Refused) for result in runs.results)
            difference = reference.judge(runs.results, engine, allow_noise=not can_pin)
            if difference.fault and can_pin:
                difference = self._with_decisions_pinned(_probed(rig, watched), watched, decisions, engine)
                notes.append(f"a rounding changed a discrete result, so {len(decisions)} of these were held fixed")
            if difference.fault:
                largest = Difference(difference.fault, largest.error)
                break
            largest = Difference(error=max(largest.error, difference.error))
        feeds = [shapes_of(trial.feed) for trial in base.trials]
        return Verification(
            largest.fault, feeds, largest.error, placement, self._coverage(inner), [*dict.fromkeys(notes)]
        )

    def _prepared(self, rig: Rig) -> Rig:
        rig = prepare.with_numpy_types(prepare.seeded(rig, self._original))
        return prepare.with_distinct_names(rig) if prepare.repeats_names(self._original) else rig

    @cached_property
    def _baseline(self) -> baseline.Baseline:
        self._progress("running the original")
        return baseline.establish(self._prepared(self._original), self._home, self._settings)

    @cached_property
    def _blind(self) -> list[str]:
        base = self._baseline
        names = (name for name in base.rig.watched.values() if name in base.trials[0].outputs)
        varying = (name for name in names if name in base.rig.flow.varying)
        return [name for name in varying if probes.is_blind([trial.outputs[name] for trial in base.trials])]

    def _reference(self, inner: Sequence[str], pinned: Sequence[NodeProto]) -> Reference:
        key = tuple(inner), tuple(node.output[0] for node in pinned)
        if key not in self._references:
            base = self._baseline
            reference = Reference(_probed(base.rig, inner), [t.feed for t in base.trials], self._settings, self._home)
            if not inner and not any(map(prepare.is_random, base.rig.flow.nodes)):  # refused feeds drew numbers too
                reference.known[self._home] = [base.rig.labelled(trial.outputs) for trial in base.trials]
            self._references[key] = reference
        return self._references[key]

    def _with_decisions_pinned(
        self, rig: Rig, inner: Sequence[str], decisions: Sequence[NodeProto], engine: Engine
    ) -> Difference:
        """Feed both models the original's decisions, and compare what each would have decided from."""
        base = self._baseline
        key = tuple(inner), tuple(node.output[0] for node in decisions)
        if key not in self._references:
            feeds = [trial.feed for trial in base.trials]
            recorder = base.rig.watching({name: name for node in decisions for name in node.output})
            records = recorder.run(self._home, self._settings, feeds).results
            names = [name for node in decisions for name in node.output]
            feeds = [
                feed | {name: record[name] for name in names if name in record}
                for feed, record in zip(feeds, records)
                if not isinstance(record, Refused)
            ]
            original = _pinned(_probed(base.rig, inner), decisions, feeds[0])
            self._references[key] = Reference(original, feeds, self._settings, self._home)
        reference = self._references[key]
        runs = _pinned(rig, decisions, reference.feeds[0]).run(engine, self._settings, reference.feeds)
        return reference.judge(runs.results, engine, allow_noise=True)

    def _coverage(self, inner: Sequence[str]) -> Coverage:
        base, nodes = self._baseline, len(self._original.flow.nodes)
        skipped = len(base.foreign) + sum(count for _, count in self._unreached)
        return Coverage(nodes, nodes - skipped, sorted(set(map(cut.operator_name, base.foreign))), len(inner))

    @cached_property
    def _unreached(self) -> list[tuple[str, int]]:
        base = self._baseline
        return [
            (f"{branch.name} of {cut.describe(node)}", len(list(all_nodes(branch.g))))
            for node in base.rig.flow.graph.node
            if node.op_type == "If"
            for branch in node.attribute
            if all(trial.outputs[node.input[0]].all() != (branch.name == "then_branch") for trial in base.trials)
        ]

    def _notes(self, inner: Sequence[str]) -> list[str]:
        notes = []
        if self._unreached:
            more = f" and {len(self._unreached) - 1} more" * (len(self._unreached) > 1)
            notes.append(f"no feed reached the {self._unreached[0][0]}{more}")
        if self._providers == [providers.CPU] and Tolerances(self._original.flow, self._settings).narrow:
            notes.append("float16 was checked on the CPU only, which often computes it wider and so hides an overflow")
        return notes


def _probed(rig: Rig, inner: Sequence[str]) -> Rig:
    return rig.watching({tensor_label(name): name for name in inner})


def _pinned(rig: Rig, decisions: Sequence[NodeProto], feed: dict[str, np.ndarray]) -> Rig:
    decisions = [node for node in decisions if all(name in feed for name in node.output)]
    fed = {
        name: helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(feed[name].dtype), None)
        for node in decisions
        for name in node.output
    }
    return cut.cut(rig, decisions, decisions, fed)


def _interface_change(original: ModelProto, candidate: ModelProto) -> str:
    for side, old, new in (
        ("input", inputs_of(original), inputs_of(candidate)),
        ("output", *([declared(value) for value in model.graph.output] for model in (original, candidate))),
    ):
        before, after = ([spec.name for spec in specs] for specs in (old, new))
        if before != after:
            gone, added = set(before) - set(after), set(after) - set(before)
            return (
                f"{side} '{min(gone)}' is gone"
                if gone
                else f"{side} '{min(added)}' is new"
                if added
                else f"the {side}s are in another order"
            )
        for a, b in zip(old, new):
            if side == "input" and (a.dtype, a.container) != (b.dtype, b.container):
                return f"{side} '{a.name}' is {b}, not {a}"
    return ""
