"""A model made ready to be run and watched."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from shapeopt.formats.model import Model
from shapeopt.formats.writing import save
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.digest import Digest
from shapeopt.runtime.isolation import IsolatedSession
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings

Result = Values | Refused  # of one feed


def probe_label(name: str) -> str:
    return f"tensor '{name}'"


@dataclass(frozen=True)
class Runnable:
    model: Model
    path: Path | None
    """Where this very model is on disk already."""
    watched: Mapping[str, str] = field(default_factory=dict)
    """The tensors to compare, each under a label that is the same in both models."""

    @staticmethod
    def of(model: Model, path: Path | None) -> Runnable:
        return Runnable(model, path, {f"output '{value.name}'": value.name for value in model.proto.graph.output})

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.model)

    def copy(self) -> Runnable:
        """A runnable whose proto may be edited. The weights are shared."""
        return Runnable(replace(self.model, proto=copy.deepcopy(self.model.proto)), None, self.watched)

    def watching(self, tensors: Mapping[str, str]) -> Runnable:
        outputs = {value.name for value in self.model.proto.graph.output}
        hidden = [name for name in dict.fromkeys(tensors.values()) if name not in outputs]
        runnable = self.copy() if hidden else self
        for name in hidden:
            runnable.model.proto.graph.output.add(name=name)
        return replace(runnable, watched={**tensors, **self.watched}) if tensors else self

    def probing(self, names: Sequence[str]) -> Runnable:
        return self.watching({probe_label(name): name for name in names})

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        if self.path:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            yield save.write(self.model, Path(folder, "model.onnx"))

    @contextmanager
    def session(self, engine: Engine, settings: VerifySettings) -> Iterator[IsolatedSession]:
        weight_bytes = sum(weight.nbytes for weight in self.model.weights.values())
        with self.on_disk() as path, closing(IsolatedSession(path, engine, settings, weight_bytes)) as session:
            yield session

    def labelled(self, outputs: Values) -> Values:
        return {label: outputs[name] for label, name in self.watched.items() if name in outputs}

    def run(self, engine: Engine, settings: VerifySettings, feeds: Sequence[Values]) -> Runs:
        """The result of each feed, from a session that is closed again."""
        try:
            with self.session(engine, settings) as session:
                return Runs([self._result(session, feed) for feed in feeds], session.placement)
        except Refused as refusal:
            return Runs([refusal] * len(feeds), {})

    def digests(
        self, engine: Engine, settings: VerifySettings, feed: Values, names: Sequence[str]
    ) -> dict[str, Digest]:
        with self.probing(names).session(engine, settings) as session:
            return session.digests(feed)

    def _result(self, session: IsolatedSession, feed: Values) -> Result:
        try:
            return self.labelled(session.run(feed))
        except Refused as refusal:
            return refusal


@dataclass(frozen=True)
class Runs:
    results: list[Result]
    placement: dict[str, int]
