"""Read onnxruntime's complaint about a feed for sizes that might do better."""

import re
from collections.abc import Iterator

from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.session import Refused
from shapeopt.runtime.sizes import Guess

_FAILING_NODE = re.compile(r"while running (\w+) node\. Name:'(.*?)' ")
_NUMBER = re.compile(r"(?<![\w.-])\d+(?!\w)")


def progress(refusal: Refused, flow: Dataflow) -> int:
    """The index of the node that failed, or -1."""
    innermost = _FAILING_NODE.findall(str(refusal))[-1:]
    return next((index for index, node in enumerate(flow.nodes) if (node.op_type, node.name) in innermost), -1)


def repairs(guess: Guess, refusal: Refused, flow: Dataflow) -> Iterator[Guess]:
    """Replace one size by a number in the complaint, a size of the failing node's weights, or another free size."""
    named = [int(number) for number in _NUMBER.findall(_FAILING_NODE.split(str(refusal))[-1])]
    operands = flow.nodes[index].input if (index := progress(refusal, flow)) >= 0 else ()
    weights = (weight for name in operands if (weight := flow.constant(name)) and weight.dtype.kind == "f")
    known = [*(size for weight in weights for size in weight.shape), *guess.sizes.values()]
    # A 1 or a 2 from the complaint would often be accepted only because it leaves nothing to compute.
    numbers = dict.fromkeys(n for n in (*named, *known) if n > 2 or (n == 2 and n in known))
    suspects = [group for group, size in guess.sizes.items() if size in named] or list(guess.sizes)[::-1]
    for number in numbers:
        yield from (guess.with_sizes({group: number}) for group in suspects if guess.sizes[group] != number)
    if guess.tying.batch:
        suspects.append(guess.tying.batch)
    yield from (guess.with_sizes({group: 1}) for group in dict.fromkeys(suspects[::-1]) if guess.sizes[group] != 1)
