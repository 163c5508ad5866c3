"""Pads and kernels that were worked out from the old size."""

from __future__ import annotations

import re

from shapeopt.formats.lift.call import Call, axes_of, known
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.pipeline.resize.sizes import Baked, Sizes

POOLS = ("MaxPool", "AveragePool", "LpPool")
WINDOWS = ("Conv", "ConvInteger", "QLinearConv", *POOLS)
MOST_BINS = 16  # of an adaptive max pool
_PADS_FOR_THE_SIZE = re.compile("tf|keras|tensorflow|jax", re.IGNORECASE)  # producers


class Windows:
    """TensorFlow's SAME padding is written as numbers, which depend on what a stride leaves of the size.

    Such pads may be even, or 0. So once a model shows a sign of them, all its strides must leave what they did.
    """

    def __init__(self, sizes: Sizes, producer: str) -> None:
        self._sizes, self._is_padded_for_size = sizes, bool(_PADS_FOR_THE_SIZE.search(producer))
        self._strided: list[tuple[Call, Dim, int]] = []

    def note(self, call: Call) -> None:
        """For a node with an operand whose shape varies."""
        op_type, sizes = call.node.op_type, self._sizes
        if op_type in WINDOWS:
            self._window(call)
        elif op_type == "ConvTranspose" and "output_shape" in call.attrs:
            raise Baked(call, "has a fixed output_shape")
        elif op_type == "Pad" and ("pads" in call.attrs or call.inputs[1].is_constant):
            pads, axes = known(call.ints(1, "pads")), axes_of(call.ints(3) or range(call.x.rank), call.x.rank)
            for axis, before, after in zip(axes, pads, pads[len(axes) :]):
                if sizes.varies(call.x.shape[axis]) and (before or after):
                    self._padded(call, before, after)
                    self._is_padded_for_size |= call.attrs.get("mode", "constant") == "constant"
        elif op_type == "Concat" and call.inputs[-1].is_constant and sizes.varies(call.x.shape[call.axis()]):
            self._padded(call, 0, dim.low(call.inputs[-1].shape[call.axis()]))

    def finish(self, freed: set[int]) -> None:
        for call, size, stride in self._strided if self._is_padded_for_size else ():
            left = self._sizes.old(size) % stride
            reason = f"may be padded for a size that leaves {left} when divided by {stride}"
            if freed & self._sizes.roots(size):
                raise Baked(call, f"{reason}, so that can change to another number but cannot be free")
            self._sizes.assume(call, size % stride, left, reason)

    def _padded(self, call: Call, before: int, after: int) -> None:
        if after > before + 1 or min(before, after) < 0:
            raise Baked(call, f"pads by {before} and {after}, which may lead to a fixed size")
        self._is_padded_for_size |= before != after

    def _window(self, call: Call) -> None:
        is_same = call.attrs.get("auto_pad", "").startswith("SAME")
        for axis in (axis for axis in self._sizes.varying_axes(call.x) if axis > 1 and not is_same):
            size, (kernel, stride, before, after) = call.x.shape[axis], _along(call, axis)
            self._padded(call, before, after)
            if stride > 1:
                self._strided.append((call, size, stride))
            old = dim.typical(self._sizes.old(size))
            if call.node.op_type in POOLS and not (before or after) and _may_be_adaptive(call, old, kernel, stride):
                raise Baked(call, f"has a window of {kernel} on an axis of {old}, as a global or adaptive pool has")


def _along(call: Call, axis: int) -> tuple[int, int, int, int]:
    """The kernel, the stride and the two pads."""
    rank, attrs = call.x.rank - 2, call.attrs
    kernels, strides = (attrs.get(name) or (1,) * rank for name in ("kernel_shape", "strides"))
    pads = attrs.get("pads") or (0,) * 2 * rank
    return kernels[axis - 2], strides[axis - 2], pads[axis - 2], pads[axis - 2 + rank]


def _may_be_adaptive(call: Call, old: int, kernel: int, stride: int) -> bool:
    """Pools that halve a picture are everywhere, so they are taken at their word."""
    is_idle = {*call.attrs["kernel_shape"], *call.attrs.get("strides", ())} == {1}
    if kernel == old or is_idle:
        return True
    has_few_bins = old <= MOST_BINS * stride or call.node.op_type != "MaxPool"
    return kernel >= stride > 2 and (old - kernel) % stride == 0 and has_few_bins


def pooled_size(call: Call, axis: int) -> Dim | None:
    """Of a pool that rounds up, where runtimes agree on it. Lifting leaves that size unknown."""
    attrs = call.attrs
    if call.node.op_type not in POOLS or not attrs.get("ceil_mode") or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    kernel, stride, before, after = _along(call, axis)
    is_agreed = kernel >= stride + after and set(attrs.get("dilations", ())) <= {1}
    return dim.ceildiv(call.x.shape[axis] + before + after - kernel, stride) + 1 if is_agreed else None
