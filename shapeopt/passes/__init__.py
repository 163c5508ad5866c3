"""The rewrite rules, one family a file. Importing a family registers it; within a stage, the order is this."""

from shapeopt.passes.simplify import constants, sizes, views  # noqa: F401
