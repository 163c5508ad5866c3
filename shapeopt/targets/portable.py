"""Other runtimes and converters. They get the portable stages alone, in the spellings that exporters write."""

from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Dialect
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import lower
from shapeopt.rewrite.target import Target
from shapeopt.targets.limits import CONVERTERS, EVERYWHERE, ORT_CPU_AS_WRITTEN, OTHER_RUNTIMES_SPEED
from shapeopt.targets.ort.lower.transposes import transpose_in_matmul


class Portable(Target):
    name = "portable"
    limits = *EVERYWHERE, *CONVERTERS, *ORT_CPU_AS_WRITTEN, *OTHER_RUNTIMES_SPEED

    def dialect(self, opset: int, has_allowzero: bool) -> Dialect:
        return (
            super()
            .dialect(opset, has_allowzero)
            ._replace(
                only_2d_pools=True,
                hard_swish_by_clip=True,
                shuffles_by_gather=False,
                whole_group_norm_shapes=True,
                wary_size_names=True,
            )
        )


@lower.rule(Op.MATMUL, types=[FLOAT32], target=Portable)
def swap_keys_apart(u: UOp) -> Alternative | None:
    """The keys' last two axes are swapped by a Transpose of their own, which runtimes fuse into the MatMul."""
    return transpose_in_matmul(u)
