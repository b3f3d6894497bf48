"""The recurrent layers' states, and snapshots of them for later prompts to start from.

A state cannot be rewound, so a prefix can be reused only up to a token at which one was kept. Each step
writes a sequence's state to a new slot, and a snapshot is an old slot that stays published, under the key
of the block that ends there. It costs no copy, and is evicted like a block.
"""

from bisect import bisect_right

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.blocks import BlockPool
from chiasm_decoder.scheduling.sequence import NO_STATE, Sequence

MOST_BOUNDARIES = 8  # of one prompt, the latest. Each ends a chunk, and so may cost a step.


def snapshot_points(sequence: Sequence, shared: int) -> list[int]:
    """The block edges before the ends of its images, turns and prompt, where later prompts part from it.

    An earlier one did so after `shared` tokens, as with a system prompt that others will have too.
    """
    ends = [*sequence.tile_ends.values(), *sequence.turn_ends, sequence.prompt_length - 1]
    edges = sorted({end - end % BLOCK_TOKENS for end in ends})
    return sorted({shared, *edges[-MOST_BOUNDARIES:]} - {0})


class StatePool:
    def __init__(self, size: int) -> None:
        self.slots = BlockPool(size)

    def has_snapshot(self, key: bytes) -> bool:
        return key in self.slots.by_key

    def adopt(self, sequence: Sequence, shared: int) -> None:
        """Starts a sequence on the snapshot after its computed tokens. The KV cache has `shared` of them."""
        if count := sequence.num_computed_tokens // BLOCK_TOKENS:
            sequence.state = self.slots.share(sequence.keys[count - 1])
        sequence.snapshot_points = snapshot_points(sequence, shared)

    def next_snapshot(self, sequence: Sequence, after: int) -> int | None:
        index = bisect_right(sequence.snapshot_points, after)
        return sequence.snapshot_points[index] if index < len(sequence.snapshot_points) else None

    def reserve(self, sequence: Sequence) -> bool:
        """Gives it a slot for the next step to write."""
        if sequence.next_state == NO_STATE and self.slots.available:
            sequence.next_state = self.slots.allocate()
        return sequence.next_state != NO_STATE

    def commit(self, sequence: Sequence) -> None:
        """The slot that the step wrote becomes the sequence's state."""
        self._release(sequence.state)
        sequence.state, sequence.next_state = sequence.next_state, NO_STATE
        end = sequence.num_computed_tokens
        if end % BLOCK_TOKENS:
            return
        key = sequence.keys[end // BLOCK_TOKENS - 1]
        if end >= sequence.prompt_length:  # where the answer will end is not known, so only the latest stays
            self.slots.evict(sequence.answer_snapshot)
            sequence.answer_snapshot = key
        if key == sequence.answer_snapshot or end in sequence.snapshot_points:
            self.slots.publish(sequence.state, key)

    def release(self, sequence: Sequence) -> None:
        self._release(sequence.state, sequence.next_state)
        sequence.state = sequence.next_state = NO_STATE

    def _release(self, *slots: int) -> None:
        self.slots.release(slot for slot in slots if slot != NO_STATE)
