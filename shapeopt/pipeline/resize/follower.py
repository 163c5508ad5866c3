"""Lift a model whose changing axes are free, and give its Reshapes and Resizes the sizes that follow from them.

What the model computes from a Shape follows by itself. So only its constants have to be understood.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from shapeopt.formats.edits.changes import Change
from shapeopt.formats.lift.branches import Branches
from shapeopt.formats.lift.call import Call, require
from shapeopt.formats.lift.graphs import Lifter
from shapeopt.formats.lift.infer import Inference
from shapeopt.formats.lift.scope import Scope
from shapeopt.formats.lift.statements import GraphReader
from shapeopt.formats.model import Model
from shapeopt.formats.profile import size_profile
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.graph import Graph
from shapeopt.ir.implied import ImpliedSizes
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.pipeline.configure import editing_start
from shapeopt.pipeline.resize import operators, resizes
from shapeopt.pipeline.resize.numbers import Numbers
from shapeopt.pipeline.resize.reshapes import Reshapes, Split
from shapeopt.pipeline.resize.sizes import Baked, Sizes
from shapeopt.pipeline.resize.windows import Windows, pooled_size
from shapeopt.rewrite import stages


class _Demands(ImpliedSizes):
    """Notes which sizes a node needs to be equal. To learn from that would fix the old size again."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[Dim, Dim]] = []

    def equal(self, a: Dim, b: Dim) -> None:
        self.pairs.append((a, b))


class Follower(Lifter):
    def __init__(
        self,
        model: Model,
        changes: Mapping[Change, str],
        old_shapes: Callable[[], Mapping[str, Shape]],
        flipped: Split | None = None,
    ) -> None:
        """`changes` have the names of their axes, and `old_shapes` gives those of the main graph's tensors."""
        super().__init__(Inference(model.proto), editing_start(model)(), stages.fold, Branches({}))
        self._model, self._old_shapes, self._demands = model, old_shapes, _Demands()
        self.sizes = Sizes()
        self.reshapes = Reshapes(self.sizes, flipped)
        self._numbers, self._windows = Numbers(self.sizes), Windows(self.sizes, model.proto.producer_name)
        self.followed: list[str] = []  # the type of each node that got other sizes
        self.serials: dict[Change, int] = {}
        for change, name in changes.items():
            size = self._demands.size((change.input, change.axis), name, change.old)
            self._demands.at_least(size, 1)
            self.serials[change] = self.sizes.add_input(size, change.old)
        self._demands.listening = False

    def graph(self, keep: Sequence[str]) -> Graph:
        """Raises Baked."""
        proto = self._model.proto.graph
        block = GraphReader(self._model, self.rewriter.arena, keeps_dead=False).block(proto, tuple(keep))
        graph = self.main_graph(block, self._demands, False, size_profile(proto, {}), None)
        self._windows.finish({serial for change, serial in self.serials.items() if change.frees})
        self._numbers.finish()
        return graph

    def _node(self, call: Call, scope: Scope) -> Sequence[UOp]:
        sizes, node = self.sizes, call.node
        is_inlined = node.op_type == "If" and call.x.uniform is not None
        captured = (scope.lookup(name) for body in node.bodies for name in body.block.captured if not is_inlined)
        varies = not is_inlined and any(map(sizes.varying_axes, (*call.inputs, *captured)))
        self._see(call, call.inputs)
        try:
            if varies:
                require(all(x.is_typed or x.op is Op.ABSENT for x in call.inputs))
                operators.check(call, sizes)
                self._windows.note(call)
            self._follow(call)
        except Declined:
            raise Baked(call, "has operands whose sizes or positions cannot be followed") from None
        results = super()._node(call, scope)
        while self._demands.pairs:
            sizes.join(call, *self._demands.pairs.pop())
        for name, u in zip(node.output, results):
            if varies and name in call.needed and u.type.shape is None:
                raise Baked(call, "has a result whose rank is not known")
            self._add_unknown(call, name, u)
        if results and node.operator.is_standard:
            operators.check_spread(call, results[0], sizes)
            self._numbers.note(call, results)
        if varies and node.op_type in ("Reshape", "Flatten"):
            self.reshapes.note(call, results[0].shape)
        self._see(call, results)
        return results

    def _see(self, call: Call, values: Sequence[UOp]) -> None:
        for size in (size for u in values for size in u.type.shape or () if self.sizes.varies(size)):
            self.sizes.seen.setdefault(size, call)

    def _follow(self, call: Call) -> None:
        if not (call.node.operator.is_standard and call.inputs and call.inputs[0].is_typed):
            return
        target = None
        if call.node.op_type == "Reshape" and self.sizes.varying_axes(call.x):
            target = self.reshapes.followed(call)
        elif call.node.op_type == "Resize":
            target = resizes.followed(call, self.sizes, self._model.proto.producer_name)
        if target:
            call.inputs = (*call.inputs[:-1], call.arena.sizes(target))
            self.followed.append(call.node.op_type)

    def _add_unknown(self, call: Call, name: str, u: UOp) -> None:
        """A size that was known at the old size, and no longer is, varies."""
        implied = self._demands
        for axis, size in enumerate(u.type.shape or ()):
            if dim.atom_of(size) and not implied.known_before(size, implied.now) and not self.sizes.varies(size):
                old = self._old_shapes().get(name, ())[axis:][:1]
                if old and isinstance(old[0], int):
                    self.sizes.add(size, old[0], pooled_size(call, axis))
