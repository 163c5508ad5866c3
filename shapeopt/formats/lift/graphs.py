"""Walk an ONNX graph and its bodies, lifting each node to an operator that rules know, or else to a NODE."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from shapeopt.formats.lift import compute, sequences  # noqa: F401 (compute registers its lifters)
from shapeopt.formats.lift.bodies import lift_bodies
from shapeopt.formats.lift.branches import Branches, decide, has_wrong_rank
from shapeopt.formats.lift.call import LIFTERS, Call
from shapeopt.formats.lift.infer import Guess, Inference, declared, domain_of, without_shapes
from shapeopt.formats.lift.movement import note_inferred_size
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_graphs, captured_names, subgraphs
from shapeopt.ir import dim, steps
from shapeopt.ir.args import Body, Move, Node, Type
from shapeopt.ir.dim import Dim
from shapeopt.ir.facts import Facts
from shapeopt.ir.graph import Graph, Reading
from shapeopt.ir.ops import Op
from shapeopt.ir.rewrite import Rewriter
from shapeopt.ir.rules import Stage
from shapeopt.ir.uop import Declined, Origin, UOp

LIFT = Stage("lift")
INLINE_IF = LIFT.declare(
    "inline_constant_if", "An If is the branch that it takes, if its condition is known or the other branch cannot run."
)
UNPACK = LIFT.declare("unpack_sequence", "Reading a sequence whose elements are known needs no sequence.")

MOST_LIFTS = 4
LONGEST_SIZE = 400  # characters of a size's key; a more tangled size is read from its tensor instead
ORDINARY = frozenset(
    helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    for name in "BOOL FLOAT16 BFLOAT16 FLOAT DOUBLE INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
)
UNIQUE = re.compile("Random|Multinomial|Bernoulli|Dropout|[Qq]uantize")
COLLECTIVE = re.compile("AllReduce|AllGather|AllToAll|ReduceScatter|Nccl|Distributed|Sharded|Send|Recv")
CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


@dataclass
class Scope:
    """The graph that UOps are being added to."""

    parent: Scope | None = None
    path: tuple[object, ...] = ()
    home: tuple[object, ...] = ()  # the path of the graph that it ends up in
    values: dict[str, UOp] = field(default_factory=dict)
    captures: dict[UOp, UOp] = field(default_factory=dict)  # from the parent's value to our parameter
    effects: list[UOp] = field(default_factory=list)
    unknowns: dict[Dim, Reading] = field(default_factory=dict)
    made: dict[Hashable, Sequence[UOp]] = field(default_factory=dict)  # so that equal NODEs share unknown sizes
    inlined: bool = False  # its nodes go into the parent's graph


def lift(
    model: Model, start: Callable[[], Rewriter], eager: Stage, keep: Sequence[str], trust_names: bool
) -> tuple[Graph, Rewriter]:
    """The tensors in `keep` follow the graph's outputs. `eager` rules see each UOp as it is made.

    What a later operator implies can sharpen an earlier size, so lifting repeats while it learns.
    """

    def attempt(facts: Facts, taken: dict[Hashable, bool]) -> tuple[Graph, Lifter]:
        facts.start_over()
        lifter = Lifter(model, facts, start(), eager, Branches(taken))
        return lifter.main_graph(keep, trust_names), lifter

    facts = Facts()
    graph, lifter = attempt(facts, {})
    taken = decide(lifter.branches, lambda assumed: attempt(Facts(), assumed)[1].branches)
    for count in range(1, MOST_LIFTS):
        if facts.learned or (taken and count == 1):
            graph, lifter = attempt(facts, taken)
    return graph, lifter.rewriter


class Lifter:
    def __init__(self, model: Model, facts: Facts, rewriter: Rewriter, eager: Stage, branches: Branches) -> None:
        self.model, self.arena, self.facts, self.rewriter, self.eager = model, rewriter.arena, facts, rewriter, eager
        self.branches = branches
        self.inference = Inference(model.proto)
        self.elements: dict[UOp, list[UOp]] = {}
        self.schemaless: set[str] = set()

    def main_graph(self, keep: Sequence[str], trust_names: bool) -> Graph:
        proto, scope = self.model.proto.graph, Scope()
        params = []
        for value in proto.input:
            guess = declared(value.type)
            sizes = list(guess.shape or ())
            for axis, size in enumerate(value.type.tensor_type.shape.dim):
                if sizes[axis] is None:
                    name = size.dim_param if size.dim_param not in ("", "?") else ""
                    key = name if name and trust_names else (value.name, axis)
                    is_batch = "batch" in name.lower() or (axis == 0 and len(sizes) > 1)
                    sizes[axis] = self.facts.size(key, name or f"{value.name}_{axis}", 2 if is_batch else 128)
            params.append(guess._replace(shape=guess.shape and sizes))
        return self.graph(proto, scope, params, keep)

    def graph(self, proto: GraphProto, scope: Scope, inputs: Sequence[Guess], keep: Sequence[str] = ()) -> Graph:
        params = {value.name: guess for value, guess in zip(proto.input, inputs)}
        for sparse in proto.sparse_initializer:
            dtype = helper.tensor_dtype_to_np_dtype(sparse.values.data_type)
            params.setdefault(sparse.values.name, Guess(dtype, tuple(sparse.dims)))
        for name, guess in params.items():
            param = scope.values[name] = self.arena.param(self._type(guess, scope, name))
            param.name = name
            self._note(param, guess, scope)
        if not scope.parent:
            self.arena.inputs = {scope.values[value.name] for value in proto.input}
        names = [*(value.name for value in proto.output), *keep]
        outputs = self._nodes(proto, scope, names)
        return Graph(
            tuple(scope.values[name] for name in params),
            tuple(outputs),
            tuple(scope.captures.values()),
            tuple(scope.effects),
            scope.unknowns,
            self._interface(proto),
        )

    def _interface(self, proto: GraphProto) -> bytes:
        """Declared types stay for results that only the model's author can know."""
        fields = {
            f.name: value for f, value in proto.ListFields() if f.name not in ("node", "initializer", "value_info")
        }
        inputs = {value.name for value in proto.input}
        inputs.update(
            entry.value for note in proto.quantization_annotation for entry in note.quant_parameter_tensor_names
        )
        defaults = [tensor for tensor in proto.initializer if tensor.name in inputs]
        custom = [value for value in proto.value_info if value.name in self.schemaless]
        return GraphProto(**fields, initializer=defaults, value_info=custom).SerializeToString()

    def _nodes(self, proto: GraphProto, scope: Scope, outputs: list[str]) -> list[UOp]:
        for tensor in proto.initializer:
            if tensor.name not in scope.values:
                self._define(scope, tensor.name, self.arena.const(self.model.tensor(tensor)))
        needed, live = set(outputs), []
        for node in reversed(proto.node):
            if not needed.isdisjoint(node.output) or self._has_effects(node):
                live.append(node)
                needed.update(node.input, *map(captured_names, subgraphs(node)))
        for node in reversed(live):
            self.facts.now += 1
            call = Call(node, tuple([self.lookup(scope, name) for name in node.input]), self.arena, self.facts, needed)
            for name, result in zip(node.output, self._node(call, scope)):
                self._define(scope, name, result)
        return [self.lookup(scope, name) for name in outputs]

    def _has_effects(self, node: NodeProto) -> bool:
        """A collective must run because other processes wait for it, and a custom operator may be one."""
        if domain_of(node.domain) in ("", "ai.onnx.ml", "com.microsoft"):
            inner = (inner for body in subgraphs(node) for graph in all_graphs(body) for inner in graph.node)
            return bool(COLLECTIVE.search(node.op_type)) or any(map(self._has_effects, inner))
        return True

    def _define(self, scope: Scope, name: str, value: UOp) -> None:
        if name:
            scope.values[name] = value
            # A branch's names may mean something else in the graph that it joins.
            if not (value.name or value.op is Op.PARAM or (scope.inlined and value.op is not Op.CONST)):
                value.name = name

    def lookup(self, scope: Scope, name: str) -> UOp:
        if name in scope.values:
            return scope.values[name]
        if not name:
            return self.arena.absent
        assert scope.parent, f"{name} is not defined"
        outer = self.lookup(scope.parent, name)
        if scope.inlined or outer.op in (Op.CONST, Op.SIZES):
            return outer
        if outer not in scope.captures:
            scope.captures[outer] = self.arena.param(outer.type)
            if outer in self.inference.containers:
                self.inference.containers[scope.captures[outer]] = self.inference.containers[outer]
        return scope.captures[outer]

    def _node(self, call: Call, scope: Scope) -> Sequence[UOp]:
        node = call.node
        standard = not domain_of(node.domain)
        if standard and node.op_type == "Constant" and (constant := self._constant(node.attribute[0])):
            return [constant]
        origin = _origin(node)
        if standard and node.op_type == "If":
            return self._if(call, scope, origin)
        if standard and has_wrong_rank(call):
            self.branches.failing.add(scope.home)
        results = self._known(call, origin) if standard and call.opset >= 7 else None
        if results is None or not all(map(_is_plain, results)):
            return self._opaque(call, scope, None, origin)
        if results[0].op not in (Op.SIZES, Op.CONST, Op.IDENTITY) and any(map(_is_dequantized, call.inputs)):
            return self._opaque(_with_constant_target(call, results[0]), scope, results, origin)
        for result in results:
            for u in (result, *result.src[:1]):
                if not u.origins and u.op not in (Op.PARAM, Op.CONST, Op.ABSENT) and u not in call.inputs:
                    u.origins = (origin,)
        return [self.rewriter.eagerly(self.eager, result) for result in results]

    def _if(self, call: Call, scope: Scope, origin: Origin) -> Sequence[UOp]:
        node, path = call.node, (*scope.path, call.node.output[0])
        taken = self.branches.taken.get(path, call.x.uniform)
        branch = next(a.g for a in node.attribute if a.name == ("then_branch" if taken else "else_branch"))
        if taken is not None and not branch.sparse_initializer and self.rewriter.claim(INLINE_IF, origin, call.x):
            inner = replace(scope, parent=scope, path=path, values={}, inlined=True)
            return self._nodes(branch, inner, [value.name for value in branch.output])
        results = self._opaque(call, scope, None, origin)
        if any(u.type.dtype is not None and u.type.shape is None for u in results):
            self.branches.doubtful[path] = scope.home
        return results

    def _constant(self, value: AttributeProto) -> UOp | None:
        if value.name == "value":
            return self.arena.const(self.model.tensor(value.t))
        if value.name in CONSTANT_TYPES:
            return self.arena.const(np.array(helper.get_attribute_value(value), CONSTANT_TYPES[value.name]))
        return None

    def _known(self, call: Call, origin: Origin) -> Sequence[UOp] | None:
        op_type, x = call.node.op_type, call.input(0)
        with contextlib.suppress(Declined):
            if x and op_type == "Identity":
                return [self.arena.make(Op.IDENTITY, (x,), type=x.type)]
            if x and op_type == "Shape" and x.type.shape is not None:
                return [self.arena.sizes(x.shape[call.attrs.get("start") : call.attrs.get("end")])]
            if x and op_type == "Size" and x.type.shape is not None:
                return [self.arena.sizes([x.count], ())]
            if x in self.elements and op_type in sequences.READERS:
                element = sequences.read(call, self.elements[x])
                return [element] if self.rewriter.claim(UNPACK, origin, element) else None
            if op_type in LIFTERS and all(
                u.op is Op.ABSENT or (u.is_typed and u.dtype in ORDINARY) for u in call.inputs
            ):
                lifted = LIFTERS[op_type](call)
                results = [lifted] if isinstance(lifted, UOp) else lifted
                return results if results[0].dtype in ORDINARY else None
        return None

    def _opaque(self, call: Call, scope: Scope, like: Sequence[UOp] | None, origin: Origin) -> Sequence[UOp]:
        node = call.node
        encoded = tuple(a.SerializeToString() for a in node.attribute if not (a.HasField("g") or a.graphs))
        twin = node.op_type, node.domain, encoded, call.inputs, tuple(map(bool, node.output))
        if twin in scope.made:
            return scope.made[twin]
        bodies: list[Body] = []
        captured: list[UOp] = []
        if like:
            guesses = [Guess(*u.type) for u in like] + [Guess()] * len(node.output)
        elif any(True for _ in subgraphs(node)):
            bodies, captured, guesses = lift_bodies(call, lambda *args: self._body(scope, node, *args))
        else:
            guesses = self.inference.results(call)
        custom = self.inference.schema(node) is None
        if custom:
            self.schemaless.update(node.output)
        arg = Node(
            node.op_type,
            tuple(self._type(guess, scope, name) if name else None for name, guess in zip(node.output, guesses)),
            encoded=encoded,
            domain=node.domain,
            overload=node.overload,
            bodies=tuple(bodies),
            identity=self.facts.now if custom or bodies or not call.opset or UNIQUE.search(node.op_type) else 0,
        )
        sources = (*call.inputs, *captured)
        results = self.arena.node(arg, sources)
        whole = self.arena.make(Op.NODE, sources, arg)
        whole.origins = whole.origins or (origin,)
        if self._has_effects(node):
            scope.effects.append(whole)
        if node.op_type in sequences.MAKERS and not custom:
            with contextlib.suppress(Declined):
                self.elements[whole] = sequences.elements_made(
                    call, self.elements.get(call.inputs[0]) if call.inputs else None
                )
        results = [self.rewriter.eagerly(self.eager, result) for result in results]
        for result, guess in zip(results, guesses):
            self._note(result, guess, scope)
        if node.op_type == "Reshape" and not custom:
            note_inferred_size(call, results[0])
        if not arg.identity:
            scope.made[twin] = results
        return results

    def _body(
        self, scope: Scope, node: NodeProto, proto: GraphProto, key: object, inputs: Sequence[Guess]
    ) -> tuple[Graph, list[UOp]]:
        inner = Scope(scope, path := (*scope.path, *node.output, key), path)
        listening, self.facts.listening = self.facts.listening, False
        self.facts.now += 1
        graph = self.graph(proto, inner, inputs)
        self.facts.listening = listening
        return graph, list(inner.captures)

    def _type(self, guess: Guess, scope: Scope, name: str) -> Type:
        """Each size that is not known becomes a symbol."""
        if guess.shape is None:
            return Type(guess.dtype)
        shape = (
            self.facts.size((*scope.path, name, axis), f"size{self.facts.now}_{axis}") if size is None else size
            for axis, size in enumerate(guess.shape)
        )
        return Type(guess.dtype, tuple(shape))

    def _note(self, value: UOp, guess: Guess, scope: Scope) -> None:
        if guess.container:
            self.inference.containers[value] = without_shapes(guess.container)
        for axis, (size, given) in enumerate(zip(value.type.shape or (), guess.shape or ())):
            if given is None and dim.atom_of(size) and not self.facts.known_before(size, self.facts.now):
                scope.unknowns.setdefault(size, Reading(value, axis))


def _origin(node: NodeProto) -> Origin:
    if node.doc_string or node.metadata_props or node.device_configurations:
        notes = {name: getattr(node, name) for name in ("metadata_props", "device_configurations")}
        return Origin(
            node.name, node.op_type, NodeProto(doc_string=node.doc_string or None, **notes).SerializeToString()
        )
    return Origin(node.name, node.op_type)


def _is_plain(u: UOp) -> bool:
    return all(isinstance(size, int) or len(size.key) <= LONGEST_SIZE for size in u.type.shape or ())


def _is_dequantized(u: UOp) -> bool:
    """The reader of such a value belongs to a quantize group, which runtimes match as it stands."""
    return isinstance(u.arg, Node) and u.arg.op_type == "DequantizeLinear"


def _with_constant_target(call: Call, lifted: UOp) -> Call:
    """Inside a quantize group a Reshape stays, but its size computations need not."""
    if call.node.op_type == "Reshape" and not call.attrs.get("allowzero"):
        (step,) = lifted.arg_as(Move).steps
        if isinstance(step, steps.Reshape) and dim.static(step.operand) is not None:
            return replace(call, inputs=(call.x, call.arena.sizes(step.operand)))
    return call
