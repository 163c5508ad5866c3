"""A model made ready to be run and watched."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from shapeopt.errors import CannotVerify
from shapeopt.formats import save
from shapeopt.formats.model import Model
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.providers import short_name
from shapeopt.runtime.session import Engine, Refused, Session, Values, bounded_options
from shapeopt.runtime.settings import VerifySettings

Result = Values | Refused  # of one feed


@dataclass(frozen=True)
class Rig:
    model: Model
    path: Path | None
    """Where this very model is on disk already."""
    watched: Mapping[str, str] = field(default_factory=dict)
    """The tensors to compare, each under a label that is the same in both models."""

    @staticmethod
    def of(model: Model, path: Path | None) -> Rig:
        return Rig(model, path, {output_label(value.name): value.name for value in model.proto.graph.output})

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.model)

    def copy(self) -> Rig:
        """A rig whose proto may be edited. The weights are shared."""
        return Rig(Model(copy.deepcopy(self.model.proto), self.model.weights), None, self.watched)

    def watching(self, tensors: Mapping[str, str]) -> Rig:
        outputs = {value.name for value in self.model.proto.graph.output}
        hidden = [name for name in dict.fromkeys(tensors.values()) if name not in outputs]
        rig = self.copy() if hidden else self
        for name in hidden:
            rig.model.proto.graph.output.add(name=name)
        return replace(rig, watched={**tensors, **self.watched}) if tensors else self

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        if self.path:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder, save.stage(self.model, Path(folder, "model.onnx")) as staged:
            yield staged.path

    def open(self, path: Path, engine: Engine, settings: VerifySettings) -> Session:
        options = bounded_options(sum(weight.nbytes for weight in self.model.weights.values()))
        if not engine.optimized:  # packing copies every weight, and pays only over many runs
            options.add_session_config_entry("session.disable_prepacking", "1")
        return Session(path, engine, settings, options)

    def labelled(self, outputs: Values) -> Values:
        return {label: outputs[name] for label, name in self.watched.items() if name in outputs}

    def run(self, engine: Engine, settings: VerifySettings, feeds: Sequence[Values]) -> Runs:
        """The result of each feed, from a session that is closed again."""
        with self.on_disk() as path:
            try:
                session = self.open(path, engine, settings)
            except Refused as refusal:
                return Runs([Refused(str(refusal))] * len(feeds), {})
            runs = Runs([self._result(session, feed) for feed in feeds], session.placement())
            del session  # it may map the files that are about to be deleted
        return runs

    def _result(self, session: Session, feed: Values) -> Result:
        try:
            return self.labelled(session.run(feed))
        except Refused as refusal:
            return Refused(str(refusal))  # without the traceback, which would keep the session alive


@dataclass(frozen=True)
class Runs:
    results: list[Result]
    placement: dict[str, int]

    def require(self, provider: str) -> None:
        if self.placement and not self.placement.get(short_name(provider)):
            raise CannotVerify(f"{provider} ran none of the model's nodes: onnxruntime fell back to the CPU")


def output_label(name: str) -> str:
    return f"output '{name}'"


def tensor_label(name: str) -> str:
    return f"tensor '{name}'"
