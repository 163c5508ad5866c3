"""The stages in which CUDA reduces fastest."""

from __future__ import annotations

from shapeopt.ir.args import Reduce
from shapeopt.ir.uop import UOp
from shapeopt.targets.ort.runs import STAGES, AxisRun, around, divisor, stage, staged
from shapeopt.targets.ort_gpu.target import OrtGpu


@staged.register
def _staged(target: OrtGpu, u: UOp, runs: list[AxisRun]) -> UOp | None:
    """CUDA has kernels of its own for a sum or a mean over leading or trailing axes."""
    kind, settings = u.arg_as(Reduce).kind, target.splitting
    if (kind in ("Sum", "Mean") and len(runs) <= 2) or sum(run.is_reduced for run in runs) > 1:
        return None
    outer, length, inner = around(runs, next(index for index, run in enumerate(runs) if run.is_reduced))
    pieces = divisor(length, settings, outer * inner) if length >= settings.ratio else 1
    first, second = STAGES.get(kind, (kind, kind))
    partial = stage(u.src[0], first, outer * pieces, length // pieces, inner)
    return stage(partial, second, outer, pieces, inner).reshape(u.shape) if pieces > 1 else None
