"""`verify` and `bench`: run models that any tool has made."""

from dataclasses import replace
from functools import partial
from typing import Any

from onnx import ModelProto

from shapeopt.api.advice import advise
from shapeopt.api.checker import conclusive
from shapeopt.api.options import Options, Progress
from shapeopt.api.reference import reference_for
from shapeopt.api.source import Source, read
from shapeopt.api.timed import timed
from shapeopt.errors import CannotVerify, CheckFailed
from shapeopt.formats.edits.prepare import overridable
from shapeopt.pipeline.requested import prepared
from shapeopt.runtime.benchmark import Benchmark
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.timing import Effort
from shapeopt.verification.outcome import Verification
from shapeopt.verification.verifier import Verifier


def verify(
    original: Source,
    candidate: Source,
    options: Options | None = None,
    *,
    progress: Progress = lambda _: None,
    **changes: Any,
) -> Verification:
    """Raises CheckFailed unless `candidate` computes what `original` does, or CannotVerify if no feed tells.

    The options that change a model's interface, such as `input_shapes`, are first applied to `original`.
    """
    options = replace(options or Options(), **changes)
    first, second = read(original), read(candidate)
    if options.freeze_initializers is None and overridable(second.proto.graph) and second.proto.ir_version >= 4:
        options = replace(options, freeze_initializers=False)  # the candidate has kept them
    wanted = reference_for(first, options, progress, checks=True)
    reference = wanted.model
    result = prepared(second, Options(freeze_initializers=False))[0]
    verifier = Verifier(reference, options.part(VerifySettings), first.path if reference is first else None, progress)
    verification = conclusive(verifier.check(result, second.path if result is second else None))
    if verification.doubt:
        raise CannotVerify(f"the feeds cannot tell whether the models agree, since {verification.doubt}")
    if verification.mismatch:
        raise CheckFailed(f"the models differ: {verification.mismatch}")
    verification.notes.extend(wanted.notes)
    return verification


def bench(
    first: Source,
    second: Source | None = None,
    options: Options | None = None,
    *,
    seconds: float = 3.0,
    advice: bool = True,
    progress: Progress = lambda _: None,
    **changes: Any,
) -> list[Benchmark]:
    """Time one model, or two in turns, for `seconds` on each provider. With `threads` 0, onnxruntime chooses.

    With `advice`, the ways to optimize the last model are then tried, for at most eight times as long.
    """
    options = replace(options or Options(), **changes)
    sources = [source for source in (first, second) if source is not None]
    models, names = list(map(read, sources)), [None if isinstance(each, ModelProto) else str(each) for each in sources]
    advisor = partial(advise, models[-1], names[-1] or "MODEL", options, seconds, progress) if advice else None
    effort = Effort(seconds, options.threads, in_depth=True)
    found = timed([(each, each.path) for each in models], options, effort, progress, advisor)
    return [replace(each, models=names) for each in found]
