"""Run a model on the feeds that a search proposes."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import numpy as np

from shapeopt.ir.tensor import Array
from shapeopt.runtime import edits
from shapeopt.runtime.feeds import repair, structural
from shapeopt.runtime.feeds.operands import Measurer
from shapeopt.runtime.inputs import Input, summary
from shapeopt.runtime.isolation import IsolatedSession
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings

Progress = Callable[[str], None]

_HANG = 2.0  # seconds that an empty feed may take, beyond ten times the longest run
_MISJUDGED = 30.0  # seconds that a large feed may take, whose estimate was under two


class Runner:
    def __init__(self, runnable: Runnable, session: IsolatedSession, measurer: Measurer, progress: Progress) -> None:
        self.flow, self._measurer, self._session, self._progress = runnable.flow, measurer, session, progress
        self.wasted = 0.0
        """The seconds spent on measuring, and on feeds that were refused."""
        self._runs, self._longest = 0, 0.0
        self._picky: set[int] = set()  # the nodes that random operands did not suit, by index in `flow.nodes`
        self._main = {id(node) for node in self.flow.graph.node}

    def run(self, feed: Values, seconds: float = math.inf) -> Values:
        self._runs += 1
        self._progress(f"running the original (try {self._runs}: {summary(feed)})")
        start = time.monotonic()
        try:
            outputs = self._session.run(feed, seconds)
        except Refused:
            self.wasted += time.monotonic() - start
            raise
        self._longest = max(self._longest, time.monotonic() - start)
        return outputs

    def run_suited(
        self, feed: Values, free: Mapping[str, Input], rng: np.random.Generator, style: int, is_large: bool = False
    ) -> tuple[Values, Values]:
        """A generated feed and its outputs. Those of `free` that are shapes, axes or indices get values that fit."""

        def attempt(picky: set[int]) -> tuple[Values, Values]:
            suited = self._suited(feed, free, rng, style, picky)
            # Some kernels never return from an empty tensor, such as a Conv from an empty window.
            may_hang = self._longest and _has_empty(suited)
            seconds = _MISJUDGED if is_large else _HANG + 10 * self._longest if may_hang else math.inf
            return suited, self.run(suited, seconds)

        def can_suit(index: int) -> bool:
            node = self.flow.nodes[index]
            is_new = index >= 0 and index not in self._picky and id(node) in self._main
            return is_new and bool(structural.fed_operands(node, self.flow, free))

        try:
            found = attempt(self._picky)
        except Refused as refusal:
            if not can_suit(index := repair.progress(refusal, self.flow)):
                raise
            self._picky.add(index)
            return self.run_suited(feed, free, rng, style, is_large)
        if _has_empty(found[1]) and not _has_empty(found[0]):
            lenient = (i for i, node in enumerate(self.flow.nodes) if node.op_type in structural.MAY_GIVE_NOTHING)
            with suppress(Refused):
                if more := set(filter(can_suit, lenient)):
                    found = attempt(self._picky | more)
                    self._picky |= more
        return found

    def operands(
        self, index: int, feed: Values, free: Mapping[str, Input], rng: np.random.Generator
    ) -> dict[int, Array]:
        """Those of a node, by its index in `flow.nodes`, if the model gets that far. Raises Refused."""
        node, start = self.flow.nodes[index], time.monotonic()
        if id(node) not in self._main:
            raise Refused("the operands in a body cannot be measured")
        self._progress(f"running the original (fitting {summary(feed)} to its {node.op_type})")
        try:
            earlier = (each for each in self._picky if each <= index)
            return self._measurer.operands(node, self._suited(feed, free, rng, 0, earlier))
        finally:
            self.wasted += time.monotonic() - start

    def _suited(
        self, feed: Values, free: Mapping[str, Input], rng: np.random.Generator, style: int, picky: Iterable[int]
    ) -> Values:
        for node in (self.flow.nodes[index] for index in sorted(picky)):
            if fed := structural.fed_operands(node, self.flow, free):
                site = structural.FedNode(node, self._measurer.operands(node, feed), fed, rng, style)
                feed = feed | structural.suited(site, feed)
        return feed


@contextmanager
def running(
    runnable: Runnable, engine: Engine, settings: VerifySettings, progress: Progress = lambda _: None
) -> Iterator[Runner]:
    runnable = edits.with_telling_names(runnable)
    with runnable.session(engine, settings) as session, closing(Measurer(runnable, engine, settings)) as measurer:
        yield Runner(runnable, session, measurer, progress)


def _has_empty(values: Values) -> bool:
    return any(isinstance(value, np.ndarray) and not value.size for value in values.values())
