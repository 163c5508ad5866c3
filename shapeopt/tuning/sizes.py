"""The feed to tune on: at the size profile, unless its guesses make a run too slow to repeat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from shapeopt.formats.functions import inline_functions
from shapeopt.formats.model import Model
from shapeopt.formats.profile import size_profile
from shapeopt.pipeline.configure import lift_model
from shapeopt.rewrite.cost import cost
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.runtime.inputs import inputs_of
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.timing import timed_feed

_COST_PER_SECOND = 1e10  # roughly, on two cores
_RUNS = 40  # that tuning needs
_LEAST_SIZE = 16


def tuning_feed(
    runnable: Runnable, options: RewriteOptions, engine: Engine, settings: VerifySettings, seconds: float
) -> Values:
    if smaller := affordable_shapes(runnable.model, options, seconds / _RUNS * _COST_PER_SECOND):
        with suppress(Refused):
            return timed_feed(runnable, engine, replace(settings, test_shapes=smaller))
    return timed_feed(runnable, engine, settings)


def affordable_shapes(model: Model, options: RewriteOptions, most_cost: float) -> Mapping[str, Sequence[int]]:
    """Halve the sizes that the user has not given while a run costs too much. Empty if none had to be."""
    inputs = inputs_of(model.proto)
    given = {size for spec in inputs if spec.name in options.test_shapes for size in spec.dims or ()} - {""}
    guessed = {
        (spec.name, axis)
        for spec in inputs
        for axis, size in enumerate(spec.dims or ())
        if isinstance(size, str) and size not in given and spec.name not in options.test_shapes
    }
    fed = {spec.name for spec in inputs if not spec.has_default}
    profile = {
        name: shape for name, shape in size_profile(model.proto.graph, options.test_shapes).items() if name in fed
    }
    shapes = profile
    while True:
        halved = {
            name: tuple(
                n // 2 if (name, axis) in guessed and n >= 2 * _LEAST_SIZE else n for axis, n in enumerate(shape)
            )
            for name, shape in shapes.items()
        }
        if halved == shapes or _cost(model, replace(options, test_shapes=shapes)) <= most_cost:
            return {} if shapes is profile else {**options.test_shapes, **shapes}
        shapes = halved


def _cost(model: Model, options: RewriteOptions) -> int:
    lifted, _ = lift_model(inline_functions(model), options)
    return sum(cost(u) for graph in lifted.nested() for u in graph.order)
