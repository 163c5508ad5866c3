"""onnxruntime on a CPU."""

from shapeopt.targets.cpu import CPU
from shapeopt.targets.limits import EVERYWHERE, ORT_CPU
from shapeopt.targets.ort.target import Ort, Splitting


class OrtCpu(Ort):
    name = "cpu"
    limits = *ORT_CPU, *EVERYWHERE
    fused_attention_bytes = CPU.cache_bytes + 1
    splitting = Splitting(ratio=32, divisors=(4, 32))
