"""Keep an image in tile order from one fast convolution to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from shapeopt.ir import dim
from shapeopt.ir.graph import Users, toposort
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import UOp
from shapeopt.passes.patterns.resizes import upsampling_factors
from shapeopt.rewrite.ledger import Proposal
from shapeopt.targets.ort_cpu.nchwc import can_block, channelwise, follows_conv
from shapeopt.targets.ort_cpu.winograd.links import Link, joins_channels, link_of, sized_like
from shapeopt.targets.ort_cpu.winograd.rows import Rows

MOST_LINKS = 48  # that are looked at, before one convolution or after it
MOST_POINTWISE = 1  # Convs in a row. NCHWc fuses their biases and activations, which soon repays the way there
LEAST_WIDTH = 32  # channels of a row that is worth an index of its own
MOST_INNER = 3  # operators of one link


class Chain:
    """The part of the graph around one convolution that is computed on rows."""

    def __init__(self, conv: UOp, users: Users) -> None:
        self._conv, self._users = conv, users
        self._known: dict[UOp, Rows] = conv.arena.memo.setdefault(Rows, {})  # by the images made of them
        self._rows: dict[UOp, Rows] = {}
        self._inner: set[UOp] = set()

    def proposal(self, convolve: Callable[[Rows], Rows]) -> Proposal:
        self._keep(self._conv, convolve(self._source(self._conv.src[0])))
        self._continue_after(self._conv)
        return {u: self._left(u) for u in self._users.exits(self._rows, self._inner | self._rows.keys())}

    def _source(self, x: UOp) -> Rows:
        width = math.gcd(*(dim.number(part.shape[1]) for part in x.src)) if joins_channels(x) else 0
        if width < LEAST_WIDTH or not self._users.only(x):
            self._join_earlier(x)
            return self._entered(x)
        for part in x.src:
            self._join_earlier(part)
        self._inner.add(x)
        return Rows.side_by_side(sized_like(x, [self._entered(part) for part in x.src]), width)

    def _in_rows(self, u: UOp) -> Rows | None:
        return self._rows.get(u) or self._known.get(self._users.replaced.get(u, u))

    def _entered(self, u: UOp) -> Rows:
        if rows := self._in_rows(u):
            return rows
        # The Transpose joins an earlier view, and so reads the source of that, which may be gone.
        return Rows.of(u.with_sources((self._users.replaced.get(u.src[0], u.src[0]),)) if u.op is Op.VIEW else u)

    def _left(self, u: UOp) -> UOp:
        image = self._rows[u].image()
        if self._meets_blocked(u):  # onnxruntime takes the Transpose into its reordering only for a Conv
            image = channelwise(image)
        self._known[image] = self._rows[u]
        self._attribute([image], u)
        return image

    def _meets_blocked(self, u: UOp) -> bool:
        """Whether `u` alone would keep a Concat out of NCHWc."""
        if not (concat := self._users.only(u)) or not joins_channels(concat) or not all(map(can_block, concat.src)):
            return False
        return all(follows_conv(x) and not self._in_rows(x) for x in concat.src if x is not u)

    def _keep(self, u: UOp, rows: Rows) -> None:
        self._rows[u] = rows
        self._attribute(rows.strips, u)

    def _attribute(self, values: Iterable[UOp], u: UOp) -> None:
        """Each new operator stands for one old one, so that the tuner can tell the times of a chain's layers apart."""
        for new in toposort(values, sources=lambda new: () if new.origins or new in self._users else new.src):
            if new.op is not Op.CONST and new not in self._users:
                new.from_nodes_of(u)

    def _add(self, u: UOp, link: Link) -> None:
        self._keep(u, link.compute(*map(self._entered, link.images)))
        self._inner.update(link.inner)

    def _join_earlier(self, x: UOp) -> None:
        """Take in the links by which the rows of earlier convolutions lead to `x`."""
        links: dict[UOp, Link] = {}

        def operands(u: UOp) -> list[UOp]:
            if len(links) < MOST_LINKS and not self._in_rows(u) and (link := link_of(u, self._users)):
                links[u] = link
            return list(links[u].images) if u in links else []

        products: dict[UOp, int] = {}  # the fewest pointwise Convs on the way from such rows
        for u in toposort([x], sources=operands):
            if self._in_rows(u):
                products[u] = 0
            elif u in links and (ways := [products[image] for image in links[u].images if image in products]):
                count = min(ways) + (u.op is Op.CONV and not links[u].is_free)
                products |= {u: count} if count <= MOST_POINTWISE else {}
        if upsampling_factors(x):  # the Gather does that for free, wherever the small image comes from
            products[x] = 0
        taken = links.keys() & products.keys()
        for u in toposort([x], sources=lambda u: links[u].images if u in taken else ()):
            if u in taken:
                self._add(u, links[u])

    def _continue_after(self, conv: UOp) -> None:
        """Take in the free links that follow. An activation left outside would keep the last Transpose from fusing."""
        found = [conv]
        for value in found:
            for u in self._near(value):
                if len(found) > MOST_LINKS or self._in_rows(u) or not (link := link_of(u, self._users)):
                    continue
                if link.is_free and all(self._is_at_hand(image) for image in link.images) and value in link.images:
                    self._add(u, link)
                    found.append(u)

    def _is_at_hand(self, image: UOp) -> bool:
        """Whether it is in rows, or was brought there for a fast convolution, as a residual is."""
        readers = (u for u in self._users[image] if u.op is Op.CONV)
        return bool(self._in_rows(image)) or any(map(self._in_rows, readers))

    def _near(self, value: UOp) -> list[UOp]:
        """The values at which a link from `value` could end."""
        near = list(last := self._users[value])
        for _ in range(MOST_INNER):
            near += (last := [user for u in last if (user := self._users.only(u))])
        return near
