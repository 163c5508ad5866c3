"""The model that a result must equal: the one that was read, with the interface that the options ask for."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shapeopt.api.options import Options, Progress
from shapeopt.errors import BadInput, CannotVerify, CheckFailed
from shapeopt.formats.edits.changes import changes
from shapeopt.formats.edits.prepare import overridable
from shapeopt.formats.model import Model
from shapeopt.pipeline.batch import Rebatched, rebatched
from shapeopt.pipeline.requested import freezes, prepared
from shapeopt.runtime.settings import VerifySettings


class PreparedModel(NamedTuple):
    model: Model
    fixed_axes: list[str]
    resized_axes: list[str]
    batch_axes: list[str]
    as_read: Model  # it, before a fixed size was changed
    hints: list[str]

    @property
    def notes(self) -> list[str]:
        """What a verification against it does not show."""
        note = (
            "the original runs only at its old size, and agrees there; "
            "at the new size the result was compared with the resized graph, not with a new export"
        )
        return [note] if self.resized_axes else []


def reference_for(loaded: Model, options: Options, progress: Progress, *, checks: bool) -> PreparedModel:
    """With `checks`, a changed size is verified against the original at the old one, and a batch sample by sample."""
    if options.freeze_initializers is None and freezes(loaded, options) and _names_a_default(loaded, options):
        options = replace(options, freeze_initializers=False)
    model, fixed_axes = prepared(loaded, options)
    found = _resized(PreparedModel(model, fixed_axes, [], [], model, []), options, progress, checks=checks)
    if not (batch := rebatched(found.model, options)):
        return found
    if checks:
        _check_samples(batch, options, lambda step: progress(f"verifying sample by sample: {step}"))
    return found._replace(model=batch.model, batch_axes=batch.axes)


def _resized(found: PreparedModel, options: Options, progress: Progress, *, checks: bool) -> PreparedModel:
    batch, wanted = changes(found.model.proto.graph, options.input_shapes)
    if not wanted:
        return found
    from shapeopt.pipeline.resize import MadeForOldSize, resized

    try:
        result = resized(found.model, wanted, options.keep_tensors)
    except MadeForOldSize as error:
        # Beside a size that it does set, a flag may well have -1 for those that are to stay.
        if not (found.fixed_axes or batch or options.dynamic_batch) or any(each.new != -1 for each in wanted):
            raise
        return found._replace(hints=[f"the fixed sizes that were given -1 stay, since {error.reason}"])
    if checks:
        from shapeopt.verification.verifier import Verifier

        settings = replace(options.part(VerifySettings), input_data=(), test_shapes={})  # those have the new size
        verifier = Verifier(found.model, settings, None, lambda step: progress(f"verifying at the old size: {step}"))
        if fault := verifier.check(result.at_old_size).mismatch:
            raise CheckFailed(f"made for another size, the model differs from the original at the old one: {fault}")
    return found._replace(model=result.model, resized_axes=result.axes, hints=result.hints)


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
