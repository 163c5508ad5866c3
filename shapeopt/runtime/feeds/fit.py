"""Solve for the input sizes at which the operands of a node fit, as a picture must fit a table of positions."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from onnx import NodeProto, helper

from shapeopt.ir.tensor import Array
from shapeopt.runtime.feeds import decoders
from shapeopt.runtime.feeds.sizes import Axis, Guess
from shapeopt.runtime.session import Refused

_BROADCASTS = {
    "Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "LayerNormalization", "Less", "LessOrEqual", "Max",
    "Mean", "Min", "Mod", "Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor",
    "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "RMSNormalization", "StringConcat",
}  # fmt: skip
_MOST_DOUBLINGS = 20


class _Pair(NamedTuple):
    have: int
    want: int
    broadcasts: bool = False

    @property
    def fits(self) -> bool:
        return self.have == self.want or (self.broadcasts and 1 in (self.have, self.want))


def fitted(guess: Guess, node: NodeProto, measure: Callable[[Guess], Mapping[int, Array]]) -> Guess | None:
    """A change of `guess` in which the sizes that `node` needs equal are so. `measure` gives its operands."""
    known: dict[str, list[_Pair]] = {}

    def pairs(at: Guess) -> list[_Pair]:
        if (key := str(at.sizes)) not in known:
            known[key] = list(_equal_sizes(node, measure(at)))
        return known[key]

    def gap(index: int, at: Guess) -> int:
        return pairs(at)[index].have - pairs(at)[index].want

    found: Guess | None = guess
    with suppress(Refused, LookupError):  # the latter for a wrong rank, which no size mends
        for index in range(len(pairs(guess))):
            if found and not pairs(found)[index].fits:
                found = _closed(found, partial(gap, index))
        return None if found is guess else found
    return None


def _closed(guess: Guess, gap: Callable[[Guess], int]) -> Guess | None:
    first, levers = gap(guess), []
    for group, size in guess.sizes.items():
        with suppress(Refused):
            levers += [group] * any(gap(guess.with_sizes({group: size * times})) != first for times in (2, 8))
    levers = [group for group in levers if group != guess.tying.batch] or levers
    if not levers:
        return None
    near = _crossing(guess, levers, gap) or guess  # pictures are mostly square
    while gap(near) and len(levers) > 1:  # else the last size makes up for ever smaller others
        if (oblong := _crossing(near, levers[-1:], gap)) and not gap(oblong):
            return oblong
        halves = {group: max(near.sizes[group] // 2 // guess.unit, 1) * guess.unit for group in levers[:-1]}
        if near == (near := near.with_sizes(halves)):
            break
    return None if gap(near) else near


def _crossing(guess: Guess, groups: Sequence[Axis], gap: Callable[[Guess], int]) -> Guess | None:
    """The least size of `groups` at which the gap has reached 0, in whole units unless that steps over it."""

    def search(unit: int) -> Guess | None:
        def at(count: int) -> Guess:
            return guess.with_sizes(dict.fromkeys(groups, count * unit))

        def has_crossed(count: int) -> bool:
            with suppress(Refused):  # too small for a window before the node
                return gap(at(count)) * slope >= 0
            return False

        start = max(guess.sizes[group] for group in groups) // unit or 1
        slope = gap(at(start * 2)) - gap(at(start)) or gap(at(start * 8)) - gap(at(start))
        end = next(filter(has_crossed, (start << turn for turn in range(_MOST_DOUBLINGS if slope else 0))), None)
        return at(bisect.bisect_left(range(end), True, 1, key=has_crossed)) if end else None

    found = search(guess.unit)
    return search(1) or found if found and gap(found) and guess.unit > 1 else found


def _equal_sizes(node: NodeProto, operands: Mapping[int, Array]) -> Iterator[_Pair]:
    """The number of pairs depends on the ranks alone, so that a pair can be followed from size to size."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    shapes = {position: operand.shape for position, operand in operands.items()}
    x = shapes[0]
    for position in decoders.past_operands(node):
        if len(past := shapes.get(position, ())) == 4:
            yield _Pair(past[-1], decoders.head_size(node, x[-1]) or x[-1])
    match node.op_type:
        case "Concat":
            for shape in shapes.values():
                yield from (_Pair(*p) for axis, p in enumerate(zip(x, shape)) if (axis - attributes["axis"]) % len(x))
        case "MatMul" | "MatMulInteger":
            yield _Pair(x[-1], shapes[1][-min(2, len(shapes[1]))])
            yield from _broadcast([x[:-2], shapes[1][:-2]])
        case "Gemm":
            a, b = (shapes[i][:: -1 if attributes.get(name) else 1] for i, name in enumerate(("transA", "transB")))
            yield _Pair(a[1], b[0])
            yield from _broadcast([(a[0], b[1]), shapes.get(2, ())])
        case "Conv" | "ConvTranspose":
            w, groups = shapes[1], attributes.get("group", 1)
            inputs, outputs = (w[1] * groups, w[0]) if node.op_type == "Conv" else (w[0], w[1] * groups)
            yield _Pair(x[1], inputs)
            yield _Pair(outputs, shapes.get(2, [outputs])[0])
            yield from map(_Pair, w[2:], attributes.get("kernel_shape", ()))
        case "BatchNormalization" | "InstanceNormalization":
            yield from (_Pair(x[1], shape[0]) for position, shape in shapes.items() if position)
        case "LSTM" | "GRU" | "RNN":
            yield _Pair(x[2], shapes[1][2])
        case "Attention" if not node.domain:
            keys, ratio = shapes[1], attributes.get("q_num_heads", 1) // attributes.get("kv_num_heads", 1)
            yield from map(_Pair, (x[0], *x[1:-2], x[-1]), (*keys[:-2], keys[-1] * (ratio if len(x) == 3 else 1)))
            yield from _broadcast([x[-2:-1], shapes.get(3, ())[-2:-1]])
        case "AffineGrid":
            yield from (_Pair(x[1], shapes[1][0] - 2), _Pair(x[2], shapes[1][0] - 1))
        case "DFT" | "STFT":  # a real signal
            yield _Pair(x[-1], 1)
        case "NonMaxSuppression":
            yield from map(_Pair, x, (shapes[1][0], shapes[1][2], 4))
        case "RoiAlign":
            yield from map(_Pair, shapes[1], (shapes[2][0], 4))
        case "GridSample":
            yield from (_Pair(x[0], shapes[1][0]), _Pair(shapes[1][-1], len(x) - 2))
        case "Reshape":
            target = [size or x[axis] for axis, size in enumerate(operands[1].tolist())]
            yield _Pair(math.prod(x), math.prod(x if -1 in target else target))
        case "Expand":
            yield from _broadcast([x, operands[1].tolist()])
        case "Split":
            yield _Pair(x[attributes.get("axis", 0)], sum(attributes.get("split") or operands[1].tolist()))
        case op_type if op_type in _BROADCASTS:
            yield from _broadcast(list(shapes.values()))


def _broadcast(shapes: Sequence[Sequence[int]]) -> Iterator[_Pair]:
    for a, b in itertools.combinations(shapes, 2):
        yield from (_Pair(*pair, broadcasts=True) for pair in zip(reversed(a), reversed(b)))
