"""A Loop or a Scan, opened so that its body reads the values around it, and closed again with less in it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Attrs, Node, Type
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Body, Graph, Reading, Users, closures, inputs_of, toposort
from shapeopt.ir.loops import Carried, Loop, is_outer
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import BOOL, INT64, LEAVES, Op
from shapeopt.ir.steps import END, Cut, Slice
from shapeopt.ir.uop import Declined, UOp
from shapeopt.passes.patterns.batching import joined_along, moved_axis
from shapeopt.rewrite.size_readings import readings


class Collected(NamedTuple):
    """A result that holds one element for each turn."""

    result: UOp
    element: UOp
    axis: int = 0
    is_joined: bool = False  # the axis is one of the elements' own
    is_reversed: bool = False

    def finished(self, stack: UOp) -> UOp:
        stack = flipped(stack) if self.is_reversed else stack
        return joined_along(stack, self.axis) if self.is_joined else moved_axis(stack, 0, self.axis)


class Recurrence:
    """Its values are in terms of `turn`, the parameters of its `states`, and the values of the graph around it."""

    def __init__(self, node: UOp, users: Users) -> None:
        ((body, captured),) = closures(node)
        self.node, self.body, self.turn = node, body.graph, node.arena.param(Type(INT64, ()))
        if self.body.effects or (users.escapes(node) and len(node.arg_as(Node).outputs) > 1):
            raise Declined("it has effects")
        self.count: Dim | None = None  # None if the data may end it
        self.runs = False  # it takes at least one turn, or the model fails
        self.condition: Carried | None = None
        self.states: list[Carried] = []
        self.finals: dict[UOp, UOp] = {}  # the results that the graph reads, by the parameters of their states
        self.collected: list[Collected] = []
        self.unchanged: dict[UOp, UOp] = {}  # the results that are values from before the loop
        self.outer = {*node.src}
        self.pinned: set[UOp] = {self.turn}  # what only the body may compute, whatever its sources are
        is_single = len(node.arg_as(Node).outputs) == 1
        results = {0: node} if is_single else {pick.arg_as(int): pick for pick in users[node]}
        loop = Loop.of(node)
        given = self._read_loop(loop, results, users) if loop else self._read_scan(results)
        self._open(given | dict(zip(self.body.captures, captured)))

    @staticmethod
    def of(u: UOp, users: Users) -> Recurrence | None:
        is_scan = op_type(u) == "Scan" and u.arena.dialect.opset >= 9
        return Recurrence(u, users) if is_scan or Loop.of(u) else None

    def _read_loop(self, loop: Loop, results: Mapping[int, UOp], users: Users) -> dict[UOp, UOp]:
        """Sort the carried values by what they do. The answer has values for the parameters that need no carrying."""
        self.count, given = loop.count, dict(loop.invariants)
        if self.count is None:
            self.condition = Carried(loop.condition, self.body.params[1], self.body.outputs[0])
        for index, carried in enumerate(loop.carried):
            result = results.get(index)
            if carried.param in given:
                self.unchanged |= {result: carried.initial} if result else {}
            elif carried.collected:
                self._read_sequence(carried.collected, result, users)
            elif result or carried.param not in loop.counters:
                self.states.append(carried)
                self.finals |= {carried.param: result} if result else {}
        for param, start in loop.counters.items():
            if param not in self.finals and param.type.shape == ():
                turn = self.turn if param.dtype == INT64 else self.turn.cast(param.dtype)
                given[param] = turn if start == 0 else turn + turn.arena.sizes([start], (), param.dtype)
        self.runs |= self.count is not None and dim.at_most(1, self.count)
        for index, element in enumerate(self.body.outputs[1:]):
            if index >= len(loop.carried) and (result := results.get(index)):
                if not (result.is_typed and element.is_typed and (self.runs or _is_declared(element, result))):
                    raise Declined("the shape of a result after no turns is not known")
                self.collected.append(Collected(result, element))
        return given

    def _read_sequence(self, element: UOp, sequence: UOp | None, users: Users) -> None:
        for join in users[sequence] if sequence else ():
            if op_type(join) != "ConcatFromSequence" or not join.is_typed or not element.is_typed:
                raise Declined("a sequence is read in another way than whole")
            attrs = join.arg_as(Node).given
            is_joined = not attrs.get("new_axis", 0)
            if is_joined and (self.count is None or not self.has_outer_shape(element)):
                raise Declined("the elements of a sequence may differ in length")
            self.collected.append(Collected(join, element, attrs["axis"] % join.rank, is_joined))
            self.runs = True  # an empty sequence cannot be joined
        if sequence and users.escapes(sequence):
            raise Declined("a sequence is an output")

    def _read_scan(self, results: Mapping[int, UOp]) -> dict[UOp, UOp]:
        attrs, inputs, given = self.node.arg_as(Node).given, inputs_of(self.node), {}
        carried = len(inputs) - attrs["num_scan_inputs"]
        if not all(x.is_typed for x in (*inputs, *results.values(), *self.body.outputs)):
            raise Declined("a rank is not known")

        def setting(name: str, index: int) -> int:
            return int(attrs[name][index]) if attrs.get(name) else 0

        for index, (x, param) in enumerate(zip(inputs[carried:], self.body.params[carried:])):
            stack = moved_axis(x, setting("scan_input_axes", index) % x.rank, 0)
            stack = flipped(stack) if setting("scan_input_directions", index) else stack
            given[param], self.count = stack.gather(self.turn, axis=0), stack.shape[0]
            self.outer.add(stack)
        self.runs = True  # onnxruntime refuses an empty sequence
        self.states = list(map(Carried, inputs[:carried], self.body.params, self.body.outputs))
        for index, result in results.items():
            if index < carried:
                self.finals[self.body.params[index]] = result
            else:
                axis, is_reversed = (setting(f"scan_output_{name}", index - carried) for name in ("axes", "directions"))
                element = self.body.outputs[index]
                self.collected.append(Collected(result, element, axis % result.rank, is_reversed=bool(is_reversed)))
        return given

    def _open(self, given: dict[UOp, UOp]) -> None:
        self.pinned.update(state.param for state in self.states)
        for u in self.body.order:
            if u not in given:
                given[u] = u.with_sources(tuple(given[x] for x in u.src))
                if self._must_stay(u):
                    self.pinned.add(given[u])
        self.states = [state._replace(following=given[state.following]) for state in self.states]
        self.condition = self.condition and self.condition._replace(following=given[self.condition.following])
        self.collected = [each._replace(element=given[each.element]) for each in self.collected]
        self.unknowns = {size: Reading(given[value], axis) for size, (value, axis) in self.body.unknowns.items()}
        handed_on = [*(x for state in self.states for x in state[1:]), *(each.element for each in self.collected)]
        handed_on += [self.condition.following] if self.condition else []
        read = {u for u in toposort([*handed_on, *self.size_sources], self.outer) if u.op is Op.PARAM}
        if not all(x.is_typed for x in handed_on) or not read <= {self.turn, *(state.param for state in self.states)}:
            raise Declined("it carries something other than tensors of known rank")

    def _must_stay(self, u: UOp) -> bool:
        """Whether `u` is opaque, has a size that arises in the body, or can fail in a loop that may not run."""
        if u.op in (Op.CONST, Op.ABSENT):
            return False
        sizes = (size for part in readings([u]).values() for size in part)
        if isinstance(u.arg, Node) or not self.has_outer_shape(u) or not all(is_outer(n, self.body) for n in sizes):
            return True
        return not self.runs and u.op in (Op.DIV, Op.MOD) and u.dtype.kind in "iu"

    def has_outer_shape(self, u: UOp) -> bool:
        return u.is_typed and all(is_outer(size, self.body) for size in u.shape)

    @property
    def size_sources(self) -> list[UOp]:
        return [reading.value for reading in self.unknowns.values()]

    def varying(self, roots: Iterable[UOp]) -> list[UOp]:
        """What the body has to compute of `roots`, in order."""
        inside: dict[UOp, None] = {}
        for u in toposort(roots, self.outer):
            may_fail = u.op is Op.GATHER and not self.runs
            if u in self.pinned or may_fail or any(x in inside for x in u.src):
                inside[u] = None
        return [*inside]

    def closed(
        self, states: Sequence[Carried], elements: Mapping[UOp, Type], stacks: Mapping[UOp, UOp]
    ) -> tuple[Graph, list[UOp]]:
        """The body and the results of a loop that carries `states`, collects `elements`, and looks up `stacks`."""
        arena, conditions = self.node.arena, [self.condition.following] if self.condition else []
        roots = [*conditions, *(state.following for state in states), *elements]
        inside = set(self.varying([*roots, *self.size_sources]))
        kept = {x for x in inside if x not in stacks or x is self.turn or self._is_lookup(x)}
        order = toposort([*roots, *self.size_sources], sources=lambda u: u.src if u in kept else ())
        is_scan = op_type(self.node) == "Scan" and self.turn in order + [self.turn] * bool(stacks.keys() & set(order))
        new: dict[UOp, UOp] = {}
        captures: dict[UOp, UOp] = {}
        scanned: dict[UOp, UOp] = {}

        def within(u: UOp) -> UOp:
            if u in new or u.op in LEAVES - {Op.PARAM}:
                return new.get(u, u)
            return captures.setdefault(u, arena.param(u.type))

        for u in order:
            if is_scan and u in stacks and u in inside and u is not self.turn:
                new[u] = scanned[stacks[u]] = scanned.get(stacks[u]) or arena.param(u.type)
            elif u in kept:
                new[u] = u.with_sources(tuple(map(within, u.src)))
            elif u in inside:
                new[u] = within(stacks[u]).gather(self.turn, axis=0)
        params, outputs = [state.param for state in states], [*map(within, roots)]
        inputs, node = [state.initial for state in states], self.node.arg_as(Node)
        attrs: dict[str, int] = {}
        if scanned:
            params, inputs, attrs = [*params, *scanned.values()], [*inputs, *scanned], {"num_scan_inputs": len(scanned)}
        elif self.count is None:
            params, inputs = [self.turn, arena.param(Type(BOOL, ())), *params], [*self.node.src[:2], *inputs]
        else:
            goes_on = arena.param(Type(BOOL, ()))
            params, outputs = [self.turn, goes_on, *params], [goes_on, *outputs]
            inputs = [arena.sizes([self.count], ()), arena.const(np.array(True)), *inputs]
        unknowns = {size: Reading(within(value), axis) for size, (value, axis) in self.unknowns.items()}
        body = Graph((*params,), (*outputs,), (*captures.values(),), unknowns=unknowns)
        types = (*(self._final_type(state) for state in states), *elements.values())
        made = replace(node, op_type="Scan" if scanned else "Loop", outputs=types, bodies=(Body("body", body),))
        made = replace(made, attrs=(*attrs.items(),), encoded=(), given=Attrs(attrs))
        results = arena.node(made, (*inputs, *captures))
        arena.make(Op.NODE, (*inputs, *captures), made).from_nodes_of(self.node)
        return body, results

    def _is_lookup(self, u: UOp) -> bool:
        """Whether `u` picks this turn's slice of an outer value, as it would of a stack."""
        return (
            u.op is Op.GATHER and u.src[1] is self.turn and op_type(self.node) != "Scan" and not self.varying(u.src[:1])
        )

    def _final_type(self, state: Carried) -> Type:
        if state.param in self.finals:
            return self.finals[state.param].type
        return state.param.type if self.has_outer_shape(state.param) else Type(state.param.dtype)


def flipped(stack: UOp) -> UOp:
    return stack.step(Slice(stack.shape, (Cut(0, -1, -END, -1),)))


def _is_declared(element: UOp, result: UOp) -> bool:
    """Whether the result of no turns has the element's static sizes. Its dynamic ones are then 0."""
    sizes = zip(element.shape, result.shape[1:])
    return result.rank == element.rank + 1 and all(own == size for own, size in sizes if isinstance(own, int))


def substituted(roots: Sequence[UOp], values: Mapping[UOp, UOp], known: Container[UOp]) -> list[UOp]:
    new = dict(values)
    for u in toposort(roots, known):
        new.setdefault(u, u.with_sources(tuple(new.get(x, x) for x in u.src)))
    return [new.get(root, root) for root in roots]
