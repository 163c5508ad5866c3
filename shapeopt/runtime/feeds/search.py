"""Find feeds that a model accepts, by running it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shapeopt.formats.profile import BATCH, LENGTH, size_profile
from shapeopt.runtime.feeds import delicate, fit, given, repair, sizes
from shapeopt.runtime.feeds.conditions import taken
from shapeopt.runtime.feeds.decoders import Decoder
from shapeopt.runtime.feeds.hints import Hint, as_read, hint
from shapeopt.runtime.feeds.large import LargeFeeds
from shapeopt.runtime.feeds.runner import Runner
from shapeopt.runtime.feeds.sizes import Guess, Tying
from shapeopt.runtime.feeds.values import INTEGER_RANGES, STYLES, TINY, Draw
from shapeopt.runtime.inputs import Input, Shape, inputs_of
from shapeopt.runtime.isolation import TimedOut
from shapeopt.runtime.session import Refused, Values
from shapeopt.runtime.settings import VerifySettings

_PATIENCE = 30  # seconds of refused runs before the first feed, and as many after it
_REPAIRS = 24  # runs spent on one guess
_MOST_GUESSED = 1 << 22  # elements in a feed whose sizes are ours to choose
_MOST_REPAIRED = 1 << 20
_MOST_FITTED = 1 << 24  # where the model leaves no choice
_CHEAP = 1 << 18  # a model with fewer weight bytes and input elements is run in every style
_LIGHT = 1 << 20  # weight bytes of a model that is also run on flat and on long inputs
_LONG = 2048  # a sum of this many terms is still accurate, and one of its square is not
_MOST_COMBINED = 32  # settings of the switches
_MOST_EDGES = 4  # sizes that are each set to 1 and to 0


@dataclass(frozen=True)
class Attempt:
    feed: Values
    outputs: Values
    delicate: bool = False
    """Its values were aimed at the model's constants, so they do not show how the model usually behaves."""

    @property
    def nbytes(self) -> int:
        return sum(v.nbytes for v in (*self.feed.values(), *self.outputs.values()) if isinstance(v, np.ndarray))


class FeedSearch:
    """A search that finds no feed raises Refused, for the feed that got furthest."""

    def __init__(self, runner: Runner, settings: VerifySettings) -> None:
        flow = runner.flow
        inputs = inputs_of(flow.model.proto)
        given.check_shapes_and_ranges(settings, inputs)
        self._flow, self._runner, self._rng = flow, runner, np.random.default_rng(settings.seed)
        self._inputs = [as_read(spec, flow) for spec in inputs if not spec.has_default]
        self._decoder = Decoder(self._inputs, flow)
        self._defaults = [spec.name for spec in inputs if spec.has_default]
        self._fixed = {name: tuple(shape) for name, shape in settings.test_shapes.items()}
        ranges = settings.input_ranges
        self._hints = {s.name: Hint(bounds=ranges[s.name]) if s.name in ranges else hint(s, flow) for s in self._inputs}
        unhinted = any(spec.dtype.kind in "iu" and self._hints[spec.name] == Hint() for spec in self._inputs)
        self._integers = (*INTEGER_RANGES, (0, 0)) if unhinted else INTEGER_RANGES[:1]
        self._switches = max((len(hint.switches) for hint in self._hints.values()), default=0)
        self._room = settings.max_memory * 2**30 / 4  # for all feeds and outputs: comparing makes copies of them
        self._ranged, self._deadline = set(ranges), 0.0
        self._trials: list[Attempt] = []
        self._refusal = Refused("its inputs are too large to generate")

    def complete(self, feed: Values) -> Attempt:
        """`feed`, with whatever it lacks generated."""
        if all(spec.name in feed for spec in self._inputs):
            return Attempt(feed, self._runner.run(feed))
        self._first(self._tyings({name: v.shape for name, v in feed.items() if isinstance(v, np.ndarray)}), feed)
        return self._trials.pop()

    def typical(self) -> Attempt:
        """One feed to time: at the size profile, or else at the nearest sizes that the model accepts."""
        profile = size_profile(self._flow.model.proto.graph, self._fixed)
        for tying in self._tyings({}):
            groups = [group for group in (tying.batch, *tying.extents) if group]
            wanted = {(name, axis): profile[name][axis] for name, axis in groups if name in profile}
            if len(wanted) == len(groups) and self._accepts(Guess(tying, wanted, is_forced=True), 0):
                return self._trials[-1]
        first = self._first(self._tyings({}), {})
        self._repaired(sizes.larger_guess(first.tying, first.unit, least=LENGTH, batch=BATCH), 0, {})
        return self._trials[-1]

    def generate(self, conditions: Sequence[str]) -> list[Attempt]:
        """Feeds of several sizes and styles, which try to make each output in `conditions` both true and false."""
        tyings = self._tyings({})
        first = self._first(tyings, {})
        weight_bytes = sum(weight.nbytes for weight in self._flow.model.weights.values())
        reads_tokens = bool(first.tying.tokens) or any(
            spec.dtype.kind == "i" and self._hints[spec.name].bounds for spec in self._inputs
        )
        large = LargeFeeds(self._flow, weight_bytes < _LIGHT, reads_tokens)
        larger = self._larger(first, tyings, large)
        small = self._single_row(first)
        self._set_each_extent(small, 1)
        if first.tying.tokens:
            self._prefill_and_step(first)
        if len(self._trials) == 1 and self._inputs:  # one feed cannot tell whether an output is constant
            self._accepts(first, 1)
        cheap = first.elements + weight_bytes < _CHEAP
        for style in range(1 if self._switches or not cheap else 3, max(STYLES, self._switches)):
            reached = self._branches(conditions)
            wanted = bool(self._switches or (cheap and self._inputs))
            if not wanted and len(reached) == 2 * len(conditions):
                break
            accepted = any(self._accepts(guess, style) for guess in (larger if cheap else small, first))
            if accepted and not wanted and self._branches(conditions) == reached:
                self._trials.pop()
        self._combine_switches(small, conditions)
        if not cheap and weight_bytes < _CHEAP:
            self._accepts(small, TINY)
        with suppress(TimedOut):  # the estimate was far too low
            large.feed(small, larger, partial(self._accepts, most_bytes=large.most_bytes))
        ordinary = len(self._trials)
        self._try_delicate_values(larger if cheap else small, light=weight_bytes < _LIGHT)
        self._trials[ordinary:] = (replace(trial, delicate=True) for trial in self._trials[ordinary:])
        if self._defaults:
            self._accepts(small, 0, self._other_defaults())
        self._set_each_extent(small, 0)  # last, since kernels mistreat empty tensors most
        if first.tying.batch:
            self._accepts(first.with_rows(0), 2)
        return self._trials

    def _tyings(self, shapes: Mapping[str, Shape]) -> list[Tying]:
        fixed = {**self._fixed, **shapes}
        return [*self._decoder.tyings(fixed), *sizes.tyings(self._inputs, fixed)]

    def _branches(self, conditions: Iterable[str]) -> set[tuple[str, bool]]:
        return taken(conditions, [trial.outputs for trial in self._trials])

    def _try_delicate_values(self, guess: Guess, light: bool) -> None:
        """Each feed differs from an ordinary one in the inputs whose values are ours to choose."""
        numbers = (spec for spec in self._inputs if spec.container == "tensor" and spec.dtype.kind in "fiub")
        free = [spec.name for spec in numbers if self._hints[spec.name] == Hint()]
        if not free:
            return
        usual = self._drawn(guess, 0, self._integers[0], {})
        feeds = delicate.around_centres(self._flow, usual, free, self._rng)
        for values in itertools.chain(feeds, delicate.flat(self._flow, usual, free, self._rng) if light else ()):
            if values:
                self._accepts(guess, 0, values)
        if delicate.sums_a_sum(self._flow):
            longer = (self._lengthened(guess, size) for size in (_LONG, _LONG // 2, _LONG // 4, _LONG // 16))
            for each in (*(each for each in longer if light and each.elements <= _MOST_GUESSED), guess):
                if self._accepts(each, 0, delicate.bright({name: usual[name] for name in free}, each.shapes)):
                    break

    def _lengthened(self, guess: Guess, size: int) -> Guess:
        return guess.with_rows(1).with_sizes(
            dict.fromkeys(guess.tying.extents, size // guess.unit * guess.unit or size)
        )

    def _combine_switches(self, guess: Guess, conditions: Sequence[str]) -> None:
        """Styles turn all switches together, but a nested branch may need one on and another off."""
        specs = [spec for spec in self._inputs if self._hints[spec.name].switches]
        settings = itertools.product(*(self._hints[spec.name].switches for spec in specs))
        for values in itertools.islice(settings, _MOST_COMBINED if len(specs) > 1 else 0):
            if len(reached := self._branches(conditions)) == 2 * len(conditions):
                return
            fixed = {s.name: np.full(guess.shapes[s.name], value, s.dtype) for s, value in zip(specs, values)}
            if self._accepts(guess, 0, fixed) and self._branches(conditions) == reached:
                self._trials.pop()

    def _first(self, tyings: Sequence[Tying], fixed: Values) -> Guess:
        """All plain guesses come before any repair, which may settle for sizes so small that they test little."""
        guesses, refused = sizes.first_guesses(tyings), list[tuple[Guess, Refused]]()
        self._deadline = self._runner.wasted + _PATIENCE

        def attempts(style: int) -> Iterator[tuple[Guess, Guess | None]]:
            for tying in (tying for tying in tyings if tying.tokens):
                yield sizes.small_guess(tying), self._decoding(tying, style, fixed)
            yield from ((guess, self._repaired(guess, style, fixed, 0)) for guess in guesses)
            ranked = sorted(refused[-len(guesses) :], key=lambda pair: -self._progress(pair[1]))
            for guess, refusal in filter(None, (next((p for p in ranked if p[0].tying is t), None) for t in tyings)):
                yield guess, self._fitted(guess, style, fixed)
                if guess.tying.batch:
                    yield guess, self._fitted(guess.with_rows(1), style, fixed)
                alike = repair.like_neighbours(guess, refusal, self._flow)
                yield from ((each, self._repaired(each, style, fixed)) for each in alike)
            yield from ((g, self._repaired(g, style, fixed)) for g in guesses if g.elements <= _MOST_REPAIRED)

        for guess, accepted in itertools.chain.from_iterable(map(attempts, range(max(2, self._switches)))):
            if accepted:
                self._deadline = self._runner.wasted + _PATIENCE
                return accepted
            refused.append((guess, self._refusal))
            if not self._is_patient:
                break
        raise max((refusal for _, refusal in refused), key=self._progress)

    def _decoding(self, tying: Tying, style: int, fixed: Values) -> Guess | None:
        """A guess with a filled cache. If its reader refuses, no other unit would help, so it is fitted at once."""
        guesses = sizes.small_guess(tying).eased()
        if accepted := next((guess for guess in guesses if self._accepts(guess, style, fixed)), None):
            return accepted
        guess, refusal = guesses[-1], self._refusal
        if (index := self._progress(refusal)) < 0 or not self._decoder.reads_cache(self._flow.nodes[index]):
            return None
        heads = self._decoder.head_axes(tying)
        for changed in filter(
            None, (self._fit(guess, index, style, fixed), *repair.repairs(guess, refusal, self._flow))
        ):
            held = {group: size for group, size in changed.sizes.items() if size != guess.sizes[group]}
            if not (held and held.keys() <= heads and self._is_patient):
                continue
            if is_accepted := self._accepts(changed, style, fixed):
                self._trials.pop()
            if is_accepted or self._progress(self._refusal) > index:
                return self._decoding(tying.holding(held), style, fixed)
        return None

    def _prefill_and_step(self, first: Guess) -> None:
        """With several rows if it may be, and with each setting of a switch such as `use_cache_branch`."""
        for guess in (first.with_tokens(new=1), first.with_tokens(cached=0)):
            for style in range(max(self._switches, 1)) if guess != first else ():
                any(self._accepts(each, style) for each in (guess.with_rows(2), guess.with_rows(1)))

    @property
    def _is_patient(self) -> bool:
        return self._runner.wasted < self._deadline

    def _fitted(self, guess: Guess, style: int, fixed: Values) -> Guess | None:
        """`guess`, changed to fit one node after the other that refuses it."""
        for _ in range(_REPAIRS):
            if self._accepts(guess, style, fixed):
                return guess
            if (index := self._progress(self._refusal)) < 0 or not guess.sizes:
                break
            if not (changed := self._fit(guess, index, style, fixed)):
                break
            guess = replace(changed, is_forced=True)
        return None

    def _fit(self, guess: Guess, index: int, style: int, fixed: Values) -> Guess | None:
        def measure(at: Guess) -> Mapping[int, Any]:
            if at.elements > min(self._room / 4, _MOST_FITTED) or not self._is_patient:
                raise Refused("its inputs are too large to generate")
            feed = self._drawn(at, style, INTEGER_RANGES[-1], fixed)
            return self._runner.operands(index, feed, self._free(fixed), self._rng)

        return fit.fitted(guess, self._flow.nodes[index], measure)

    def _larger(self, first: Guess, tyings: Sequence[Tying], large: LargeFeeds) -> Guess:
        """Other sizes, also with fewer of them tied. A third large row alone would cost much and show little."""
        if not first.tying.extents:
            return first
        wanted = large.thinned(sizes.larger_guess(first.tying, first.unit, least=16, batch=3))
        eased = (guess for guess in wanted.eased() if first.tying.tokens and self._accepts(guess, 1))
        larger = next(eased, None) or self._repaired(wanted, 1, {})
        if larger is None:  # `first` may have passed only because a size of 1 was broadcast
            coarser = (guess for guess in sizes.first_guesses([first.tying]) if guess.elements > first.elements)
            larger = next((guess for guess in coarser if self._is_patient and self._accepts(guess, 1)), None)
        loosest = max(tyings, key=lambda tying: len(tying.extents))
        if len(first.tying.extents) < len(loosest.extents) <= _MOST_EDGES and not first.tying.tokens:
            self._accepts(sizes.larger_guess(loosest, first.unit, least=4, batch=3), 2)
        return larger or first

    def _single_row(self, first: Guess) -> Guess:
        """`first` with a batch of 1, if that is accepted: the cheapest guess that is still ordinary."""
        if (single := first.with_rows(1)) == first:
            return first
        return single if self._accepts(single, 2 if first.tying.extents else 1) else first

    def _set_each_extent(self, guess: Guess, size: int) -> None:
        for group in guess.tying.extents[:_MOST_EDGES]:
            self._accepts(guess.with_sizes({group: size}), 2)

    def _repaired(self, guess: Guess, style: int, fixed: Values, repairs: int = _REPAIRS) -> Guess | None:
        """`guess` if it is accepted, or else a change of it. A change that gets further is changed again."""
        if self._accepts(guess, style, fixed):
            return guess
        refusal = self._refusal
        changes = repair.repairs(guess, refusal, self._flow)
        while repairs and self._is_patient and (changed := next(changes, None)):
            repairs -= 1
            if self._accepts(changed, style, fixed):
                return changed
            if self._progress(self._refusal) > self._progress(refusal):
                refusal = self._refusal
                changes = repair.repairs(changed, refusal, self._flow)
        self._refusal = refusal
        return None

    def _progress(self, refusal: Refused) -> int:
        return repair.progress(refusal, self._flow)

    def _accepts(self, guess: Guess, style: int, fixed: Mapping[str, Any] = {}, most_bytes: float = math.inf) -> bool:
        """Run one feed, and keep it if the model takes it. Only a large one has `most_bytes`, with its outputs."""
        room = min(self._room - sum(trial.nbytes for trial in self._trials), most_bytes)
        if guess.elements > min(room / 4, _MOST_GUESSED if guess.tying.extents and not guess.is_forced else room):
            return False
        for integers in self._integers:
            feed = self._drawn(guess, style, integers, fixed)
            try:
                trial = Attempt(
                    *self._runner.run_suited(feed, self._free(fixed), self._rng, style, most_bytes < math.inf)
                )
            except Refused as refusal:
                self._refusal = refusal
                continue
            if trial.nbytes > room:
                self._refusal = Refused("its outputs are too large to compare")
                return False
            self._trials.append(trial)
            return True
        return False

    def _drawn(self, guess: Guess, style: int, integers: tuple[int, int], fixed: Mapping[str, Any]) -> Values:
        draw, shapes = Draw(self._rng, style, integers, guess.length, guess.cached), guess.shapes
        missing = (spec for spec in self._inputs if spec.name not in fixed)
        return {s.name: draw.value(s, self._hints[s.name], shapes[s.name]) for s in missing} | dict(fixed)

    def _free(self, fixed: Mapping[str, Any]) -> dict[str, Input]:
        """The inputs whose values are ours to choose."""
        return {spec.name: spec for spec in self._inputs if spec.name not in fixed and spec.name not in self._ranged}

    def _other_defaults(self) -> Values:
        """An input with a default is no constant, so one feed gives it other values."""
        defaults = {name: self._flow.model.tensor(self._flow.initializers[name]) for name in self._defaults}
        return {
            name: np.asarray(tensor.array() * self._rng.uniform(0.5, 1.5, tensor.shape), tensor.dtype)
            for name, tensor in defaults.items()
            if tensor.dtype.kind == "f"
        }
