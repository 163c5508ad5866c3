"""Where the GPU providers' contrib kernels differ from the CPU's, by their source."""

from collections.abc import Iterable
from enum import Flag, auto

from shapeopt.runtime.settings import short_name


class Quirk(Flag):
    IGNORES_CAUSAL = auto()  # attention is not `unidirectional`, whatever the attribute says
    NEEDS_WHOLE_BIAS = auto()  # attention broadcasts its bias over neither batch nor heads
    MISCOUNTS_KEYS = auto()  # it counts keys that come head by head twice, so no bias fits them
    SCALES_BIAS = auto()  # it multiplies the bias by log2(e), so the lowest float becomes -inf
    NEEDS_ALIGNED_BIAS = auto()  # it picks a kernel by the number of queries that then refuses most numbers of keys
    NEEDS_WHOLE_SKIP = auto()  # SkipLayerNormalization does not broadcast its residual over the batch
    HALF_VARIANCE = auto()  # it keeps a float16 variance in float16, which a large residual overflows


NONE, ALL = Quirk(0), ~Quirk(0)
_CUDA = Quirk.SCALES_BIAS | Quirk.NEEDS_ALIGNED_BIAS | Quirk.HALF_VARIANCE
_BY_PROVIDER = {
    "cuda": _CUDA,
    "tensorrt": _CUDA,  # it leaves the contrib operators to CUDA
    "dml": Quirk.IGNORES_CAUSAL | Quirk.NEEDS_WHOLE_BIAS | Quirk.MISCOUNTS_KEYS | Quirk.NEEDS_WHOLE_SKIP,
    "webgpu": NONE,
}


def quirks_of(providers: Iterable[str]) -> Quirk:
    """The CPU says nothing of where a model goes. With no other provider, or one that is not known, all count."""
    found = NONE
    for name in set(map(short_name, providers)) - {"cpu"} or {"any"}:
        found |= _BY_PROVIDER.get(name, ALL)
    return found
