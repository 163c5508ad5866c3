"""Lift a model's graph and its bodies: each node becomes operators that rules know, or else a NODE."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial

from onnx import GraphProto

from shapeopt.formats.lift import quantized, sequences
from shapeopt.formats.lift.bodies import Lifted, body_path, lift_bodies
from shapeopt.formats.lift.branches import Branches, decide
from shapeopt.formats.lift.call import Call
from shapeopt.formats.lift.guess import PartialType
from shapeopt.formats.lift.infer import Inference
from shapeopt.formats.lift.known import MERGE_DUPLICATES, UNPACK, adopt, lift_known
from shapeopt.formats.lift.opaque import lift_opaque
from shapeopt.formats.lift.parameters import input_types, sparse_types
from shapeopt.formats.lift.scope import Scope
from shapeopt.formats.lift.statements import Block, GraphReader
from shapeopt.formats.model import Model
from shapeopt.formats.profile import Profile
from shapeopt.ir.graph import Graph
from shapeopt.ir.implied import ImpliedSizes
from shapeopt.ir.operators import written_operators
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined, UOp
from shapeopt.rewrite import stages
from shapeopt.rewrite.driver import Rewriter
from shapeopt.rewrite.registry import Stage

INLINE_IF = stages.lift.declare(
    "inline_constant_if", "An If is the branch that it takes, if its condition is known or the other branch cannot run."
)
DROP_DEAD = stages.lift.declare("drop_dead_nodes", "A node goes if nothing needs its results.")
MOST_LIFTS = 4
OPENING = 0.2  # the share of a model's nodes in which most is learned: its layers repeat


class LearnedEarly(Exception):
    """This lift will be repeated anyway, so the rest of it can be spared."""


def lift(
    model: Model, start: Callable[[], Rewriter], eager: Stage, keep: Sequence[str], trust_names: bool, profile: Profile
) -> tuple[Graph, Rewriter]:
    """The tensors in `keep` follow the graph's outputs. `eager` rules see each UOp as it is made.

    What a later operator implies can sharpen an earlier size, so lifting repeats while it learns.
    """
    idle, inference = start(), Inference(model.proto)
    reader = GraphReader(model, idle.arena, keeps_dead=not idle.enabled(DROP_DEAD))
    main = reader.block(model.proto.graph, tuple(keep))

    def attempt(
        implied: ImpliedSizes, taken: dict[Hashable, bool], *, learns: bool = True, opening: int | None = None
    ) -> tuple[Graph, Lifter]:
        implied.start_over()
        implied.listening = learns
        lifter = Lifter(inference, start(), eager, Branches(taken))
        if reader.dropped:
            lifter.rewriter.claim(DROP_DEAD, tuple(reader.dropped), idle.arena.absent)
        return lifter.main_graph(main, implied, trust_names, profile, opening), lifter

    implied = ImpliedSizes()
    try:
        graph, lifter = attempt(implied, {}, opening=int(len(main.statements) * OPENING))
    except LearnedEarly:
        graph, lifter = attempt(implied, {})
    taken = decide(lifter.branches, lambda assumed: attempt(ImpliedSizes(), assumed)[1].branches, reader.count)
    for count in range(2, MOST_LIFTS + 1):
        if implied.learned or taken != lifter.branches.taken:
            # The last must not learn: its later sizes would have bounds that its earlier ones lack.
            graph, lifter = attempt(implied, taken, learns=count < MOST_LIFTS)
    return graph, lifter.rewriter


class Lifter:
    """One pass over a model."""

    def __init__(self, inference: Inference, rewriter: Rewriter, eager: Stage, branches: Branches) -> None:
        self.inference, self.rewriter, self.branches = inference, rewriter, branches
        self.fold = partial(rewriter.eagerly, eager)
        self.elements: sequences.Elements = {}
        self.splits: dict[UOp, Call] = {}  # the node that made each sequence that was cut from a tensor

    def main_graph(
        self, block: Block, implied: ImpliedSizes, trust_names: bool, profile: Profile, opening: int | None
    ) -> Graph:
        """It gives up if anything is learned from the first `opening` nodes."""
        scope = Scope(self.rewriter.arena, implied, {})
        return self._graph(block, scope, input_types(block.proto, implied, trust_names, profile), opening)

    def _graph(self, block: Block, scope: Scope, inputs: Sequence[PartialType], opening: int | None = None) -> Graph:
        types = {value.name: guess for value, guess in zip(block.proto.input, inputs)}
        params = tuple(scope.parameter(name, guess) for name, guess in (types | sparse_types(block.proto)).items())
        if not scope.parent:
            scope.arena.inputs = set(params[: len(inputs)])
        outputs = self._results(block, scope, opening)
        captures, effects = tuple(scope.captures.values()), tuple(scope.effects)
        return Graph(params, outputs, captures, effects, scope.unknowns, _interface(block.proto))

    def _results(self, block: Block, scope: Scope, opening: int | None = None) -> tuple[UOp, ...]:
        for name, constant in block.constants.items():
            scope.define(name, constant)
        for index, node in enumerate(block.statements):
            if index == opening and scope.implied.learned:
                raise LearnedEarly
            scope.implied.now += 1
            call = Call(node, tuple(map(scope.lookup, node.input)), scope.arena, scope.implied, block.needed)
            for name, result in zip(node.output, self._node(call, scope)):
                if name:
                    scope.define(name, result)
        return tuple(map(scope.lookup, block.results))

    def _node(self, call: Call, scope: Scope) -> Sequence[UOp]:
        if not call.node.operator.is_standard or call.node.is_dead:
            return self._opaque(call, scope)
        if call.node.op_type == "If":
            return self._if(call, scope)
        self.branches.check_rank(call, scope.home)
        if not (results := lift_known(call, self.rewriter, self.elements)):
            return self._slice_of_sequence(call, scope) or self._opaque(call, scope)
        if call.arena.keeps_quantize_groups and quantized.is_in_group(call, results[0]):
            return self._opaque(quantized.member(call, results[0]), scope, like=results)
        if not adopt(call, results, self.rewriter, scope.seen):
            return self._opaque(call, scope, like=results, is_unique=True)
        if call.node.op_type == "Identity":
            scope.note(results[0], PartialType(container=scope.containers.get(call.x)))
        return [self._folded(result, call) for result in results]

    def _slice_of_sequence(self, call: Call, scope: Scope) -> Sequence[UOp]:
        with suppress(Declined):
            if call.node.op_type in ("SequenceAt", "SequenceLength"):
                result = sequences.read_slice(call, scope, self.splits)
                if self.rewriter.claim(UNPACK, (call.node.origin,), result, written_operators(result)):
                    result.origins = result.origins or (call.node.origin,)
                    return [self.fold(result)]
        return ()

    def _folded(self, result: UOp, call: Call) -> UOp:
        """A node may lift to two operators, as a reduction that drops its axes does."""
        if result.op is Op.VIEW and result.src[0].op is Op.REDUCE and result.src[0] not in call.inputs:
            result = result.with_sources((self.fold(result.src[0]),))
        return self.fold(result)

    def _if(self, call: Call, scope: Scope) -> Sequence[UOp]:
        node, path = call.node, (*scope.path, *call.node.output)
        taken = self.branches.taken.get(path, call.x.uniform)
        branch = next(b.block for b in node.bodies if b.attribute == ("then_branch" if taken else "else_branch"))
        can_inline = taken is not None and not branch.proto.sparse_initializer
        if can_inline and self.rewriter.claim(INLINE_IF, (node.origin,), call.x):
            return self._results(branch, scope.inlined(path))
        results = self._opaque(call, scope)
        # In a loop, the branch that fails in one iteration may be the one that runs in the next.
        if not scope.repeats and any(u.type.dtype is not None and u.type.shape is None for u in results):
            self.branches.doubtful[path] = scope.home
        return results

    def _opaque(self, call: Call, scope: Scope, like: Sequence[UOp] = (), *, is_unique: bool = False) -> Sequence[UOp]:
        """`like` are values that have the types of its results."""
        may_merge = partial(self.rewriter.claim, MERGE_DUPLICATES, (call.node.origin,), is_twin=True)
        if call.node.bodies:
            lift_body = partial(self._body, call, scope, len(self.rewriter.trace.firings))
            results = lift_opaque(
                call, scope, self.fold, *lift_bodies(call, scope.path, lift_body), may_merge=may_merge
            )
        else:
            guesses = [PartialType(*u.type) for u in like] or sequences.collected_type(call)
            guesses = guesses or self.inference.results(call, scope.containers)
            results = lift_opaque(call, scope, self.fold, guesses, may_merge=may_merge, is_unique=is_unique)
        sequences.follow(call, results, self.elements)
        if call.node.op_type == "SplitToSequence" and call.node.operator.is_standard:
            self.splits[results[0]] = call
        return results

    def _body(self, call: Call, scope: Scope, fired: int, index: int, inputs: Sequence[PartialType]) -> Lifted:
        """A body, and the values that it captures. Only the branches of an If learn, each for itself."""
        node, implied = call.node, scope.implied
        if index == 0:  # a loop's body may be lifted again, and then only that counts
            del self.rewriter.trace.firings[fired:]
        path = body_path(call, scope.path, index)
        is_branch = node.op_type == "If" and node.operator.is_standard
        inner = scope.body(path, repeats=node.op_type != "If")
        listening, implied.listening = implied.listening, implied.listening and is_branch
        implied.now += 1
        with implied.in_branch(path):
            graph = self._graph(node.bodies[index].block, inner, inputs)
        implied.listening = listening
        return graph, list(inner.captures)


def _interface(proto: GraphProto) -> bytes:
    """All but the nodes and their values. Initializers stay only where something else refers to them by name."""
    fields = {f.name: value for f, value in proto.ListFields() if f.name not in ("node", "initializer", "value_info")}
    named = {value.name for value in proto.input}
    named.update(entry.value for note in proto.quantization_annotation for entry in note.quant_parameter_tensor_names)
    return GraphProto(**fields, initializer=[t for t in proto.initializer if t.name in named]).SerializeToString()
