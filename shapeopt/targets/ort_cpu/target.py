"""onnxruntime on a CPU."""

from shapeopt.ir.uop import UOp
from shapeopt.rewrite.ledger import Trade
from shapeopt.targets.objections import harm
from shapeopt.targets.ort.target import Ort, Splitting
from shapeopt.targets.ort_cpu import cost


class OrtCpu(Ort):
    name = "cpu"
    block = 16  # channels of NCHWc. That is AVX-512's block, and a multiple of AVX2's
    vector = 16  # floats
    cache_bytes = 1 << 25  # of the last level
    strip_tiles = 144  # of a fast convolution: enough to repay reading its weights, and few enough to stay in the cache
    products_per_copy = 32  # the multiplications that take as long as writing one float, at best
    fused_attention_bytes = cache_bytes + 1
    splitting = Splitting(ratio=32, divisors=(4, 32))

    def cost(self, u: UOp) -> float:
        return cost.nanoseconds(u, self.block)

    def objection(self, trade: Trade) -> str | None:
        if cost.repeats_conv(trade):
            return "it would run a Conv twice, and store its weights twice"
        return "on the CPU a pool would be no faster" if cost.makes_slower_pool(trade, self.block) else harm(trade)
