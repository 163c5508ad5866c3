"""onnxruntime on a GPU, where fewer kernels are better."""

from shapeopt.ir.steps import Dialect
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.targets.limits import CONVERTERS, EVERYWHERE
from shapeopt.targets.ort.target import Ort, Splitting
from shapeopt.targets.ort_gpu.kernels import CUDA_KERNELS
from shapeopt.targets.ort_gpu.slices import costs_fusion


class OrtGpu(Ort):
    name = "gpu"
    limits = *EVERYWHERE, *CONVERTERS, CUDA_KERNELS
    prefers_fusions = True
    splitting = Splitting(ratio=32768, divisors=(8, 256))

    def __init__(self, options: RewriteOptions) -> None:
        super().__init__(options)
        self._fuses = options.contrib and not options.exact

    def dialect(self, opset: int, has_allowzero: bool) -> Dialect:
        return super().dialect(opset, has_allowzero)._replace(only_2d_pools=True)

    def objection(self, trade: Trade) -> str | None:
        return super().objection(trade) or (costs_fusion(trade) if self._fuses else None)
