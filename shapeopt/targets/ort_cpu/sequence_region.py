"""The operators on sequences that can stay in NCHWc together, once each sequence is an image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Pool, Window
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import FLOAT32, Op
from shapeopt.ir.steps import Reshape
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.linear import Linear
from shapeopt.rewrite.facts import may_be_infinite
from shapeopt.rewrite.ledger import Proposal
from shapeopt.targets.cpu import CPU
from shapeopt.targets.cpu_time import is_depthwise
from shapeopt.targets.ort_cpu.nchwc import BLOCKED_ACTIVATIONS, FUSED_ONLY, channelwise, has_whole_blocks
from shapeopt.targets.ort_cpu.sequence_rows import Halo, HaloRows, OneRow

JOINS = (Op.ADD, Op.SUM, Op.MUL, Op.CONCAT)


def window_of(u: UOp) -> Window | None:
    return u.arg.window if isinstance(u.arg, Conv | Pool) else None


def operands(u: UOp) -> tuple[UOp, ...]:
    """The sources that are sequences."""
    return u.src if u.op in JOINS else u.src[:1]


def can_join(u: UOp) -> bool:
    """Whether onnxruntime would keep `u` in NCHWc if its sequences were images."""
    if u.op not in (Op.CONV, Op.POOL, Op.BATCH_NORM, *JOINS, *BLOCKED_ACTIVATIONS, *FUSED_ONLY):
        return False
    if u.dtype != FLOAT32 or any(x.rank != 3 or x.is_constant or not has_whole_blocks(x) for x in operands(u)):
        return False
    if isinstance(u.arg, Conv):
        is_whole = not any(dim.number(size) % CPU.block for size in (u.src[1].shape[1], u.shape[1] // u.arg.group))
        return bool(Linear.of(u)) and (u.arg.group == 1 or is_depthwise(u) or is_whole)
    if isinstance(u.arg, Pool):
        fits = u.arg.window.dilations == (1,) and dim.at_most(0, u.arg.window.slack(0, u.src[0].shape[2]))
        return fits and (u.arg.kind != "Max" or not may_be_infinite(u.src[0]))
    if u.op is Op.CONCAT:
        return bool(u.attrs["axis"] == 1)
    parameters = u.src[len(operands(u)) :]
    return all(x.shape == u.shape for x in operands(u)) and all(x.op in (Op.CONST, Op.ABSENT) for x in parameters)


def keeps_length(u: UOp) -> bool:
    window = window_of(u)
    return not window or (window.strides == (1,) and not window.auto_pad and u.shape[2] == u.src[0].shape[2])


@dataclass(frozen=True)
class Region:
    members: dict[UOp, None]  # each after its sources
    users: Users

    @staticmethod
    def around(seed: UOp, joins: Callable[[UOp], bool], users: Users) -> Region:
        """All that is connected, less what would only add ways into the layout."""

        def near(u: UOp) -> list[UOp]:
            readers = (reader for x in (u, *operands(u)) for reader in users[x])
            return [other for other in (*operands(u), *readers) if joins(other)]

        connected = dict.fromkeys(toposort([seed], sources=near))
        order = toposort(connected, sources=lambda u: [x for x in operands(u) if x in connected])
        region = Region(dict.fromkeys(order), users)
        pending = list(order)
        for u in pending:
            if u in region.members and region._is_loose(u):
                del region.members[u]
                pending += near(u)
        return region

    def _readers(self, x: UOp) -> list[UOp]:
        return [reader for reader in self.users[x] if reader in self.members]

    def _is_loose(self, u: UOp) -> bool:
        if u.op is Op.CONV:
            return False
        outside = [x for x in operands(u) if x not in self.members]
        if not self._readers(u):
            return bool(outside) or self._needs_conv(u)
        return len(outside) == len(operands(u)) and any(self._readers(x) == [u] for x in outside)

    def _needs_conv(self, u: UOp) -> bool:
        """Whether `u` is blocked only as part of a Conv, and has none."""
        x = u.src[0]
        return u.op in FUSED_ONLY and not (x.op is Op.CONV and x in self.members and self.users.only(x))

    def _is_reordered_by_reader(self, entry: UOp) -> bool:
        """Only a window brings its input into the layout, and only for itself."""
        return all(window_of(reader) or self._needs_conv(reader) for reader in self._readers(entry))

    @cached_property
    def convs(self) -> list[UOp]:
        return [u for u in self.members if u.op is Op.CONV]

    @cached_property
    def entries(self) -> list[UOp]:
        return list(dict.fromkeys(x for u in self.members for x in operands(u) if x not in self.members))

    @cached_property
    def exits(self) -> list[UOp]:
        return self.users.exits(self.members, self.members)

    @cached_property
    def copied(self) -> list[UOp]:
        """The values that get a depthwise Conv by 1."""
        entered = [x for x in self.entries if not self._is_reordered_by_reader(x)]
        return entered + [u.src[0] for u in self.members if self._needs_conv(u)]

    @cached_property
    def halo(self) -> Halo:
        """For a region that keeps its length."""
        halos: dict[UOp, Halo] = {}
        for u in self.members:
            before, after = map(max, zip(*(halos.get(x, Halo()) for x in operands(u))))
            window = window_of(u) or Window.plain((1,))
            halos[u] = Halo(before + window.before[0], after + window.after[0])
        return Halo(*map(max, zip(*halos.values())))

    def as_images(self, layout: OneRow | HaloRows) -> Proposal:
        new = {x: layout.enter(x) for x in self.entries}
        new = {x: image if self._is_reordered_by_reader(x) else channelwise(image) for x, image in new.items()}
        for u in self.members:
            images = [channelwise(new[x]) if self._needs_conv(u) else new[x] for x in operands(u)]
            new[u] = _on_images(u, images).from_nodes_of(u)
        return {u: layout.leave(new[u]) for u in self.exits}


def _on_images(u: UOp, images: list[UOp]) -> UOp:
    parameters = list(u.src[len(images) :])
    if not isinstance(u.arg, Conv | Pool):
        return u.redo(*images, *parameters)
    old = u.arg.window
    window = Window(
        (1, *old.kernel), (1, *old.strides), (1, *old.dilations), (0, *old.before), (0, *old.after), old.auto_pad
    )
    if isinstance(u.arg, Pool):
        return u.arena.make(Op.POOL, (*images,), replace(u.arg, window=window, whole=True))
    filters, bias = parameters
    # As an expression, filters that several regions share need no room until all are done.
    filters = filters.step(Reshape(filters.shape, (*filters.shape[:2], 1, filters.shape[2])))
    return u.arena.make(Op.CONV, (*images, filters, bias), Conv(window, u.arg.group))
