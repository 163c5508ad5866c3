"""Turn every UOp into NODEs: the one that was read, unless a rule replaced it. Nothing folds them back."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

from shapeopt.emit.movement import write_step
from shapeopt.emit.sizes import SizeBuilder
from shapeopt.emit.spelled_out import spelled_out
from shapeopt.emit.splits import Place, find_splits
from shapeopt.emit.writer import Writer
from shapeopt.ir import dim, generate, steps
from shapeopt.ir.args import Attrs, Conv, Ints, Move, Node, Pad, Pool, Ramp, Reduce, Sizes, Type, Window
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Graph, Reading, Users, toposort, with_bodies
from shapeopt.ir.operators import operators
from shapeopt.ir.ops import ELEMENTWISE, Op
from shapeopt.ir.steps import Spelling
from shapeopt.ir.uop import SMALL_BYTES, Arena, AsRead, UOp
from shapeopt.rewrite.cost import nbytes
from shapeopt.rewrite.driver import Claim
from shapeopt.rewrite.registry import Rule
from shapeopt.rewrite.stages import lower

DROP_AXES = lower.declare("drop_reduced_axes", "A reduction drops its axes itself, where that spares a Reshape.")
SKIP_RESHAPE = lower.declare("reshape_from_source", "A Reshape of a Reshape starts from the first one's source.")
# Rules by which a target has a node written anew, and which nodes each wants.
RESPELLINGS: list[tuple[Rule, Callable[[UOp, AsRead], bool]]] = []

# A Shape node on another result could keep a runtime from fusing it with its reader.
READABLE = {"Reshape", "Slice", "Expand", "Concat", "Range", "Pad", "Resize", "Tile", "ConstantOfShape"}


def spell(graph: Graph, arena: Arena, claim: Claim = lambda *_: False) -> Graph:
    """The rules that act on the spelling itself ask `claim` first."""
    return Speller(graph, arena, claim, None).run()


class Speller:
    def __init__(self, graph: Graph, arena: Arena, claim: Claim, parent: Speller | None) -> None:
        self.graph, self.arena, self.claim, self.parent = graph, arena, claim, parent
        self.users = Users(graph)
        self.writer = Writer(arena)
        self.sizes = SizeBuilder(self.writer, self._find)
        self.lowered: dict[UOp, UOp] = {}
        self.waiting: set[UOp] = set()
        self.reshaped: dict[UOp, tuple[UOp, steps.Step]] = {}  # lowered values, and the Reshape that made each
        self.borrowed: dict[UOp, UOp] = {}  # values of the parent that are captured only for their sizes
        self.spellings = {u: u.arg.steps for u in graph.order if isinstance(u.arg, Move)}
        self.squeezed = {u: axes for u in graph.order if u.op is Op.REDUCE and (axes := self._dropped_axes(u))}
        self.splits = find_splits(self.spellings, claim)
        self.parts: dict[Place, list[UOp]] = {}  # the results of each Split, under its first slice

    def run(self) -> Graph:
        graph = self.graph
        for param in (*graph.params, *graph.captures):
            self.sizes.offer(param)
        effects, outputs = (tuple(map(self._lower, roots)) for roots in (graph.effects, graph.outputs))
        captures = (*graph.captures, *self.borrowed.values())
        return replace(graph, outputs=outputs, effects=effects, captures=captures, unknowns={})

    def _lower(self, root: UOp) -> UOp:
        for u in toposort([root], self.lowered):
            if u not in self.lowered:
                self.waiting.add(u)
                if parts := spelled_out(u):
                    for part in toposort([parts], self.lowered):
                        part.from_nodes_of(u)
                    result = self.lowered[u] = self._lower(parts)
                else:
                    result = self.lowered[u] = self._write(u, tuple([self.lowered[source] for source in u.src]))
                self.waiting.remove(u)
                if u not in self.squeezed and result.op is not Op.PARAM:
                    result.name = result.name or u.name
                _attribute(result, u)
                if len(self.users[u]) > 1 or u.op in (Op.CONCAT, Op.RAMP, Op.PAD, Op.EXPAND):
                    self.sizes.offer(result)
        return self.lowered[root]

    def _find(self, size: Dim) -> Reading | None:
        """A tensor that has `size`, lowered ahead of its turn if need be. There always is one for a symbol."""
        if size in self.sizes.readings:
            return self.sizes.readings[size]
        if reading := self.graph.unknowns.get(size) or self._first_broadcast(size):
            return Reading(self._lower(reading.value), reading.axis)
        if not self.parent or not (reading := self.parent._find(self.parent._own(size))):
            return None
        return Reading(self.borrowed.setdefault(reading.value, self.arena.param(reading.value.type)), reading.axis)

    def _own(self, size: Dim) -> Dim:
        """A symbol as this graph has it: a branch may know a higher bound for it."""

        def serial(size: Dim) -> int | None:
            return atom.symbol.serial if (atom := dim.atom_of(size)) and atom.symbol else None

        known = (*self.sizes.readings, *self.graph.unknowns) if serial(size) is not None else ()
        return next((own for own in known if serial(own) == serial(size)), size)

    def _first_broadcast(self, size: Dim) -> Reading | None:
        """The operator that broadcasts two sizes to this one, unless it waits for what is being lowered."""
        if not (atom := dim.atom_of(size)) or atom.kind != "broadcast":
            return None
        makers = (u for u in self.graph.order if u.op in ELEMENTWISE and size in u.shape)
        for u in makers:
            if all(size not in x.shape for x in u.src) and self.waiting.isdisjoint(toposort([u], self.lowered)):
                return Reading(u, u.shape.index(size))
        return None

    def _dropped_axes(self, u: UOp) -> Ints | None:
        """The axes to reduce with `keepdims=0`, if that spares the views that follow a step. They are respelled."""
        views, reduction = self.users[u], u.arg_as(Reduce)
        if reduction.pooled or self.users.escapes(u) or not all(view in self.spellings for view in views):
            return None
        others = [axis for axis in range(u.rank) if axis not in reduction.axes]
        further = steps.unit_axes(_without(u.shape, reduction.axes), views[0].shape) or ()
        axes = tuple(sorted((*reduction.axes, *(others[index] for index in further))))
        shape = _without(u.shape, axes)
        known = {view: (steps.Reshape(shape, u.shape), *self.spellings[view]) for view in views}
        dialect = self.arena.dialect
        respelled = {v: generate.cheapest(v.arg_as(Move).view, shape, dialect, known[v]) or () for v in views}
        if sum(map(len, respelled.values())) >= sum(len(self.spellings[view]) for view in views):
            return None
        added = {step.operator for steps in respelled.values() for step in steps}
        added -= {step.operator for view in views for step in self.spellings[view]}
        if not _is_read_as(u, axes) and not self.claim(DROP_AXES, u.origins, u, added):
            return None
        self.spellings |= respelled
        return axes

    def _write(self, u: UOp, src: tuple[UOp, ...]) -> UOp:
        writer, sizes = self.writer, self.sizes
        if u.op not in (Op.VIEW, Op.REDUCE) and (read := self._as_read(u)):
            return writer.as_read(read, src, [u.type])[0]
        match u.arg:
            case Node() if u.arg.bodies:
                return with_bodies(u.with_sources(src), self._body)
            case Sizes():
                return sizes.tensor(u.arg)
            case Move():
                return self._view(u, src[0], self.spellings[u])
            case Reduce():
                return self._reduce(u, u.arg, src[0])
            case Pool(kind, window, counts_pads):
                attrs = _window_attrs(window) | ({"count_include_pad": int(counts_pads)} if kind == "Mean" else {})
                return writer.node(operators(u)[0], src, u.type, **attrs)
            case Conv(window, group, padding):
                attrs = _window_attrs(window) | {"dilations": window.dilations}
                attrs |= {"output_padding": padding} if any(padding) else {}
                return writer.node(u.op.value, src, u.type, group=group, **attrs)
            case Pad(before, after, mode) if writer.opset < 11:
                return writer.node(
                    "Pad", src[:1], u.type, pads=before + after, mode=mode, value=float(u.src[1].uniform)
                )
            case Pad(before, after, mode):
                value = self.arena.absent if src[1] is u.constant(0) else src[1]
                return writer.node("Pad", (src[0], sizes.vector(before + after), value), u.type, mode=mode)
            case Ramp(start, step, length, dtype):
                bounds = (self.arena.sizes([size], (), dtype) for size in (start, start + step * length, step))
                return writer.node("Range", [self._write(bound, ()) for bound in bounds], u.type)
            case Attrs():
                return self._whole(u, src, dict(u.arg))
        return u.with_sources(src)

    def _as_read(self, u: UOp) -> AsRead | None:
        """The node that `u` is written as, if it is one of the model's own."""
        read = u.as_read
        if not read or read.operands is None or read.pieces:
            return None
        if any(not constant and (position or 0) >= len(u.src) for position, constant in read.operands):
            return None  # a Gather whose indices were folded, and then became its view
        is_respelled = any(wants(u, read) and self.claim(rule, u.origins, u, ()) for rule, wants in RESPELLINGS)
        return None if is_respelled else read

    def _body(self, body: Graph, captured: tuple[UOp, ...]) -> tuple[Graph, tuple[UOp, ...]]:
        speller = Speller(body, self.arena, self.claim, self)
        return speller.run(), (*captured, *speller.borrowed)

    def _view(self, u: UOp, x: UOp, spelling: Spelling) -> UOp:
        is_intact = u.src[0] not in self.squeezed
        for index, step in enumerate(spelling):
            if isinstance(step, steps.Reshape) and not index:
                self.sizes.offer(x)
            is_small = x.op is Op.CONST and nbytes(x) <= SMALL_BYTES and not u.as_read
            if is_small and step.view.is_static and not step.view.broadcasts:
                x = x.view(step.view)
            elif self.splits and (split := self.splits.get((u.src[0], spelling[: index + 1]))):
                if (key := (u.src[0], (*spelling[:index], *split.pieces))) not in self.parts:
                    self.parts[key] = split.write(self.writer, x)
                x = self.parts[key][split.pieces.index(step)]
            else:
                x = self._step(u, x, step, is_intact=is_intact)
            _attribute(x, u)
            if step.operator in READABLE:
                self.sizes.offer(x)
        return x

    def _step(self, u: UOp, x: UOp, step: steps.Step, *, is_intact: bool) -> UOp:
        """`is_intact` says that `u` still has the steps that it was lifted with, if it was lifted."""
        if isinstance(step, steps.Reshape) and (shortcut := self._shortcut(u, x, step)):
            (x, step), is_intact = shortcut, False
            if step.source == step.shape:
                return x
        if is_intact and (read := self._as_read(u)):
            result = self.writer.as_read(read, (x,), [u.type])[0]
        else:
            result = write_step(self.sizes, x, step, u.as_read)
        if isinstance(step, steps.Reshape):
            self.reshaped[result] = x, step
            self.sizes.offer_flattened(result, dim.product(step.source))
        return result

    def _shortcut(self, u: UOp, x: UOp, step: steps.Reshape) -> tuple[UOp, steps.Step] | None:
        """A Reshape of a Reshape starts from the first one's source, where that is no harder."""
        if x not in self.reshaped:
            return None
        source, earlier = self.reshaped[x]
        direct = steps.Reshape(earlier.source, step.target)
        is_void = direct.source == direct.target
        if not is_void and not (direct.is_safe(self.arena.dialect) and direct.computes_sizes <= step.computes_sizes):
            return None
        return (
            (source, direct) if self.claim(SKIP_RESHAPE, u.origins, u, () if is_void else [direct.operator]) else None
        )

    def _reduce(self, u: UOp, reduction: Reduce, x: UOp) -> UOp:
        dropped = self.squeezed.get(u)
        type = Type(u.dtype, _without(u.shape, dropped or ()))
        if _is_read_as(u, dropped) and (read := self._as_read(u)):
            return self.writer.as_read(read, (x,), [type])[0]
        if reduction.pooled:
            return self.writer.node(operators(u)[0], (x,), type)
        axes = dropped or reduction.axes
        # onnxruntime finds a spelled-out norm only by this axis, and opsets before 11 take no negative ones.
        axes = (-1,) if axes == (u.rank - 1,) and self.writer.opset >= 11 else axes
        return self.writer.with_list(operators(u)[0], x, "axes", axes, [type], keepdims=int(not dropped))[0]

    def _whole(self, u: UOp, src: tuple[UOp, ...], attrs: dict[str, Hashable]) -> UOp:
        if u.op is Op.GATHER:
            return self.writer.gather(src[0], src[1], u.attrs["axis"], u.type)
        if u.op is Op.EXPAND:
            src, attrs = (*src, self.sizes.vector(u.attrs["shape"])), {}
        elif u.op is Op.CLIP and self.writer.opset < 11:
            src, attrs = src[:1], {k: float(s.uniform) for k, s in zip(("min", "max"), src[1:]) if s.op is Op.CONST}
        elif u.op in (Op.LAYER_NORM, Op.RMS_NORM) and attrs["axis"] == u.rank - 1:
            attrs["axis"] = -1
        attrs.pop("op_type", None)
        return self.writer.node(operators(u)[0], src, u.type, **attrs)


def _is_read_as(u: UOp, dropped: Ints | None) -> bool:
    """Whether the model has this reduction, and drops just these axes."""
    return bool(u.as_read and dropped == (None if u.as_read.attrs.get("keepdims", 1) else u.arg_as(Reduce).axes))


def _attribute(result: UOp, u: UOp) -> None:
    node = result.src[0] if result.op is Op.PICK else result
    if node.op is Op.NODE:
        node.origins = node.origins or u.origins


def _without(shape: dim.Shape, axes: Ints) -> dim.Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _window_attrs(window: Window) -> dict[str, Hashable]:
    attrs: dict[str, Hashable] = {"kernel_shape": window.kernel, "strides": window.strides}
    attrs |= {"auto_pad": window.auto_pad} if window.auto_pad else {"pads": window.before + window.after}
    return attrs | ({"dilations": window.dilations} if set(window.dilations) != {1} else {})
