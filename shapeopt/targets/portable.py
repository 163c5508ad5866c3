"""Other runtimes and converters. They get the portable stages alone."""

from shapeopt.rewrite.ledger import Trade
from shapeopt.rewrite.target import Target
from shapeopt.targets.objections import splits_einsum


class Portable(Target):
    name = "portable"

    def objection(self, trade: Trade) -> str | None:
        return splits_einsum(trade)
