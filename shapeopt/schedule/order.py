"""Kernels in the order of what they read and write."""

from __future__ import annotations

from collections.abc import Sequence

from shapeopt.ir.graph import toposort
from shapeopt.ir.uop import UOp
from shapeopt.schedule.kernel import Kernel


class CycleError(Exception):
    """Kernels wait for each other."""


def in_dependency_order(kernels: Sequence[Kernel]) -> list[Kernel]:
    """The given order, except that a kernel which is needed earlier is pulled forward, as lowering pulls its node."""
    by_root = {kernel.root: kernel for kernel in kernels}
    writers = {buffer.value: kernel.root for kernel in kernels for buffer in kernel.writes} | {u: u for u in by_root}

    def producers(root: UOp) -> list[UOp]:
        kernel = by_root[root]
        needed = [*(buffer.value for buffer in kernel.reads), *(reading.value for reading in kernel.sizes.values())]
        return [writers[value] for value in needed if value in writers]

    order = toposort(by_root, sources=producers)
    done: set[UOp] = set()
    for root in order:
        if late := [producer for producer in producers(root) if producer not in done]:
            raise CycleError(f"the kernels of {root.name or root} and {late[0].name or late[0]} wait for each other")
        done.add(root)
    return [by_root[root] for root in order]
