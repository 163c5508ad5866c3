"""A Gelu together with the bias before it."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir.graph import Users
from shapeopt.ir.operators import is_spelled_out
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import fuse
from shapeopt.targets.ort.contrib import KERNEL_TYPES, contrib, without_bias
from shapeopt.targets.ort.target import Ort


@fuse.regional_rule(Op.GELU, types=KERNEL_TYPES, exact=False, contrib=True, target=Ort)
def fuse_bias_gelu(u: UOp, users: Users, target: Ort) -> Iterator[Alternative]:
    """With `--contrib`, a Gelu and its bias are one BiasGelu or FastGelu. So is a Gelu that the opset lacks."""
    x, bias = without_bias(u.src[0], users)
    if u.rank and (bias or is_spelled_out(u)):
        op_type = "FastGelu" if u.attrs.get("approximate") == "tanh" else "BiasGelu" if bias else "Gelu"
        yield Alternative({u: contrib(op_type, (x, bias), [u.type])[0]}, op_type, target.prefers_fusions)
