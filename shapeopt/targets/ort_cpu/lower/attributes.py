"""Attributes that mean the same, of which NCHWc takes only one spelling."""

from __future__ import annotations

from shapeopt.emit.spell import RESPELLINGS
from shapeopt.ir.uop import AsRead, UOp
from shapeopt.rewrite.stages import lower
from shapeopt.targets.ort_cpu.target import OrtCpu

BLOCKED_ATTRIBUTES = lower.declare(
    "spell_for_blocks",
    "On the CPU, a Concat of channels and a nearest Resize get the attributes that keep them in the blocked layout.",
    target=OrtCpu,
)


def leaves_blocks(u: UOp, read: AsRead) -> bool:
    """Whether onnxruntime would leave the blocked layout only because of how this node is spelled."""
    if read.op_type not in ("Concat", "Resize") or u.rank != 4:
        return False
    if read.op_type == "Concat":
        return bool(read.attrs["axis"] == -3)
    return read.attrs.get("coordinate_transformation_mode") != "asymmetric"


RESPELLINGS.append((BLOCKED_ATTRIBUTES, leaves_blocks))
