"""A norm together with the residual Add before it."""

from __future__ import annotations

from collections.abc import Iterator

from shapeopt.ir import dim
from shapeopt.ir.args import Node
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.stages import fuse
from shapeopt.targets.ort.target import Ort


@fuse.regional_rule(Op.RMS_NORM, exact=False, must_pay=False, contrib=True, target=Ort)
def fuse_skip_norm(u: UOp, users: Users) -> Iterator[Proposal]:
    """With `--contrib`, an RMS norm and the Add before it are one SkipSimplifiedLayerNormalization."""
    total, scale, _ = u.src
    if u.dtype != FLOAT32 or total.op is not Op.ADD or u.rank not in (2, 3):
        return
    is_plain = u.attrs["axis"] == u.rank - 1 and scale.shape == u.shape[-1:] and dim.at_most(1, u.shape[-1])
    is_weight = scale.is_constant or scale.op is Op.PARAM  # one that is computed from the sum would close a cycle
    if is_plain and is_weight and all(x.shape == u.shape for x in total.src):
        is_read = users.only(total) is None
        outputs = (u.type, None, None, u.type) if is_read else (u.type,)
        attrs = (("epsilon", u.attrs["epsilon"]),)
        node = Node("SkipSimplifiedLayerNormalization", outputs, attrs, domain="com.microsoft")
        results = u.arena.node(node, (*total.src, scale))
        yield {u: results[0]} | ({total: results[3]} if is_read else {})
