"""The rules' examples with one size after another left free, and feeds far from the size that is guessed for it."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from latency import session

from shapeopt.formats.profile import size_profile

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from checker.example import Example, examples

Feed = dict[str, np.ndarray]
SCALES = ("Small", "Usual", "Very large")
FREE, SMALL = "free", 2
MOST_OTHER = 32  # of the other free sizes, where there are several
MOST_ELEMENTS = 1 << 21  # of the inputs and outputs at the very large size


def freed_examples(rule: str) -> Iterator[tuple[str, onnx.ModelProto, Callable[[], list[Feed | None]]]]:
    """Each variant's first input as text, its model, and a feed for each scale at which it runs."""
    for example in examples()[rule]:
        for axis in range(len(example.inputs[0].shape)):
            variant = _freed(example, axis)
            if model := variant.valid_model():
                yield str(variant.inputs[0]), model, partial(_feeds, variant, model, axis)


def _freed(example: Example, axis: int) -> Example:
    """The same size in another input is taken to be the same axis."""
    first, *others = example.inputs
    first = replace(first, shape=[FREE if index == axis else size for index, size in enumerate(first.shape)])
    old = example.inputs[0].shape[axis]
    others = [replace(each, shape=[FREE if size == old else size for size in each.shape]) for each in others]
    return replace(example, inputs=[first, *others])


def _feeds(example: Example, model: onnx.ModelProto, axis: int) -> list[Feed | None]:
    guessed, original = size_profile(model.graph, {}), session(model.SerializeToString(), 1)

    def run(size: int) -> tuple[Feed | None, int]:
        rng, feed = np.random.default_rng(0), {}
        for each in example.inputs:
            most = MOST_OTHER if sum(isinstance(name, str) for name in each.shape) > 2 else math.inf
            shape = [size if name == FREE else min(usual, most) for name, usual in zip(each.shape, guessed[each.name])]
            feed[each.name] = np.asarray(2 * rng.random(shape)).astype(example.dtype(each.type))
        try:
            return feed, sum(value.size for value in (*feed.values(), *original.run(None, feed)))
        except Exception:  # the weights may allow only one size
            return None, 0

    usual = guessed[example.inputs[0].name][axis]
    feed, elements = run(usual)
    if not feed:
        return [None] * len(SCALES)
    power = max(math.log2(run(2 * usual)[1] / elements or 2), 1)  # attention grows with the square
    return [run(SMALL)[0], feed, run(usual * max(int((MOST_ELEMENTS / elements) ** (1 / power)), 2))[0]]
