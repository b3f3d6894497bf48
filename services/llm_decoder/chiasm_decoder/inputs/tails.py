"""The last few rows of tiles that have been prefilled.

The KV cache shares whole blocks, so a new question on a known image starts again inside the image's last
block. With these rows it needs no tile, which may be a hundred times larger and no longer cached.
"""

from collections import OrderedDict

from torch import Tensor

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.scheduling.sequence import Sequence


def tail_of(sequence: Sequence, tile: str) -> range:
    """The tile's rows in the block where the prompt last uses it, unless they fill that block."""
    end = sequence.tile_ends[tile]
    start = end - end % BLOCK_TOKENS
    parts = [span.embeddings_from(start) for span in sequence.spans_within(start, end) if span.tile == tile]
    return range(min(x.start for x in parts), max(x.stop for x in parts)) if parts else range(0)


class Tails:
    """Only the event loop touches it."""

    def __init__(self, max_bytes: int) -> None:
        self.room = max_bytes
        self.entries: OrderedDict[str, tuple[int, Tensor]] = OrderedDict()  # first row and rows, oldest first

    def put(self, tile: str, first_row: int, rows: Tensor) -> None:
        self._drop(tile)
        self.entries[tile] = first_row, rows
        self.room -= rows.nbytes
        while self.room < 0:
            self._drop(next(iter(self.entries)))

    def lend(self, sequence: Sequence, position: int) -> None:
        """Gives a sequence that will start at `position` the tails that are all it needs of their tiles."""
        for span in sequence.spans_within(position, position + BLOCK_TOKENS):
            if span.tile in self.entries:
                self.entries.move_to_end(span.tile)
                sequence.first_rows[span.tile], sequence.rows[span.tile] = self.entries[span.tile]
        for span in sequence.spans_without_rows(position, sequence.prompt_length):
            sequence.rows.pop(span.tile, None)

    def _drop(self, tile: str) -> None:
        if entry := self.entries.pop(tile, None):
            self.room += entry[1].nbytes
