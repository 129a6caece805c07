"""Which heads of which blocks go from which prefill rank to which decode rank, and in what order.

It reads only cache specs, so a plane is just bytes: one cell for each token and head.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from ..cache.resume import transfer_start
from ..cache.spec import CachePlane, CacheSpec
from ..dtypes import Layout
from ..errors import HexinferError
from ..planning.sharding import kv_heads_of

MESSAGE_BYTES = 8 << 20
"""Part of the wire format. Large enough to hide a round trip, small enough to overlap staging."""


@attrs.frozen
class Side:
    """How one server stores the cache."""

    size: int
    layout: Layout
    block_size: int


class Piece(NamedTuple):
    """Some heads of some tokens of one plane. Heads are numbered as in the whole model."""

    layer: int
    plane: CachePlane
    heads: range
    tokens: range

    @property
    def cell_bytes(self) -> int:
        return self.plane.width * self.plane.dtype.size

    @property
    def nbytes(self) -> int:
        return len(self.tokens) * len(self.heads) * self.cell_bytes


class Message(NamedTuple):
    sender: int
    receiver: int
    pieces: Sequence[Piece]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


class Runs(NamedTuple):
    """A piece in wire order. Seen as rows of `cells` cells, a rank's plane holds it in `rows`."""

    cells: int
    rows: list[int]


def sent_tokens(tokens: range, windows: Sequence[int | None]) -> list[range]:
    """For each layer, those of a transfer's positions that it sends."""
    end = tokens.stop
    return [range(max(tokens.start, transfer_start(end, window)), end) for window in windows]


@attrs.frozen
class TransferPlan:
    specs: Sequence[CacheSpec]
    """The whole model's, not a rank's."""
    prefill: Side
    decode: Side
    message_bytes: int = MESSAGE_BYTES
    windows: Sequence[int | None] = ()
    """By layer, if any has one."""

    @property
    def page(self) -> int:
        """Tokens that lie within one block on both sides."""
        return math.gcd(self.prefill.block_size, self.decode.block_size)

    @property
    def wire_layout(self) -> Layout:
        """The order within a page."""
        both_nhd = self.prefill.layout is self.decode.layout is Layout.NHD
        return Layout.NHD if both_nhd else Layout.HND

    def lies_by_token(self, side: Side) -> bool:
        """Whether that side's runs of a piece end with each token, and so are short."""
        narrowed = side.size < max(self.prefill.size, self.decode.size)
        return side.layout is Layout.NHD and (self.wire_layout is Layout.HND or narrowed)

    def sources(self, heads: int, receiver: int) -> dict[int, range]:
        """For a plane of that many heads, those that `receiver` takes from each prefill rank."""
        holders: dict[range, list[int]] = {}
        for sender in range(self.prefill.size):
            holders.setdefault(kv_heads_of(heads, self.prefill.size, sender), []).append(sender)
        wanted, sources = kv_heads_of(heads, self.decode.size, receiver), {}
        for held, senders in holders.items():
            if shared := range(max(held.start, wanted.start), min(held.stop, wanted.stop)):
                # Ranks that hold copies of a head share the work.
                sources[senders[receiver % len(senders)]] = shared
        if sum(map(len, sources.values())) != len(wanted):
            raise HexinferError(
                f"{self.prefill.size} ranks cannot share {heads} KV heads. "
                "Check the prefill server's --tensor-parallel-size."
            )
        return sources

    def messages(
        self, tokens: range, *, sender: int | None = None, receiver: int | None = None
    ) -> list[Message]:
        """Those of one rank, or all. Every rank follows one order, so none waits in a circle."""
        counts = {plane.heads for spec in self.specs for plane in spec.planes}
        routes: dict[tuple[int, int], dict[int, range]] = {}
        for to in range(self.decode.size) if receiver is None else (receiver,):
            for count in counts:
                for source, heads in self.sources(count, to).items():
                    if sender in (None, source):
                        routes.setdefault((source, to), {})[count] = heads
        queues = [
            [Message(*route, pieces) for pieces in self._packed(self._pieces(tokens, heads))]
            for route, heads in sorted(routes.items())
        ]
        return [each for turn in itertools.zip_longest(*queues) for each in turn if each]

    def runs(self, side: Side, rank: int, piece: Piece, blocks: Sequence[int]) -> Runs:
        """Where a rank keeps a piece, if position `p` is in `blocks[p // block size]`."""
        held = kv_heads_of(piece.plane.heads, side.size, rank)
        heads = range(piece.heads.start - held.start, piece.heads.stop - held.start)
        size, count, page = side.block_size, len(held), min(self.page, len(piece.tokens))
        run_tokens, run_heads = self._run_shape(side, count, heads, page)
        cells = run_tokens * run_heads
        token_stride, head_stride = (1, size) if side.layout is Layout.HND else (count, 1)
        by_token = [token * token_stride for token in range(0, page, run_tokens)]
        by_head = [head * head_stride for head in heads[::run_heads]]
        outer, inner = (
            (by_head, by_token) if self.wire_layout is Layout.HND else (by_token, by_head)
        )
        within = [first + second for first in outer for second in inner]
        pages = [
            blocks[token // size] * size * count + token % size * token_stride
            for token in piece.tokens[::page]
        ]
        return Runs(cells, [(start + offset) // cells for start in pages for offset in within])

    def _run_shape(self, side: Side, count: int, heads: range, page: int) -> tuple[int, int]:
        """The tokens and heads that are neighbours both in memory and on the wire."""
        tokens = page if page == self.page else 1
        if side.layout is Layout.HND:
            return tokens, count if len(heads) == count and tokens == side.block_size else 1
        if self.wire_layout is Layout.HND and count > 1:
            return 1, 1
        if len(heads) == count:
            return tokens, count
        return 1, math.gcd(count, heads.start, len(heads))

    def _pieces(self, tokens: range, heads: dict[int, range]) -> Iterator[Piece]:
        """A piece is whole pages or part of one, so no slot outside `tokens` is ever sent."""
        page = self.page
        cuts = []
        for sent in sent_tokens(tokens, self.windows or [None] * len(self.specs)):
            start = min(sent.stop, sent.start + -sent.start % page)
            cuts.append((sent.start, start, max(start, sent.stop - sent.stop % page), sent.stop))
        for part in range(3):
            for layer, spec in enumerate(self.specs):
                first, end = cuts[layer][part : part + 2]
                for plane in spec.planes:
                    if plane.heads not in heads:
                        continue
                    one_page = Piece(layer, plane, heads[plane.heads], range(page))
                    step = max(1, self.message_bytes // one_page.nbytes) * page
                    for at in range(first, end, step):
                        yield Piece(layer, plane, one_page.heads, range(at, min(end, at + step)))

    def _packed(self, pieces: Iterator[Piece]) -> list[list[Piece]]:
        """Small pieces share a message. A large one goes alone, so that it may need no copy.

        Shared messages are kept short, so that staging and sending overlap for a short prompt too.
        """
        messages: list[list[Piece]] = []
        room, shared = 0, self.message_bytes // 4
        for piece in pieces:
            cost = shared if piece.nbytes >= shared // 4 else piece.nbytes
            if cost > room:
                messages.append([])
                room = shared
            messages[-1].append(piece)
            room -= cost
        return messages
