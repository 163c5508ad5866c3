"""The rewrite rules, one family a file. Importing a family registers it."""

from shapeopt.passes.algebra import consumers, lines, producers, products  # noqa: F401
from shapeopt.passes.layout import broadcasts, gathers, regions, siblings  # noqa: F401
from shapeopt.passes.recognize import activations, convolutions, norms, pools  # noqa: F401
from shapeopt.passes.simplify import constants, identities, indexing, joins, reductions, sizes, views  # noqa: F401
