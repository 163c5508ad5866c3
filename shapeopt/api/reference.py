"""The model that a result must equal: the one that was read, with the interface that the options ask for."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shapeopt.api.options import Options, Progress
from shapeopt.errors import BadInput, CannotVerify, CheckFailed
from shapeopt.formats.edits.prepare import overridable
from shapeopt.formats.model import Model
from shapeopt.pipeline.batch import Rebatched, rebatched
from shapeopt.pipeline.requested import freezes, prepared
from shapeopt.runtime.settings import VerifySettings


class PreparedModel(NamedTuple):
    model: Model
    fixed_axes: list[str]
    batch_axes: list[str]
    as_read: Model  # it, before its batch was changed


def reference_for(loaded: Model, options: Options, progress: Progress, *, checks: bool) -> PreparedModel:
    """With `checks`, a batch that was changed is verified against the original, sample by sample."""
    if options.freeze_initializers is None and freezes(loaded, options) and _names_a_default(loaded, options):
        options = replace(options, freeze_initializers=False)
    model, fixed_axes = prepared(loaded, options)
    if not (batch := rebatched(model, options)):
        return PreparedModel(model, fixed_axes, [], model)
    if checks:
        _check_samples(batch, options, lambda step: progress(f"verifying sample by sample: {step}"))
    return PreparedModel(batch.model, fixed_axes, batch.axes, model)


def _names_a_default(model: Model, options: Options) -> bool:
    """Whether the user feeds one of the weights, or says how it is fed."""
    named = {*options.input_shapes, *options.test_shapes, *options.input_ranges}
    if options.input_data:
        from shapeopt.runtime.feeds.given import read_feeds
        from shapeopt.runtime.inputs import inputs_of

        with suppress(BadInput):  # the feeds of a cut are for other inputs, and are checked later
            named.update(*read_feeds(options.part(VerifySettings), inputs_of(model.proto)))
    return not named.isdisjoint(overridable(model.proto.graph))


def _check_samples(batch: Rebatched, options: Options, progress: Progress) -> None:
    from shapeopt.verification.verifier import Verifier

    settings = options.part(VerifySettings)
    name, axis = next(iter(batch.inputs.items()))
    for each in (settings, replace(settings, input_data=(), test_shapes={})):  # the user's feeds may have one sample
        outcome = Verifier(batch.by_sample, each, None, progress).check(batch.freed)
        if fault := outcome.mismatch:
            raise CheckFailed(f"with another batch, the model differs from the original run sample by sample: {fault}")
        if any(shapes[name][axis] > 1 for shapes in outcome.feeds):
            return
    raise CannotVerify("no feed with several samples could be run: give one with --input-data")
