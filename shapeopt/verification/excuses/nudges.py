"""Move a feed by a few roundings, to see how much noise the original's own result has."""

from collections.abc import Collection, Sequence

import numpy as np

from shapeopt.ir.tensor import Array
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds.centres import Centre, centres
from shapeopt.runtime.session import Values

_NUDGE = {"float16": 1e-3, "float32": 4e-6, "float64": 4e-6}  # about what regrouping a long sum does to each term
_ROUNDINGS = 32  # in a nudge
_SPREADS = 8  # added to the distance from a centre: a mean of some hundred spreads, as a picture's is, may be folded
_DRAWS = 65521  # a prime, so that every bit of a value counts in choosing one


def nudged(flow: Dataflow, feed: Values, usual: Values, held: Collection[str], rng: np.random.Generator) -> Values:
    """`feed` with its floats moved, but for the inputs `held`. `usual` is a feed of ordinary values."""
    floats = {n: v for n, v in feed.items() if n not in held and isinstance(v, np.ndarray) and v.dtype.name in _NUDGE}
    layers = centres(flow, floats)
    return feed | {
        name: _moved(value, usual.get(name, value), [layer[name] for layer in layers if name in layer], rng)
        for name, value in floats.items()
    }


def _moved(value: Array, usual: Array, around: Sequence[Centre], rng: np.random.Generator) -> Array:
    # Tiny values are added to ordinary ones, such as a bias, and then round as those do.
    smallness = _mean_size(usual) / (_mean_size(value) or 1)
    share = _NUDGE[value.dtype.name] * min(max(1, smallness / _ROUNDINGS), _ROUNDINGS)
    size = np.abs(value)
    for centre in around:  # near its centre a subtraction is exact, so only the difference is ever rounded
        distance = np.abs(value - centre.value.astype(value.dtype))
        size = np.fmin(size, np.where(distance == 0, 0, distance + _SPREADS * centre.spread))
    # Equal values round alike, so what is flat stays flat.
    draws = rng.standard_normal(_DRAWS)[value.view(f"u{value.itemsize}") % _DRAWS]
    with np.errstate(all="ignore"):
        moved = value + share * size * draws
        return np.where(value == np.round(value), value, moved).astype(value.dtype)  # masks and counts are exact


def _mean_size(values: Array) -> float:
    return float(np.abs(values).sum(where=np.isfinite(values), dtype=np.float64) / (values.size or 1))
