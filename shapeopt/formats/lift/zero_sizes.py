"""A 0 among the sizes of a Reshape copies the input's size, also where it is computed while the model runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from shapeopt.formats.lift.call import Call
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape

MOST_DOUBTFUL = 4  # sizes, each subset of which is tried


def doubtful_axes(call: Call, target: Sequence[Dim | None]) -> list[int]:
    """Those whose computed size may be 0 and yet give a tensor with elements. None stands for an unknown size."""
    shape = call.x.type.shape
    computed = {axis: size for axis, size in enumerate(target) if isinstance(size, dim.Poly)}
    if call.attrs.get("allowzero"):
        return []
    if shape is None:
        return [axis for axis, size in computed.items() if not dim.at_most(1, size)]
    # Beyond the input's rank there is nothing to copy, and a 0 is an error.
    axes = [a for a, size in computed.items() if a < len(shape) and not call.implied.is_zero_only_with(size, shape)]
    sizes = tuple(size for size in target if size is not None and size != -1)
    if len(sizes) < len(target) or len(axes) > MOST_DOUBTFUL:
        return axes
    subsets = (set(some) for count in range(len(axes)) for some in itertools.combinations(axes, count + 1))
    return [] if all(_has_too_many_elements(shape, sizes, zeros) for zeros in subsets) else axes


def _has_too_many_elements(shape: Shape, target: Shape, zeros: set[int]) -> bool:
    """Whether the Reshape fails when the sizes at `zeros` are 0, as `[h // 2, 2, w // 2, 2]` does for an `h` of 1."""
    copied = [shape[axis] if axis in zeros else size for axis, size in enumerate(target)]
    blocks = [size for size in target if isinstance(size, int) and size > 1]
    most, factors = 1, []  # the input has at most `most * product(factors)` elements
    for size in shape:
        block = next((n for n in blocks if size // n in target), 0) if size not in copied else 0
        if isinstance(size, int):
            most *= size
        elif block and target.index(size // block) in zeros:
            most *= block - 1
        elif block:
            most *= 2 * block - 1
            factors.append(size // block)
        else:
            factors.append(size)
    terms = dim.terms(dim.divide(dim.product(copied), dim.product(factors)) or 0)
    return len(terms) == 1 and terms[0][1] * math.prod(max(atom.low, 1) for atom in terms[0][0]) > most
