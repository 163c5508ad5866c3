"""Ways in which a rewrite can break a promise that several targets make."""

from shapeopt.ir.operators import operators
from shapeopt.passes.patterns.match import standard_type
from shapeopt.rewrite.ledger import Trade


def splits_einsum(trade: Trade) -> str | None:
    if not any(standard_type(u) == "Einsum" for u in trade.proposal):
        return None
    added, removed = (sum(len(operators(u)) for u in side) for side in (trade.born, trade.dead))
    return "it would take more kernels than the Einsum" if added > removed else None
