"""The fitted numbers of onnxruntime on a CPU. They guess at speed, and never decide what is right."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import elements


@dataclass
class Cpu:
    block: int = 16  # channels of NCHWc. That is AVX-512's block, and a multiple of AVX2's
    vector: int = 16  # floats
    cache_bytes: int = 1 << 25  # of the last level

    # The fewest elements that repay
    least_for_change: int = 1 << 10  # any change
    least_for_passes: int = 1 << 12  # starting further elementwise kernels
    least_for_moves: int = 1 << 13  # moving them in another way
    least_for_stages: int = 1 << 15  # the second stage of a reduction
    least_for_stage_pass: int = 1 << 16  # a further pass before it
    least_for_stage_copy: int = 1 << 18  # a copy before it
    least_for_threads: int = 1 << 21  # sharing out a reduction that is already vectorized

    # The multiplications that repay copying one element: at best, for a volume and for a sequence
    products_per_copy: int = 32
    products_per_plane_copy: int = 200
    products_per_row_copy: int = 400

    many_matrices: int = 16  # in a batch, so that starting each of them counts
    small_matrix: int = 1024  # starting a matrix of a batch costs as much as moving this many elements
    most_merged_weights: int = 1 << 19  # a larger product keeps every thread busy on its own
    most_heads_apart: int = 32
    most_gated_pixels: int = 196
    most_averaged_taps: int = 9
    most_normalized_channels: int = 96
    most_volume_filters: int = 32  # wider layers gain less for far more memory, and may lose without NCHWc
    least_unfused_width: int = 32  # SkipLayerNormalization is the faster one on narrower rows
    least_upsampled_channels: int = 48  # with fewer, the extra copies cost what the smaller windows save
    strip_tiles: int = 256  # of a fast convolution: enough to repay reading its weights, and few enough for the cache


CPU = Cpu()


def computes(least: int) -> Callable[[UOp], bool]:
    """A rule's guess that it pays where its root has this many elements in every run."""
    return lambda u: u.is_typed and not u.is_constant and elements(u) >= least


repays_passes = computes(CPU.least_for_passes)
