"""Read onnxruntime's complaint about a feed for sizes that might do better."""

import re
from collections.abc import Iterable, Iterator

from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.feeds.sizes import Guess
from shapeopt.runtime.inputs import Shape
from shapeopt.runtime.session import Refused

_FAILING_NODE = re.compile(r"while running (\w+) node\. Name:'(.*?)' ")
_NUMBER = re.compile(r"(?<![\w.-])\d+(?!\w)")


def progress(refusal: Refused, flow: Dataflow) -> int:
    """The index of the node that failed, or -1."""
    innermost = _FAILING_NODE.findall(str(refusal))[-1:]
    return next((index for index, node in enumerate(flow.nodes) if (node.op_type, node.name) in innermost), -1)


def like_neighbours(guess: Guess, refusal: Refused, flow: Dataflow) -> Iterator[Guess]:
    """Give all free axes the sizes of one fixed operand of the failing node, counted from the last."""
    for shape in dict.fromkeys(_fixed_shapes(_operands(refusal, flow), guess, flow)):
        pairs = (pair for dims in guess.tying.dims.values() for pair in zip(dims[::-1], shape[::-1]))
        if taken := {group: size for group, size in pairs if not isinstance(group, int) and group in guess.sizes}:
            yield guess.with_sizes(taken)


def repairs(guess: Guess, refusal: Refused, flow: Dataflow) -> Iterator[Guess]:
    """Replace one size by a number in the complaint, a size of the failing node's operands, or another free size."""
    named = [int(number) for number in _NUMBER.findall(_FAILING_NODE.split(str(refusal))[-1])]
    fixed = _fixed_shapes(_operands(refusal, flow), guess, flow)
    known = [*(size for shape in fixed for size in shape), *guess.sizes.values()]
    # A 1 or a 2 from the complaint would often be accepted only because it leaves nothing to compute.
    numbers = dict.fromkeys(n for n in (*named, *known) if n > 2 or (n == 2 and n in known))
    suspects = [group for group, size in guess.sizes.items() if size in named] or list(guess.sizes)[::-1]
    for number in numbers:
        yield from (guess.with_sizes({group: number}) for group in suspects if guess.sizes[group] != number)
    if guess.tying.batch:
        suspects.append(guess.tying.batch)
    yield from (guess.with_sizes({group: 1}) for group in dict.fromkeys(suspects[::-1]) if guess.sizes[group] != 1)


def _operands(refusal: Refused, flow: Dataflow) -> Iterable[str]:
    return flow.nodes[index].input if (index := progress(refusal, flow)) >= 0 else ()


def _fixed_shapes(names: Iterable[str], guess: Guess, flow: Dataflow) -> Iterator[Shape]:
    """Of the weights among `names`, and of the inputs that have no free size."""
    for name in names:
        if (weight := flow.constant(name)) and weight.dtype.kind == "f":
            yield weight.shape
        elif all(isinstance(size, int) for size in guess.tying.dims.get(name, [None])):
            yield guess.shapes[name]
