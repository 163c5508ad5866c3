"""float16 models, for whose layers the CPU has no kernels.

onnxruntime puts Casts around those, but only after it has folded constants and chosen layouts. So it converts the
weights in every run, packs none of them, and leaves the Convs outside NCHWc.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import FLOAT16, FLOAT32, NORMS, PRODUCTS, Op
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.choices import Gain
from shapeopt.rewrite.cost import nbytes, products
from shapeopt.rewrite.facts import facts
from shapeopt.rewrite.ledger import Proposal
from shapeopt.rewrite.registry import Alternative
from shapeopt.rewrite.stages import specialize
from shapeopt.targets.cpu_time import PRODUCT, pass_time
from shapeopt.targets.ort_cpu.target import AnyCpu

# What lies between layers. Not Exp and Pow, whose overflow a model may count on, and no Cast, which says to round.
WIDENED = {
    *PRODUCTS,
    *NORMS,
    Op.VIEW,
    Op.CONCAT,
    Op.PAD,
    Op.POOL,
    Op.REDUCE,
    Op.SOFTMAX,
    Op.ADD,
    Op.SUB,
    Op.MUL,
    Op.DIV,
}
WIDENED |= {Op.RELU, Op.LEAKY_RELU, Op.CLIP, Op.SIGMOID, Op.TANH, Op.ERF, Op.GELU, Op.HARD_SIGMOID, Op.HARD_SWISH}
LARGEST_FILL = 1024  # float16 has no fractions from here on, so a mask this large absorbs what it is added to
SAVED = 0.3  # of the layers' time


@specialize.regional_rule(*PRODUCTS, types=[FLOAT16], exact=False, target=AnyCpu)
def compute_in_float32(u: UOp, users: Users) -> Iterator[Alternative]:
    """The layers of a float16 model, and what lies between them, compute in float32. The file keeps its weights.

    Only `--deploy` and `--tune` pick it: the loaded weights double, and a processor with float16 kernels loses them.
    """
    if (compute_in_float32, u) in users.tried or not _is_layer(u):
        return
    region = {*toposort([u], sources=lambda x: filter(_can_widen, (*x.src, *users[x])))}
    users.tried.update((compute_in_float32, x) for x in region)
    ordered = [x for x in users if x in region]
    weights = dict.fromkeys(x.src[1] for x in ordered if _is_layer(x))
    time = sum(map(pass_time, weights)) + SAVED * PRODUCT * sum(map(products, ordered))
    gain = Gain(time, sum(map(nbytes, weights)))
    yield Alternative(partial(_widened, ordered, users), keeps_promise=False, gain=gain)


def _is_layer(u: UOp) -> bool:
    return u.op in PRODUCTS and u.src[1].is_constant and not u.is_constant


def _can_widen(u: UOp) -> bool:
    return u.op in WIDENED and u.dtype == FLOAT16 and not u.is_constant


def _widened(region: list[UOp], users: Users) -> Proposal:
    wide: dict[UOp, UOp] = {}
    for u in region:
        if not any(not x.is_constant and facts(x).fill >= LARGEST_FILL for x in (u, *u.src) if x.op is not Op.ABSENT):
            sources = (x if x.op is Op.ABSENT else wide.get(x) or x.cast(FLOAT32) for x in u.src)
            wide[u] = u.redo(*sources).from_nodes_of(u)
    return {u: wide[u].cast(FLOAT16) for u in users.exits(wide, wide)}
