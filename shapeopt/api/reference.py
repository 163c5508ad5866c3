"""The model that a result must equal: the one that was read, with the interface that the options ask for."""

from dataclasses import replace
from typing import NamedTuple

from shapeopt.api.options import Options, Progress
from shapeopt.errors import CannotVerify, CheckFailed
from shapeopt.formats.model import Model
from shapeopt.pipeline.batch import Rebatched, rebatched
from shapeopt.pipeline.requested import prepared
from shapeopt.runtime.settings import VerifySettings


class PreparedModel(NamedTuple):
    model: Model
    fixed_axes: list[str]
    batch_axes: list[str]
    as_read: Model  # it, before its batch was changed


def reference_for(loaded: Model, options: Options, progress: Progress, *, checks: bool) -> PreparedModel:
    """With `checks`, a batch that was changed is verified against the original, sample by sample."""
    model, fixed_axes = prepared(loaded, options)
    if not (batch := rebatched(model, options)):
        return PreparedModel(model, fixed_axes, [], model)
    if checks:
        _check_samples(batch, options, lambda step: progress(f"verifying sample by sample: {step}"))
    return PreparedModel(batch.model, fixed_axes, batch.axes, model)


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
