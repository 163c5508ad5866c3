"""Find feeds that a model accepts, by running it."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shapeopt.runtime import sizes
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.hints import Hint, hint
from shapeopt.runtime.inputs import Input
from shapeopt.runtime.session import Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.sizes import Guess
from shapeopt.runtime.values import INTEGER_RANGES, STYLES, Draw

MOST_ELEMENTS = 1 << 28  # in one generated feed
_MOST_GUESSED = 1 << 24  # the same, where the sizes are ours to choose
_PATIENCE = 60  # seconds without an accepted feed
_REPAIRS = 12  # runs spent on one guess
_CHEAP = 1 << 18  # a model with fewer weight bytes and input elements is run in every style
_FAILING_NODE = re.compile(r"while running (\w+) node\. Name:'(.*?)' ")


@dataclass(frozen=True)
class Trial:
    feed: Values
    outputs: Values


class Search:
    """`run` raises Refused for a feed that the model does not accept."""

    def __init__(
        self, flow: Dataflow, inputs: Sequence[Input], settings: VerifySettings, run: Callable[[Values], Values]
    ) -> None:
        self._flow, self._settings, self._run = flow, settings, run
        self._inputs = [spec for spec in inputs if not spec.has_default]
        self._defaults = [spec for spec in inputs if spec.has_default]
        ranges = settings.input_ranges
        self._hints = {s.name: Hint(bounds=ranges[s.name]) if s.name in ranges else hint(s, flow) for s in self._inputs}
        unhinted = any(spec.dtype.kind in "iu" and self._hints[spec.name] == Hint() for spec in self._inputs)
        self._integers = INTEGER_RANGES if unhinted else INTEGER_RANGES[:1]
        self._rng = np.random.default_rng(settings.seed)
        self._trials: list[Trial] = []
        self._refusal = Refused("its inputs are too large to generate")

    def complete(self, given: Values) -> Trial:
        """The feed `given`, with whatever it lacks generated."""
        shapes = {name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)}
        self._first(sizes.tyings(self._inputs, {**self._fixed_shapes(), **shapes}), given)
        return self._trials.pop()

    def generate(self, conditions: Sequence[str]) -> list[Trial]:
        """Feeds of several sizes and styles, that make the outputs in `conditions` both true and false."""
        tyings = sizes.tyings(self._inputs, self._fixed_shapes())
        first = self._first(tyings, {})
        second = self._second(first, tyings)
        small = self._edges(first)
        if len(self._trials) == 1 and self._inputs:
            self._accepts(first, 1)
        switches = max((len(hint.switches) for hint in self._hints.values()), default=0)
        cheap = first.elements + sum(weight.nbytes for weight in self._flow.model.weights.values()) < _CHEAP
        for style in range(3 if cheap else 1, max(STYLES, switches)):
            wanted = cheap or style < switches
            if not wanted and len(self.branches(conditions)) == 2 * len(conditions):
                break
            reached = self.branches(conditions)
            accepted = any(self._accepts(guess, style) for guess in ([second, first] if cheap else [small, first]))
            if accepted and not wanted and self.branches(conditions) == reached:
                self._trials.pop()
        if self._defaults:
            self._accepts(small, 0, self._other_defaults())
        return self._trials

    def branches(self, conditions: Iterable[str]) -> set[tuple[str, bool]]:
        return {(name, bool(trial.outputs[name].all())) for name in conditions for trial in self._trials}

    def _fixed_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(shape) for name, shape in self._settings.test_shapes.items()}

    def _first(self, tyings: Sequence[sizes.Tying], given: Values) -> Guess:
        deadline, furthest = time.monotonic() + _PATIENCE, self._refusal
        styles = max(2, *(len(hint.switches) for hint in self._hints.values()), 0)
        for style in range(styles):
            tried = []
            for guess in sizes.first_guesses(tyings):
                if guess.shapes not in tried and time.monotonic() < deadline:
                    tried.append(guess.shapes)
                    if accepted := self._repaired(guess, style, given):
                        return accepted
                    furthest = max(furthest, self._refusal, key=self._progress)
        raise furthest

    def _second(self, first: Guess, tyings: Sequence[sizes.Tying]) -> Guess:
        """Other sizes, with as few of them tied as the model allows."""
        if not first.tying.extents:  # a third batch of large rows would cost much, and show little
            return first
        loosest = max(tyings, key=lambda tying: len(tying.extents))
        options = [loosest] if len(first.tying.extents) < len(loosest.extents) <= 4 else []
        for tying in (*options, first.tying):
            guess = sizes.second_guess(tying, first.unit)
            if tying is first.tying and (accepted := self._repaired(guess, 1, {})):
                return accepted
            if tying is not first.tying:
                self._accepts(guess, 2)
        return first

    def _edges(self, first: Guess) -> Guess:
        """Set each size to 1 and to 0. Returns the cheapest ordinary guess."""
        batch, small = first.tying.batch, first
        if batch and first.sizes[batch] != 1:
            single = first.with_sizes({batch: 1})
            small = single if self._accepts(single, 2 if first.tying.extents else 1) else first
        for size in (1, 0):
            for group in first.tying.extents[:4]:
                self._accepts(small.with_sizes({group: size}), 2)
        if batch:
            self._accepts(first.with_sizes({batch: 0}), 2)
        return small

    def _repaired(self, guess: Guess, style: int, given: Values) -> Guess | None:
        """`guess`, or an accepted change of it that onnxruntime's complaints lead to."""
        if self._accepts(guess, style, given):
            return guess
        refusal = self._refusal
        changes = self._repairs(guess, refusal)
        for _ in range(_REPAIRS):
            if (changed := next(changes, None)) is None:
                break
            if self._accepts(changed, style, given):
                return changed
            if self._progress(self._refusal) > self._progress(refusal):
                refusal = self._refusal
                changes = self._repairs(changed, refusal)
        self._refusal = refusal
        return None

    def _repairs(self, guess: Guess, refusal: Refused) -> Iterator[Guess]:
        """Replace one size by a number from the complaint, or by a size of the failing node's weights."""
        reason = str(refusal).rpartition("' ")[2]
        numbers = [int(number) for number in re.findall(r"(?<![\w.-])\d+(?![\w])", reason)]
        if (index := self._progress(refusal)) >= 0:
            weights = filter(None, map(self._flow.constant, self._flow.nodes[index].input))
            numbers += (size for weight in weights if weight.dtype.kind == "f" for size in weight.shape)
        numbers += guess.sizes.values()
        groups = sorted(reversed(list(guess.sizes)), key=lambda group: numbers.index(guess.sizes[group]))
        for number in dict.fromkeys(number for number in numbers if number > 1):
            yield from (guess.with_sizes({group: number}) for group in groups if guess.sizes[group] != number)
        if guess.tying.batch:
            yield guess.with_sizes({guess.tying.batch: 1})

    def _progress(self, refusal: Refused) -> int:
        """The index of the node that failed, or -1."""
        if not (found := _FAILING_NODE.findall(str(refusal))):
            return -1
        return next((i for i, node in enumerate(self._flow.nodes) if (node.op_type, node.name) == found[-1]), -1)

    def _accepts(self, guess: Guess, style: int, given: Mapping[str, object] = {}) -> bool:
        """Run one feed, and keep it if the model takes it."""
        shapes = guess.shapes
        if guess.elements > (_MOST_GUESSED if guess.tying.extents else MOST_ELEMENTS):
            return False
        length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
        for integers in self._integers:
            draw = Draw(
                self._rng, style, integers, guess.sizes[guess.tying.extents[0]] if guess.tying.extents else length
            )
            missing = (spec for spec in self._inputs if spec.name not in given)
            feed = {s.name: draw.value(s, self._hints[s.name], shapes[s.name]) for s in missing} | dict(given)
            try:
                self._trials.append(Trial(feed, self._run(feed)))
            except Refused as refusal:
                self._refusal = refusal
            else:
                return True
        return False

    def _other_defaults(self) -> Values:
        """An input with a default is no constant, so one feed gives it other values."""
        defaults = {spec.name: self._flow.model.tensor(self._flow.initializers[spec.name]) for spec in self._defaults}
        return {
            name: np.asarray(tensor.array() * self._rng.uniform(0.5, 1.5, tensor.shape), tensor.dtype)
            for name, tensor in defaults.items()
            if tensor.dtype.kind == "f"
        }
