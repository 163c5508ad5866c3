"""Other runtimes and converters. They get the portable stages alone, in the spellings that exporters write."""

from shapeopt.ir.operators import is_spelled_out
from shapeopt.ir.ops import Op
from shapeopt.ir.steps import Dialect
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.stages import lower
from shapeopt.rewrite.target import Target
from shapeopt.targets.objections import harm, uncommon
from shapeopt.targets.ort.lower.transposes import transpose_in_matmul
from shapeopt.targets.ort_cpu.cost import makes_slower_pool
from shapeopt.targets.ort_cpu.lower.transposes import moved_singly
from shapeopt.targets.ort_cpu.target import OrtCpu


class Portable(Target):
    name = "portable"

    def dialect(self, opset: int, has_allowzero: bool) -> Dialect:
        return super().dialect(opset, has_allowzero)._replace(only_2d_pools=True, for_converters=True)

    def objection(self, trade: Trade) -> str | None:
        if _respells_hard_swish(trade):
            return "onnxruntime fuses the model's own HardSigmoid"
        if moved_singly(trade.born) > moved_singly(trade.dead):
            return "on a CPU one Transpose of so many axes would be slower"
        if reason := harm(trade) or uncommon(trade):
            return reason
        return "on a CPU a pool would be slower" if makes_slower_pool(trade, OrtCpu.block, margin=1) else None


@lower.rule(Op.MATMUL, target=Portable)
def swap_keys_apart(u: UOp) -> UOp | None:
    """The keys' last two axes are swapped by a Transpose of their own, which runtimes fuse into the MatMul."""
    return transpose_in_matmul(u)


def _respells_hard_swish(trade: Trade) -> bool:
    is_made = any(u.op is Op.HARD_SWISH and is_spelled_out(u) for u in trade.born)
    return is_made and any(u.op is Op.HARD_SIGMOID and u.as_read for u in trade.dead)
