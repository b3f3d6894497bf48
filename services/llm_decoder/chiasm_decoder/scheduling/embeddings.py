"""The image embeddings of one prompt, which arrive tile by tile while its prefill runs."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from operator import attrgetter
from typing import TYPE_CHECKING

from chiasm_core.protocol.messages import Span

if TYPE_CHECKING:
    from torch import Tensor


class PromptEmbeddings:
    """Holds each tile's embeddings, by the tile's key, from their arrival until prefill has passed them."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans  # in order, and disjoint
        self.ends = [span.end for span in spans]
        self.tile_ends = {span.tile: span.end for span in spans}  # the position after each tile's last use
        # An image takes fewer M-RoPE positions than tokens. These are vLLM's mrope_position_delta, negated.
        self.lags = [0, *accumulate(span.positions_saved for span in spans)]
        self.tiles: dict[str, Tensor] = {}
        self.offsets: dict[str, int] = {}  # where `tiles` has only part of a tile, its first embedding
        self.incoming: set[str] = set()  # being fetched
        self.deferred: set[str] = set()  # fetched only when prefill reaches them, to bound memory

    def mrope_lag(self, position: int) -> int:
        """How far M-RoPE positions have fallen behind token positions, over the spans before `position`."""
        return self.lags[bisect_right(self.ends, position)]

    def spans_within(self, start: int, end: int) -> list[Span]:
        first = bisect_right(self.ends, start)
        return self.spans[first : bisect_left(self.spans, end, first, key=attrgetter("position"))]

    def missing(self, start: int, end: int) -> list[Span]:
        """The spans in [start, end) whose embeddings are not held."""

        def is_held(span: Span) -> bool:
            first, needed = self.offsets.get(span.tile, 0), span.embeddings_from(start)
            return first <= needed.start and needed.stop <= first + len(self.tiles.get(span.tile, ()))

        return [span for span in self.spans_within(start, end) if not is_held(span)]

    def will_cover(self, start: int, end: int) -> bool:
        """Whether every embedding in [start, end) is either held or still to be fetched."""
        return {span.tile for span in self.missing(start, end)} <= self.incoming | self.deferred

    def slice(self, span: Span, start: int, end: int) -> "Tensor":
        """The embeddings for positions [start, end), which lie within `span`."""
        first = span.embeddings_from(start).start - self.offsets.get(span.tile, 0)
        return self.tiles[span.tile][first : first + end - start]

    def add(self, tile: str, embeddings: "Tensor") -> None:
        self.incoming.discard(tile)
        self.deferred.discard(tile)
        self.offsets.pop(tile, None)
        self.tiles[tile] = embeddings

    def free_before(self, position: int) -> None:
        for tile in [tile for tile in self.tiles if self.tile_ends.get(tile, 0) <= position]:
            del self.tiles[tile]
