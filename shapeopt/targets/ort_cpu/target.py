"""onnxruntime on a CPU."""

from shapeopt.targets.cpu import CPU
from shapeopt.targets.limits import EVERYWHERE, ORT_CPU
from shapeopt.targets.ort.target import Ort, Splitting


class AnyCpu(Ort):
    """onnxruntime's CPU kernels in any build: for x86, ARM or WebAssembly. Its rules do not count on NCHWc."""

    limits = *ORT_CPU, *EVERYWHERE
    fused_attention_bytes = CPU.cache_bytes + 1
    has_fast_sigmoid = True
    splitting = Splitting(ratio=32, divisors=(4, 32))


class OrtCpu(AnyCpu):
    """A native build, whose convolutions usually run in NCHWc."""

    name = "cpu"
