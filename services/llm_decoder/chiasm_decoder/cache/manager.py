"""The sequences' places in the pools of blocks, and in the pool of recurrent states."""

from collections.abc import Iterable

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.blocks import GONE, BlockPool, blocks_for
from chiasm_decoder.cache.states import StatePool
from chiasm_decoder.scheduling.sequence import Sequence


class KVCacheManager:
    """A pool for each kind of attention layer, and `states` if there are recurrent layers too."""

    def __init__(self, pools: list[BlockPool], states: StatePool | None = None) -> None:
        self.pools = pools
        self.states = states
        self.full_pools = [pool for pool in pools if not pool.window]  # which keep all of a sequence
        self.tokens = BLOCK_TOKENS * min(pool.size for pool in self.full_pools or pools)

    @property
    def usage(self) -> float:
        """The share of the fullest pool that is held."""
        return max(1 - pool.available / pool.size for pool in self.pools)

    def match(self, keys: list[bytes]) -> int:
        """The most leading blocks that a sequence could skip. It only reads, so any thread may ask."""
        counts = self._counts_in_pools(keys)
        if self.states:
            return max(n for n in counts if n == 0 or self.states.has_snapshot(keys[n - 1]))
        return counts[-1]

    def _counts_in_pools(self, keys: list[bytes]) -> list[int]:
        """Each number of leading blocks after which every pool has all that later tokens attend to."""
        usable = [True] * (len(keys) + 1)
        for pool in self.pools:
            run_start = 0
            for count, key in enumerate(keys, 1):
                if key not in pool.by_key:
                    run_start = count
                usable[count] &= run_start <= pool.first_needed(count * BLOCK_TOKENS)
        return [count for count, ok in enumerate(usable) if ok]

    def adopt(self, sequence: Sequence, count: int) -> None:
        """Starts a sequence on its first `count` blocks, which `match` has just found."""
        sequence.num_computed_tokens = count * BLOCK_TOKENS
        firsts = [pool.first_needed(sequence.num_computed_tokens) for pool in self.pools]
        sequence.tables = [
            [GONE] * first + [pool.share(key) for key in sequence.keys[first:count]]
            for pool, first in zip(self.pools, firsts, strict=True)
        ]
        if self.states:
            self.states.adopt(sequence, self._counts_in_pools(sequence.reusable_keys)[-1] * BLOCK_TOKENS)

    def will_extend(self, other: Sequence, keys: list[bytes], count: int) -> bool:
        """Whether a running sequence is on its way to making more than `count` of these blocks reusable."""
        end: int | None = (count + 1) * BLOCK_TOKENS
        if self.states:
            end = self.states.next_snapshot(other, max(count * BLOCK_TOKENS, other.num_computed_tokens))
        if end is None or end <= other.num_computed_tokens:
            return False
        last = end // BLOCK_TOKENS - 1
        return last < min(len(keys), len(other.keys)) and keys[last] == other.keys[last]

    def shortfall(self, sequences: Iterable[Sequence], spare: float = 0) -> float:
        """The blocks that these lack to finish their prompts, and leave the share `spare` of each pool."""
        # A table has a place for each block of its sequence, so all of one sequence's are as long.
        wanted = sum(
            max(0, blocks_for(len(s.tokens)) - len(s.tables[0] if s.tables else ())) for s in sequences
        )
        return max((wanted - pool.available + spare * pool.size for pool in self.full_pools), default=0)

    def own_blocks(self, sequence: Sequence) -> int:
        """By how much the shortfall would fall if a running sequence left."""
        pairs = zip(self.pools, sequence.tables, strict=True)
        shared = (sum(pool.ref_counts[x] > 1 for x in table) for pool, table in pairs if not pool.window)
        return blocks_for(len(sequence.tokens)) - max(shared, default=0)

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Makes room for tokens up to `end` in every pool, or in none."""
        needed = blocks_for(end) - len(sequence.tables[0])
        if needed > 0 and any(needed > pool.available for pool in self.pools):
            return False
        if self.states and not self.states.reserve(sequence):
            return False
        if needed > 0:
            for pool, table in zip(self.pools, sequence.tables, strict=True):
                table.extend(pool.allocate() for _ in range(needed))
        return True

    def commit(self, sequence: Sequence, end: int) -> None:
        """Tokens up to `end` are written: publishes the blocks now full, and frees those out of sight."""
        start, sequence.num_computed_tokens = sequence.num_computed_tokens, end
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                pool.publish(table[index], sequence.keys[index])
            if pool.window:
                for index in range(pool.first_needed(start), pool.first_needed(end)):
                    pool.release([table[index]])
                    table[index] = GONE
        if self.states:
            self.states.commit(sequence)

    def release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.tables, strict=False):
            pool.release(reversed(table))  # so that a prefix is evicted from its end
        sequence.tables, sequence.num_computed_tokens = [], 0
        if self.states:
            self.states.release(sequence)
