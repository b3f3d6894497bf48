"""Reference-counted KV cache blocks, with an index of the prefixes that they hold."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass, field

from chiasm_core.protocol.keys import BLOCK_TOKENS

NULL_BLOCK = -1  # in a block table, a block that has left the sliding window
NO_STATE = -1  # as a recurrent state's slot: read as zeros, and never written


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(eq=False, slots=True)
class Allocation:
    """What one sequence holds in the caches. Only `keys` outlasts a preemption."""

    keys: list[bytes]  # the prefix cache's key for each full block of the sequence's tokens
    # One for each KV cache group. They are int32 arrays, so that a batch takes each with one memcpy.
    block_tables: "list[array[int]]" = field(default_factory=list)
    state: int = NO_STATE  # the slot of the recurrent state after the computed tokens
    next_state: int = NO_STATE  # the slot that the next step writes
    snapshot_points: list[int] = field(default_factory=list)  # prompt positions whose state is cached
    output_snapshot: bytes = b""  # the key of the latest state that was cached after the prompt


class BlockPool:
    """The blocks of one KV cache group. One sequence writes a block. Once cached, it is only read."""

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size = size
        self.window = window
        self.ref_counts: MutableSequence[int] = [0] * size
        self.by_key: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.free = list(reversed(range(size)))  # a stack, so that memory already touched is used first
        self.evictable: OrderedDict[int, None] = OrderedDict()  # cached and unreferenced, in LRU order

    @property
    def available(self) -> int:
        return len(self.free) + len(self.evictable)

    @property
    def num_referenced(self) -> int:
        return self.size - self.available

    def first_needed(self, position: int) -> int:
        """The index of the first block that tokens from `position` on attend to."""
        return max(0, position - self.window + 1) // BLOCK_TOKENS if self.window else 0

    def allocate(self) -> int:
        if self.free:
            block = self.free.pop()
        else:
            block, _ = self.evictable.popitem(last=False)
            del self.by_key[self.key_of.pop(block)]
        self.ref_counts[block] = 1
        return block

    def share(self, keys: list[bytes]) -> list[int]:
        """Takes a reference to the cached block of each key."""
        blocks, ref_counts = list(map(self.by_key.__getitem__, keys)), self.ref_counts
        for block in blocks:
            if not ref_counts[block]:
                del self.evictable[block]
            ref_counts[block] += 1
        return blocks

    def cache(self, block: int, key: bytes) -> None:
        """Offers a full block to later prompts, unless another block has its key already."""
        if self.by_key.setdefault(key, block) == block:
            self.key_of[block] = key

    def evict(self, key: bytes) -> None:
        """Frees a cached block ahead of its LRU turn, unless a sequence uses it."""
        if (block := self.by_key.get(key, NULL_BLOCK)) in self.evictable:
            del self.evictable[block], self.by_key[self.key_of.pop(block)]
            self.free.append(block)

    def release(self, blocks: Iterable[int]) -> None:
        """Drops a reference to each block. NULL_BLOCK and NO_STATE are skipped."""
        for block in blocks:
            if block < 0:
                continue
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self.key_of:
                self.evictable[block] = None
            else:
                self.free.append(block)
