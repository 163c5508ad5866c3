"""What a UOp costs, in bytes read and written at typical sizes."""

from shapeopt.ir import dim, steps
from shapeopt.ir.args import Conv, Move, Node
from shapeopt.ir.ops import LEAVES, Op, Role
from shapeopt.ir.uop import UOp, memoized

LAUNCH = 4096  # starting a kernel takes about as long as moving this much
PRODUCTS_PER_BYTE = 8
TURNS = 128  # that a loop is taken to have
# Checking and following one index takes about as long as moving so many bytes.
PER_INDEX = {"GatherElements": 16, "GatherND": 16, "ScatterElements": 48, "ScatterND": 48}


def elements(u: UOp) -> int:
    return dim.typical(u.count)


def nbytes(u: UOp) -> int:
    """The size of a value; 0 where it is not known."""
    return max(elements(u), 0) * u.dtype.itemsize if u.is_typed else 0


def step_traffic(u: UOp, step: steps.Step) -> int:
    """A copy reads no more than it writes."""
    read, written = (dim.typical(dim.product(shape)) for shape in (step.source, step.shape))
    return (min(read, written) + written) * u.dtype.itemsize if step.copies else 0


def traffic(u: UOp) -> int:
    """The bytes that the kernels of `u` read and write."""
    if u.op in LEAVES:
        return 0
    if isinstance(u.arg, Move):
        return sum(step_traffic(u, step) for step in u.arg.steps)
    if u.op is Op.PICK:
        return nbytes(u)
    if u.op is Op.GATHER:
        return 2 * nbytes(u) + nbytes(u.src[1])
    if isinstance(u.arg, Node) and u.arg.op_type == "EmbedLayerNormalization":  # it reads only rows of its tables
        return sum(nbytes(x) for x in u.src if not x.is_constant)
    return nbytes(u) + sum(map(nbytes, set(u.src)))


def products(u: UOp) -> int:
    """The multiplications of a matrix product or a convolution."""
    if isinstance(u.arg, Conv):
        visited = u if u.op is Op.CONV else u.src[0]
        return dim.typical(visited.count * dim.product(u.src[1].shape[1:]))
    if u.op in (Op.MATMUL, Op.GEMM):
        return dim.typical(u.count * u.src[0].shape[u.relation.links[0].index(Role.CONTRACTED)])
    return 0


@memoized
def cost(u: UOp) -> int:
    if u.is_constant:  # the runtime computes it once, as it loads the model
        return 0
    if isinstance(u.arg, Move):
        return traffic(u) + LAUNCH * steps.node_count(u.arg.steps)
    if u.op in LEAVES:
        return LAUNCH * (u.op is Op.SIZES)
    if isinstance(u.arg, Node) and u.arg.op_type in ("Loop", "Scan"):
        return LAUNCH + TURNS * sum(cost(x) for body in u.arg.bodies for x in body.graph.order)
    bias = 2 * nbytes(u) if u.op is Op.GEMM and u.src[2].op is not Op.ABSENT else 0  # a pass of its own, as an Add is
    per_index = PER_INDEX.get(u.arg.op_type, 0) if isinstance(u.arg, Node) and not u.arg.domain else 0
    indexing = per_index * elements(u.src[1]) if per_index and u.src[1].is_typed else 0
    return traffic(u) + bias + indexing + products(u) // PRODUCTS_PER_BYTE + LAUNCH * (u.op is not Op.PICK)
