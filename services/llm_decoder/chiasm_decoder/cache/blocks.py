"""A pool of blocks: who holds each, and which prefixes they still spell."""

from collections import OrderedDict
from collections.abc import Iterable

from chiasm_core.protocol.keys import BLOCK_TOKENS

GONE = -1  # in a table, a block that has slid out of the window


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """The blocks of one kind of layer. A block is written by one holder, then published, then only read."""

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size = size
        self.window = window
        self.ref_counts = [0] * size
        self.by_key: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.free = list(reversed(range(size)))  # a stack, so that memory already touched is used first
        self.evictable: OrderedDict[int, None] = OrderedDict()  # published but not held, oldest first

    @property
    def available(self) -> int:
        return len(self.free) + len(self.evictable)

    def first_needed(self, position: int) -> int:
        """The first block that tokens from `position` on attend to."""
        return max(0, position - self.window + 1) // BLOCK_TOKENS if self.window else 0

    def allocate(self) -> int:
        if self.free:
            block = self.free.pop()
        else:
            block, _ = self.evictable.popitem(last=False)
            del self.by_key[self.key_of.pop(block)]
        self.ref_counts[block] = 1
        return block

    def share(self, key: bytes) -> int:
        block = self.by_key[key]
        self.evictable.pop(block, None)
        self.ref_counts[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        if self.by_key.setdefault(key, block) == block:
            self.key_of[block] = key

    def evict(self, key: bytes) -> None:
        """Frees a published block ahead of its turn, unless it is held."""
        if (block := self.by_key.get(key, GONE)) in self.evictable:
            del self.evictable[block], self.by_key[self.key_of.pop(block)]
            self.free.append(block)

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block == GONE:
                continue
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self.key_of:
                self.evictable[block] = None
            else:
                self.free.append(block)
