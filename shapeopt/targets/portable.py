"""Other runtimes and converters. They get the portable stages alone, in the spellings that exporters write."""

from shapeopt.ir.operators import is_spelled_out
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Dialect
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.target import Target
from shapeopt.targets.objections import harm, uncommon
from shapeopt.targets.ort_cpu.cost import makes_slower_pool
from shapeopt.targets.ort_cpu.target import OrtCpu


class Portable(Target):
    name = "portable"

    def dialect(self, opset: int, has_allowzero: bool) -> Dialect:
        return super().dialect(opset, has_allowzero)._replace(only_2d_pools=True, for_converters=True)

    def objection(self, trade: Trade) -> str | None:
        if _respells_hard_swish(trade):
            return "onnxruntime fuses the model's own HardSigmoid"
        if reason := harm(trade) or uncommon(trade):
            return reason
        return "on a CPU a pool would be slower" if makes_slower_pool(trade, OrtCpu.block, margin=1) else None


def _respells_hard_swish(trade: Trade) -> bool:
    is_made = any(u.op is Op.HARD_SWISH and is_spelled_out(u) for u in trade.born)
    return is_made and any(u.op is Op.HARD_SIGMOID and u.as_read for u in trade.dead)
