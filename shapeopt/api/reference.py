"""The model that a result must equal: the one that was read, with the interface that the options ask for."""

from typing import NamedTuple

from shapeopt.api.options import Options, Progress
from shapeopt.errors import CheckFailed
from shapeopt.formats.model import Model
from shapeopt.pipeline.batch import Rebatched, rebatched
from shapeopt.pipeline.requested import prepared
from shapeopt.runtime.settings import VerifySettings


class Reference(NamedTuple):
    model: Model
    fixed_axes: list[str]
    batch_axes: list[str]
    as_read: Model  # it, before its batch was changed


def reference_for(loaded: Model, options: Options, progress: Progress, *, checks: bool) -> Reference:
    """With `checks`, a batch that was changed is verified against the original, sample by sample."""
    model, fixed_axes = prepared(loaded, options)
    if not (batch := rebatched(model, options)):
        return Reference(model, fixed_axes, [], model)
    if checks:
        _check_samples(batch, options, lambda step: progress(f"verifying sample by sample: {step}"))
    return Reference(batch.model, fixed_axes, batch.axes, model)


def _check_samples(batch: Rebatched, options: Options, progress: Progress) -> None:
    from shapeopt.verification.verifier import Verifier

    if mismatch := Verifier(batch.by_sample, options.part(VerifySettings), None, progress).check(batch.freed).mismatch:
        raise CheckFailed(f"with another batch, the model differs from the original run sample by sample: {mismatch}")
