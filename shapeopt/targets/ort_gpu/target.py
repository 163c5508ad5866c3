"""onnxruntime on a GPU, where fewer kernels are better."""

from shapeopt.rewrite.ledger import Trade
from shapeopt.targets.objections import splits_einsum
from shapeopt.targets.ort.target import Ort, Splitting


class OrtGpu(Ort):
    name = "gpu"
    splitting = Splitting(ratio=32768, divisors=(8, 256))

    def objection(self, trade: Trade) -> str | None:
        return splits_einsum(trade)
