"""The recurrent layers' states, and snapshots of them for later prompts to start from.

A state cannot be rewound, so a prefix can be reused only up to a position whose state was kept. Each step
writes a sequence's state to a new slot. A snapshot is an old slot that stays cached under the key of the
KV block that ends there, so it costs no copy and is evicted like a block.
"""

from bisect import bisect_right

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.blocks import NO_STATE, Allocation, BlockPool

STATES_EACH = 2  # slots of a running sequence: the one that a step reads, and the one that it writes
MAX_SNAPSHOTS = 8  # of one prompt's boundaries, the last so many. Each ends a chunk, so it may cost a step.


class StatePool(BlockPool):
    """A block pool in which each block is a slot for one state of all the recurrent layers."""

    def adopt(self, allocation: Allocation, num_blocks: int, boundaries: list[int], shared: int) -> None:
        """Starts a sequence from the snapshot after `num_blocks`, and plans the snapshots of its prompt.

        `boundaries` are where later prompts are likely to diverge from this one. `shared` is where this one
        diverged from an earlier one, such as the end of a system prompt.
        """
        if num_blocks:
            [allocation.state] = self.share([allocation.keys[num_blocks - 1]])
        edges = sorted({end - end % BLOCK_TOKENS for end in boundaries})
        allocation.snapshot_points = sorted({shared, *edges[-MAX_SNAPSHOTS:]} - {0})

    def next_snapshot(self, allocation: Allocation, after: int) -> int | None:
        index = bisect_right(allocation.snapshot_points, after)
        return allocation.snapshot_points[index] if index < len(allocation.snapshot_points) else None

    def reserve(self, allocation: Allocation) -> bool:
        """Gives a sequence a slot for the next step to write. False if there is none."""
        if allocation.next_state == NO_STATE and self.available:
            allocation.next_state = self.allocate()
        return allocation.next_state != NO_STATE

    def commit(self, allocation: Allocation, end: int, prompt_length: int) -> None:
        """Makes the slot that a step wrote the sequence's state at position `end`."""
        self.release([allocation.state])
        allocation.state, allocation.next_state = allocation.next_state, NO_STATE
        if end % BLOCK_TOKENS:
            return
        key = allocation.keys[end // BLOCK_TOKENS - 1]
        if end >= prompt_length:  # where the output will end is unknown, so only its latest snapshot stays
            self.evict(allocation.output_snapshot)
            allocation.output_snapshot = key
        if key == allocation.output_snapshot or end in allocation.snapshot_points:
            self.cache(allocation.state, key)
