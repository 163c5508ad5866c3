"""Count what local functions expand to, without expanding them: a file of a kilobyte can stand for 2^60 nodes."""

from collections import Counter
from collections.abc import Iterable

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

from shapeopt.formats.reading.validate import Malformed

MOST_NODES = 500_000
MOST_BYTES = 1 << 30
DEEPEST = 100

# The nodes and the bytes, and how often each attribute of the enclosing function is repeated, by its name.
Size = Counter[str | int]
_NODES, _BYTES = 0, 1


def check_expansion(model: ModelProto) -> None:
    if not model.functions:
        return
    size, _ = _Expansion(model.functions).of_nodes(model.graph.node, 0)
    if size[_NODES] > MOST_NODES:
        raise Malformed(f"its functions expand to more than the limit of {MOST_NODES:,} nodes")
    if size[_BYTES] > MOST_BYTES:
        raise Malformed(f"its functions expand to more than the limit of {MOST_BYTES:,} bytes")


class _Expansion:
    """Each method gives a size, and how many levels of calls and bodies lie below. `depth` is how many lie above."""

    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._known: dict[tuple[str, str, str], tuple[Size, int]] = {}

    def of_nodes(self, nodes: Iterable[NodeProto], depth: int) -> tuple[Size, int]:
        _check_depth(depth)
        total, height = Size({_NODES: 0}), 0
        for node in nodes:
            total[_NODES] += 1
            attributes, repeats = {a.name: a for a in node.attribute}, None
            if function := self._functions.get(key := (node.domain, node.op_type, node.overload)):
                if key not in self._known:
                    self._known[key] = self.of_nodes(function.node, depth + 1)
                repeats, below = self._known[key]
                total.update({_NODES: repeats[_NODES], _BYTES: repeats[_BYTES]})
                attributes, height = {a.name: a for a in function.attribute_proto} | attributes, max(height, below + 1)
            for name, attribute in attributes.items():
                size, below = self._of_attribute(attribute, depth)
                times = 1 if repeats is None else repeats[name]
                total.update({part: count * times for part, count in size.items()})
                height = max(height, below)
        _check_depth(depth + height)
        return total, height

    def _of_attribute(self, attribute: AttributeProto, depth: int) -> tuple[Size, int]:
        if attribute.ref_attr_name:
            return Size([attribute.ref_attr_name]), 0
        if not (attribute.HasField("g") or attribute.graphs):
            return Size({_BYTES: attribute.ByteSize()}), 0
        bodies = (attribute.g, *attribute.graphs)
        size, height = self.of_nodes((node for body in bodies for node in body.node), depth + 1)
        size[_BYTES] += sum(tensor.ByteSize() for body in bodies for tensor in body.initializer)
        return size, height + 1


def _check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise Malformed(f"its functions are nested deeper than the limit of {DEEPEST} levels")
