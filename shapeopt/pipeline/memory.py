"""The constants that a result holds once it is loaded, and how far `--deploy` and `--tune` may let them grow."""

from __future__ import annotations

from shapeopt.formats.model import Model
from shapeopt.ir.graph import Graph
from shapeopt.ir.uop import UOp
from shapeopt.rewrite.cost import nbytes
from shapeopt.rewrite.options import RewriteOptions

LEAST_ROOM = 1 << 24  # little beside the runtime itself


def room_for(model: Model, options: RewriteOptions) -> int:
    return max(2 * model.weight_bytes, LEAST_ROOM) if options.tune_memory is None else options.tune_memory


def held_constants(graph: Graph) -> dict[UOp, UOp]:
    """Each with its first reader. The runtime folds constant expressions as it loads, and holds only their results."""
    readers = (u for each in graph.nested() for u in each.order if not u.is_constant)
    return {source: u for u in reversed(list(readers)) for source in u.src if source.is_constant}


def loaded_bytes(graph: Graph) -> int:
    return sum(map(nbytes, held_constants(graph)))
