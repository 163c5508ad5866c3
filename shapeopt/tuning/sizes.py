"""The sizes to time at: those of the size profile, unless its guesses make a run too slow, or miss a decoder's step."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.model import Model
from shapeopt.formats.profile import Profile, size_profile
from shapeopt.pipeline.configure import lift_model
from shapeopt.rewrite.cost import cost
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.runtime.feeds.sizes import Axis
from shapeopt.runtime.inputs import Input, inputs_of
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.timing import timed_feed

_COST_PER_SECOND = 1e10  # roughly, on two cores
_RUNS = 40  # that tuning needs
_LONGEST_BENCH_RUN = 1.5  # seconds. A benchmark needs about 30 runs of each model
_LEAST_SIZE = 16


def tuning_feed(
    runnable: Runnable,
    options: RewriteOptions,
    engine: Engine,
    settings: VerifySettings,
    seconds: float,
    progress: Callable[[str], None],
) -> Values:
    if better := tuning_shapes(runnable.model, options, seconds / _RUNS * _COST_PER_SECOND, progress):
        with suppress(Refused):
            return timed_feed(runnable, engine, replace(settings, test_shapes=better), progress)
    return timed_feed(runnable, engine, settings, progress)


def bench_shapes(model: Model, options: RewriteOptions) -> Mapping[str, Sequence[int]]:
    return tuning_shapes(model, options, _LONGEST_BENCH_RUN * _COST_PER_SECOND)


def guessed_axes(model: Model, test_shapes: Mapping[str, Sequence[int]]) -> list[Axis]:
    """The free axes of the inputs that `test_shapes` has no size for, by the input's name or the axis's."""
    inputs = [spec for spec in inputs_of(model.proto) if not spec.has_default]
    given = {size for spec in inputs if spec.name in test_shapes for size in spec.dims or ()} - {""}
    return [
        (spec.name, axis)
        for spec in inputs
        for axis, size in enumerate(spec.dims or ())
        if isinstance(size, str) and size not in given and spec.name not in test_shapes
    ]


def tuning_shapes(
    model: Model,
    options: RewriteOptions,
    most_cost: float,
    progress: Callable[[str], None] = lambda _: None,
) -> Mapping[str, Sequence[int]]:
    """Better guesses at the sizes that the user has not given. Empty if those of the profile will do."""
    inputs = [spec for spec in inputs_of(model.proto) if not spec.has_default]
    guessed = set(guessed_axes(model, options.test_shapes))
    everything = size_profile(model.proto.graph, options.test_shapes)
    shapes = profile = {spec.name: everything[spec.name] for spec in inputs if spec.name in everything}
    if step := _decode_step(inputs, profile, guessed):
        return {**options.test_shapes, **step}
    while (halved := _halved(shapes, guessed)) != shapes:
        if _cost(model, replace(options, test_shapes=shapes)) <= most_cost:
            break
        progress("trying smaller sizes")
        shapes = halved
    return {} if shapes is profile else {**options.test_shapes, **shapes}


def _decode_step(inputs: Sequence[Input], profile: Profile, guessed: set[Axis]) -> Profile:
    """A decoder that takes a cache nearly always gets one new token, and a mask for that and the cached ones."""
    caches = (name for name, shape in profile.items() if len(shape) > 2 and re.search("past|cache", name))
    past = next((profile[name][-2] for name in caches), None)
    rows = (spec for spec in inputs if (spec.name, 1) in guessed and "encoder" not in spec.name)
    tokens = [spec.name for spec in rows if len(profile[spec.name]) == 2 or spec.name == "inputs_embeds"]
    if past is None or all("mask" in name for name in tokens):
        return {}
    return {name: (profile[name][0], 1 + past * ("mask" in name), *profile[name][2:]) for name in tokens}


def _halved(shapes: Profile, guessed: set[Axis]) -> Profile:
    def half(name: str, axis: int, size: int) -> int:
        return size // 2 if (name, axis) in guessed and size >= 2 * _LEAST_SIZE else size

    return {name: tuple(half(name, *each) for each in enumerate(shape)) for name, shape in shapes.items()}


def _cost(model: Model, options: RewriteOptions) -> int:
    lifted, _ = lift_model(inline_functions(model), options)
    return sum(cost(u) for graph in lifted.nested() for u in graph.order)
