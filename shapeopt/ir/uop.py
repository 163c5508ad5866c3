"""The node of the graph, and the arena that interns it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shapeopt.ir import dim, generate, steps
from shapeopt.ir.args import Attrs, Move, Node, Pad, Ramp, Reduce, Sizes, Type
from shapeopt.ir.arithmetic import Arithmetic
from shapeopt.ir.dim import Dim, Shape
from shapeopt.ir.ops import BOOL, INT64, PREDICATES, Op, Relation, broadcast_shapes, relation_of, result_shape
from shapeopt.ir.steps import Dialect, Step
from shapeopt.ir.tensor import Array, DType, Tensor
from shapeopt.ir.view import View

Arg = TypeVar("Arg")
NO_ATTRS = Attrs()
SMALL_BYTES = 1024  # constants up to this size are interned by value
MOST_SCANNED = 1 << 16  # a larger constant is not read just to see whether it is uniform


class Declined(Exception):
    """A rule saw its pattern and has a reason to leave it."""


class Origin(NamedTuple):
    """A node of the original model."""

    name: str
    op_type: str
    annotations: bytes = b""  # its doc string, metadata and the like


class Operand(NamedTuple):
    """An input of a node as it was read: one of its UOp's sources, or else a constant that went into the `arg`."""

    position: int | None
    constant: UOp | None


@dataclass(frozen=True, eq=False)
class AsRead:
    """How the model wrote the node that a UOp was lifted from. It is written so again, unless a rule replaces it."""

    op_type: str
    encoded: tuple[bytes, ...]
    attrs: Attrs  # the same, decoded
    operands: tuple[Operand, ...] | None  # None if they are sizes, which are built anew
    pieces: steps.Spelling = ()  # of a Split, the slice that each output is


class UOp(Arithmetic):
    """One value. Equal work is one object, so `is` is equality."""

    __slots__ = (
        "arena", "arg", "as_read", "dtype", "is_constant", "is_typed", "name", "op", "origins", "rank", "shape", "src",
        "type",
    )  # fmt: skip

    def __init__(self, arena: Arena, op: Op, src: tuple[UOp, ...], arg: Hashable, type: Type) -> None:
        self.arena, self.op, self.src, self.arg, self.type = arena, op, src, arg, type
        self.is_constant: bool = _is_constant(op, src, arg)
        # Rules read these all the time, so they are no properties. One that is not known is left unset.
        dtype, shape = type
        if dtype is not None:
            self.dtype: DType = dtype
        if shape is not None:
            self.shape: Shape = shape
            self.rank: int = len(shape)
        self.is_typed = dtype is not None and shape is not None  # true around every Op that rules know
        # Labels, which are not part of the identity.
        self.name = ""
        self.origins: tuple[Origin, ...] = ()
        self.as_read: AsRead | None = None

    def __repr__(self) -> str:
        return f"UOp({self.op.name} {self.type.dtype}{self.type.shape})"

    @property
    def count(self) -> Dim:
        return View.identity(self.shape).extent

    @property
    def is_reshape(self) -> bool:
        """Whether it is a view that leaves each element of its source in place."""
        return isinstance(self.arg, Move) and self.arg.view.is_reshape

    @property
    def relation(self) -> Relation:
        return relation_of(self.op, tuple([s.shape for s in self.src]), self.arg)

    def arg_as(self, kind: type[Arg]) -> Arg:
        assert isinstance(self.arg, kind)
        return self.arg

    @property
    def attrs(self) -> Attrs:
        return self.arg_as(Attrs)

    @property
    def values(self) -> Array:
        return self.arg_as(Tensor).array()

    @property
    def uniform(self) -> Any:
        """The one value that all elements are known to have, or None."""
        if self.op in (Op.VIEW, Op.EXPAND) and self.src[0].op is Op.CONST:
            return self.src[0].uniform
        if not isinstance(self.arg, Tensor) or not 0 < self.arg.size <= MOST_SCANNED or self.dtype.kind not in "biuf":
            return None
        return _only_value(self)

    @property
    def dims(self) -> Shape | None:
        """The elements of a small integer tensor, if they are known."""
        if isinstance(self.arg, Sizes):
            return self.arg.values
        if isinstance(self.arg, Tensor) and self.dtype.kind in "iu" and self.arg.nbytes <= SMALL_BYTES:
            return tuple(self.values.reshape(-1).tolist())
        return None

    def with_sources(self, src: tuple[UOp, ...]) -> UOp:
        """The same value, from sources that are the same values."""
        if src == self.src:
            return self
        return self.arena.make(self.op, src, self.arg, self.type).labelled_like(self).written_like(self)

    def written_like(self, other: UOp) -> UOp:
        """Mark this as the very node that `other` is."""
        self.as_read = self.as_read or other.as_read
        return self

    def labelled_like(self, other: UOp) -> UOp:
        self.name = self.name or other.name
        return self.from_nodes_of(other)

    def from_nodes_of(self, other: UOp) -> UOp:
        """Mark this as what became of the nodes behind `other`, though it is another value."""
        self.origins = self.origins or other.origins
        return self

    def redo(self, *src: UOp) -> UOp:
        """This operator applied to other sources."""
        return self.arena.make(self.op, src, self.arg)

    def apply(self, op: Op, *others: UOp | float, **attrs: Hashable) -> UOp:
        operands = (other if isinstance(other, UOp) else self.constant(other) for other in others)
        return self.arena.make(op, (self, *operands), Attrs(attrs))

    def constant(self, values: Any) -> UOp:
        """A constant of this value's element type."""
        return self.arena.const(np.asarray(values, self.dtype))

    def reduce(self, kind: str, axes: Iterable[int]) -> UOp:
        axes = tuple(sorted(axes))
        return self.arena.make(Op.REDUCE, (self,), Reduce(kind, axes)) if axes else self

    def step(self, step: Step) -> UOp:
        """Exactly this operator, with nothing folded."""
        return self.arena.make(Op.VIEW, (self,), Move(step.view, (step,)))

    def reshape(self, shape: Sequence[Dim]) -> UOp:
        return self.view(View.identity(tuple(shape)))

    def transpose(self, perm: Sequence[int]) -> UOp:
        return self.view(View.transpose(self.shape, perm))

    def narrow(self, axis: int, start: Dim, end: Dim) -> UOp:
        return self.view(steps.Slice(self.shape, (steps.Cut(axis, start, end),)).view)

    def pad(self, before: Sequence[Dim], after: Sequence[Dim], fill: UOp | None = None, mode: str = "constant") -> UOp:
        pad = Pad((*before,), (*after,), mode)
        return self.arena.make(Op.PAD, (self, fill or self.constant(0)), pad) if pad.axes else self

    def parts(self, axis: int) -> tuple[UOp, ...]:
        """The operands, if this is a Concat along `axis`. Otherwise it is its only part."""
        return self.src if self.op is Op.CONCAT and self.attrs["axis"] == axis else (self,)

    def expand(self, shape: Shape) -> UOp:
        """Broadcast against `shape`, as ONNX's Expand does."""
        result = broadcast_shapes(self.shape, shape)
        pairs = list(zip((1,) * (len(result) - self.rank) + self.shape, result))
        if all(old in (1, new) for old, new in pairs):
            return self.view(View.expand(self.shape, result))
        return self.apply(Op.EXPAND, shape=tuple(dim.broadcast_partner(new, old) for old, new in pairs))

    def view(self, view: View, *, compose: bool = False) -> UOp:
        """Folds into a constant, and joins an earlier view if that adds no work or `compose` says so."""
        if view.is_reshape and view.shape == self.shape:
            return self
        if self.op is Op.CONST and view.is_static and not view.broadcasts:
            return self.arena.derive(view.apply, (self,), view.shape, key=view)
        alone = generate.cheapest(view, self.shape, self.arena.dialect)
        if isinstance(self.arg, Move) and (both := self.arg.view.then(view)):
            source, known = self.src[0], None if alone is None else self.arg.steps + alone
            joined = generate.cheapest(both, source.shape, self.arena.dialect, known)
            if joined is not None and (compose or alone is None or steps.moved(joined) <= steps.moved(alone)):
                return source.moved(both, joined)
        if alone is None:
            raise Declined("no operators spell the view that it needs")
        return self.moved(view, alone)

    def moved(self, view: View, spelling: steps.Spelling) -> UOp:
        return self.arena.make(Op.VIEW, (self,), Move(view, spelling)) if spelling else self


class Arena:
    """Makes and interns the UOps of one model."""

    def __init__(self, dialect: Dialect, evaluate: Callable[[UOp], list[Array] | None]) -> None:
        """`evaluate` runs an operator whose sources are constants, if a runtime can."""
        self.dialect, self.evaluate = dialect, evaluate
        self.memo: dict[Hashable, Any] = {}  # for answers that are costly to find
        self.inputs: set[UOp] = set()  # the parameters that the user feeds
        self.misinferred: set[int] = set()  # the serials of the sizes for which onnx infers a wrong number
        self.derivations: dict[UOp, tuple[Any, ...]] = {}  # the key and the sources of each derived constant
        self.finite_inputs = True  # whether rules may take those to hold no infinity and no NaN
        self.keeps_quantize_groups = True  # whether the reader of a dequantized value is lifted as a NODE
        self._interned: dict[Hashable, UOp] = {}
        self.absent = self.make(Op.ABSENT, (), None, Type(None, ()))

    def make(self, op: Op, src: tuple[UOp, ...], arg: Hashable = NO_ATTRS, type: Type | None = None) -> UOp:
        key = op, src, arg
        if (found := self._interned.get(key)) is None:
            found = self._interned[key] = UOp(self, op, src, arg, type or _result_type(op, src, arg))
        return found

    def param(self, type: Type) -> UOp:
        return UOp(self, Op.PARAM, (), None, type)

    def const(self, data: Array | Tensor) -> UOp:
        key: Hashable = data if isinstance(data, Tensor) else None
        if data.nbytes <= SMALL_BYTES and not data.dtype.hasobject:
            data = np.array(data.array() if isinstance(data, Tensor) else data)
            key = data.dtype, data.shape, data.tobytes()
        tensor = data if isinstance(data, Tensor) else Tensor.of(data)
        if (found := self._interned.get(key := key or tensor)) is None:
            found = self._interned[key] = UOp(self, Op.CONST, (), tensor, Type(tensor.dtype, tensor.shape))
        return found

    def derive(
        self, compute: Callable[..., Array], src: Sequence[UOp], shape: Shape, key: Hashable, dtype: DType | None = None
    ) -> UOp:
        """The constant `compute(*src)`. Equal keys mean equal functions, so shared weights stay shared."""
        if (found := self._interned.get(key := (key, *src))) is None:
            sizes = dim.static(shape)
            assert sizes is not None
            tensor = Tensor.derived(
                src[0].dtype if dtype is None else dtype, sizes, compute, [s.arg_as(Tensor) for s in src]
            )
            found = self._interned[key] = self.const(tensor)
            self.derivations.setdefault(found, key)
        return found

    def sizes(self, values: Iterable[Dim], shape: tuple[int, ...] | None = None, dtype: DType = INT64) -> UOp:
        """An integer tensor, a vector unless `shape` says otherwise; a constant if it can be."""
        values = tuple(values)
        shape = (len(values),) if shape is None else shape
        if dim.static(values) is not None:
            return self.const(np.array(values, INT64).astype(dtype).reshape(shape))
        return self.make(Op.SIZES, (), Sizes(values, Type(dtype, shape)), Type(dtype, shape))

    def ramp(self, length: Dim, start: int = 0) -> UOp:
        return self.make(Op.RAMP, (), Ramp(start, 1, length, INT64))

    def operator(
        self, op_type: str, inputs: Sequence[UOp | None], types: Sequence[Type | None], domain: str = "", **attrs: Any
    ) -> list[UOp]:
        """The outputs of a new operator that has no Op of its own. None stands for what is left out."""
        src = [x or self.absent for x in inputs]
        while src and src[-1] is self.absent:
            src.pop()
        return self.node(Node(op_type, (*types,), (*attrs.items(),), given=Attrs(attrs), domain=domain), (*src,))

    def node(self, node: Node, src: tuple[UOp, ...]) -> list[UOp]:
        """The outputs of an opaque operator."""
        if len(node.outputs) == 1:
            return [self.make(Op.NODE, src, node, node.outputs[0] or Type())]
        made = self.make(Op.NODE, src, node, Type())
        return [self.make(Op.PICK, (made,), index, type or Type()) for index, type in enumerate(node.outputs)]


def memoized(function: Callable[[UOp], Arg]) -> Callable[[UOp], Arg]:
    """Remember the answers in the arena, so that they go when it does."""

    @wraps(function)
    def remembered(u: UOp) -> Arg:
        known: dict[UOp, Arg] = u.arena.memo.setdefault(function, {})
        if u not in known:
            known[u] = function(u)
        return known[u]

    return remembered


@memoized
def _only_value(constant: UOp) -> Any:
    flat = constant.values.reshape(-1)
    is_uniform = (flat == flat[0]).all() and (flat[0] or flat.tobytes() == flat[:1].tobytes() * flat.size)
    return flat[0].item() if is_uniform else None


def opaque(op_type: str, inputs: Sequence[UOp], type: Type, **attrs: Any) -> UOp:
    return inputs[0].arena.operator(op_type, inputs, [type], **attrs)[0]


def concat(parts: Iterable[UOp], axis: int) -> UOp:
    first, *rest = parts
    return first.apply(Op.CONCAT, *rest, axis=axis) if rest else first


def origins_of(values: Iterable[UOp]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for u in values for origin in u.origins))


def _is_constant(op: Op, src: tuple[UOp, ...], arg: Hashable) -> bool:
    """Whether the value is the same in every run."""
    for source in src:
        if not source.is_constant:
            return False
    if op in (Op.PARAM, Op.SIZES):
        return False
    match arg:
        case Node():
            return not arg.identity
        case Move():
            return arg.view.is_static
        case Ramp():
            return dim.static((arg.start, arg.length)) is not None
        case Pad():
            return dim.static(arg.before + arg.after) is not None
        case Attrs():
            return dim.static(arg.get("shape", ())) is not None
    return True


def _result_type(op: Op, src: tuple[UOp, ...], arg: Hashable) -> Type:
    if isinstance(arg, Ramp):
        return Type(arg.dtype, (arg.length,))
    if op is Op.CAST and isinstance(arg, Attrs):
        return Type(arg["to"], src[0].shape)
    dtype = BOOL if op in PREDICATES else src[op is Op.WHERE].dtype
    return Type(dtype, result_shape(op, tuple([s.shape for s in src]), arg))
