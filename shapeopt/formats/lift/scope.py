"""What names mean while a graph is lifted, and what it has gathered so far."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from onnx import TypeProto

from shapeopt.formats.lift.guess import PartialType
from shapeopt.ir import dim
from shapeopt.ir.args import Sizes, Type
from shapeopt.ir.dim import Dim
from shapeopt.ir.graph import Reading
from shapeopt.ir.implied import ImpliedSizes
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Arena, UOp

Path = tuple[Hashable, ...]  # names a graph, and is the same in every lift of a model


@dataclass
class Scope:
    arena: Arena
    implied: ImpliedSizes
    containers: dict[UOp, TypeProto]  # the types of the values that are no tensors, in any graph
    parent: Scope | None = None
    path: Path = ()
    home: Path = ()  # the graph that its nodes go into: the parent's, for a branch that is inlined
    repeats: bool = False  # it is a loop's body, or lies in one
    values: dict[str, UOp] = field(default_factory=dict)
    captures: dict[UOp, UOp] = field(default_factory=dict)  # from the parent's value to our parameter
    effects: list[UOp] = field(default_factory=list)
    unknowns: dict[Dim, Reading] = field(default_factory=dict)
    made: dict[Hashable, Sequence[UOp]] = field(default_factory=dict)  # so that equal NODEs share unknown sizes
    seen: set[UOp] = field(default_factory=set)  # what its other nodes were lifted to

    def body(self, path: Path, *, repeats: bool) -> Scope:
        return Scope(self.arena, self.implied, self.containers, self, path, path, self.repeats or repeats)

    def inlined(self, path: Path) -> Scope:
        """It has names of its own, and shares the rest."""
        return replace(self, parent=self, path=path, values={})

    def define(self, name: str, value: UOp) -> None:
        self.values[name] = value
        # A branch's names may mean something else in the graph that it joins.
        if not (value.name or value.op is Op.PARAM) and (self.path is self.home or value.op is Op.CONST):
            value.name = name

    def lookup(self, name: str) -> UOp:
        if name in self.values:
            return self.values[name]
        if not name:
            return self.arena.absent
        assert self.parent, f"{name} is not defined"
        outer = self.parent.lookup(name)
        if self.path is not self.home or outer.op is Op.CONST:
            return outer
        # A branch may know more of a size than the graph around it does.
        if isinstance(outer.arg, Sizes):
            return self.arena.sizes(map(self.implied.resolved, outer.arg.values), dim.static(outer.shape), outer.dtype)
        if outer not in self.captures:
            shape = outer.type.shape and tuple(map(self.implied.resolved, outer.shape))
            self.captures[outer] = self.arena.param(Type(outer.type.dtype, shape))
            if outer in self.containers:
                self.containers[self.captures[outer]] = self.containers[outer]
        return self.captures[outer]

    def parameter(self, name: str, guess: PartialType) -> UOp:
        param = self.values[name] = self.arena.param(self.type_of(name, guess))
        param.name = name
        self.note(param, guess)
        return param

    def type_of(self, name: str, guess: PartialType, maker: str = "") -> Type:
        """Each size that is not known becomes a symbol, named after the operator that makes it or else its tensor."""
        if guess.shape is None:
            return Type(guess.dtype)
        shape = (
            self.implied.size((*self.path, name, axis), f"{maker or name}_dim{axis}", *guess.typical[axis:][:1])
            if size is None
            else size
            for axis, size in enumerate(guess.shape)
        )
        return Type(guess.dtype, tuple(shape))

    def note(self, value: UOp, guess: PartialType) -> None:
        """Remember what a Type has no room for: a container's contents, and where new symbols can be read."""
        if guess.container:
            self.containers[value] = guess.container
        for axis, (size, given) in enumerate(zip(value.type.shape or (), guess.shape or ())):
            if given is None and dim.atom_of(size) and not self.implied.known_before(size, self.implied.now):
                self.unknowns.setdefault(size, Reading(value, axis))
