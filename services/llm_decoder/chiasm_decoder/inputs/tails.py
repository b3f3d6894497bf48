"""Caches the last few embeddings of each tile that has been prefilled.

The prefix cache reuses whole blocks, so a new question on a known image starts again inside the image's last
block. With these embeddings it need not fetch the tile, which may be a hundred times larger or evicted.
"""

import threading

from cachetools import LRUCache
from torch import Tensor

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.scheduling.sequence import Sequence


class TailCache:
    """An entry is the index of a tail's first embedding, and the embeddings. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self.entries: LRUCache[str, tuple[int, Tensor]] = LRUCache(max_bytes, lambda entry: entry[1].nbytes)
        self.lock = threading.Lock()

    def put(self, sequence: Sequence, tile: str, embeddings: Tensor) -> None:
        """Keeps the tile's embeddings in the last block that uses it, unless they reach that block's end."""
        end = sequence.embeddings.tile_ends[tile]
        start = end - end % BLOCK_TOKENS
        spans = sequence.embeddings.spans_within(start, end)
        if parts := [span.embeddings_from(start) for span in spans if span.tile == tile]:
            first = min(part.start for part in parts)
            tail = embeddings[first : max(part.stop for part in parts)]
            if tail.nbytes <= self.entries.maxsize:
                entry = first, tail.clone()
                with self.lock:
                    self.entries[tile] = entry

    def lend(self, sequence: Sequence, position: int) -> None:
        """Gives a sequence that will start at `position` each tail that is all it needs of that tile."""
        held = sequence.embeddings
        for span in held.spans_within(position, position + BLOCK_TOKENS):
            with self.lock:
                if span.tile in self.entries:
                    held.offsets[span.tile], held.tiles[span.tile] = self.entries[span.tile]
        for span in held.missing(position, sequence.prompt_length):
            held.tiles.pop(span.tile, None)
