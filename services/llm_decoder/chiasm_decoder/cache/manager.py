"""Allocates KV blocks and recurrent states to sequences, and finds their cached prefixes."""

from array import array
from collections.abc import Iterable
from itertools import takewhile

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.blocks import NO_STATE, NULL_BLOCK, Allocation, BlockPool, blocks_for
from chiasm_decoder.cache.states import StatePool


class KVCacheManager:
    """Has a pool for each KV cache group, and `states` if the model has recurrent layers too."""

    def __init__(self, pools: list[BlockPool], states: StatePool | None = None) -> None:
        self.pools = pools
        self.states = states
        self.full_pools = [pool for pool in pools if not pool.window]  # of full attention
        self.has_windows = pools != self.full_pools
        self.num_tokens = BLOCK_TOKENS * min(pool.size for pool in self.full_pools or pools)

    @property
    def usage(self) -> float:
        """The fraction of the fullest pool that is in use."""
        return max(1 - pool.available / pool.size for pool in self.pools)

    def match(self, keys: list[bytes]) -> int:
        """The number of leading blocks that are a prefix cache hit. It only reads, so any thread may ask."""
        hits = self._kv_hits(keys)
        if self.states:
            return next(n for n in reversed(hits) if n == 0 or keys[n - 1] in self.states.by_key)
        return hits[-1]

    def _kv_hits(self, keys: list[bytes]) -> list[int]:
        """Each number of leading blocks after which every pool has all that later tokens attend to."""
        for pool in self.full_pools:
            keys = list(takewhile(pool.by_key.__contains__, keys))
        hits = list(range(len(keys) + 1))
        for pool in self.pools:
            if pool.window:
                after_miss = [0]  # for each number of blocks, where its last run of cached blocks begins
                for count, key in enumerate(keys, 1):
                    after_miss.append(after_miss[-1] if key in pool.by_key else count)
                hits = [n for n in hits if after_miss[n] <= pool.first_needed(n * BLOCK_TOKENS)]
        return hits

    def next_to_cache(self, allocation: Allocation, position: int) -> int | None:
        """The index of the next block after `position` at which a prefill will make a new prefix reusable."""
        end = self.states.next_snapshot(allocation, position) if self.states else position + BLOCK_TOKENS
        if end is None or (index := end // BLOCK_TOKENS - 1) >= len(allocation.keys):
            return None
        pools = [self.states] if self.states else self.pools
        return None if all(allocation.keys[index] in pool.by_key for pool in pools) else index

    def adopt(self, allocation: Allocation, keys: list[bytes], hit: int, boundaries: list[int]) -> None:
        """Gives a sequence the `hit` blocks that `match(keys)` found. See StatePool for `boundaries`."""
        firsts = [pool.first_needed(hit * BLOCK_TOKENS) for pool in self.pools]
        allocation.block_tables = [
            array("i", [NULL_BLOCK] * first + pool.share(keys[first:hit]))
            for pool, first in zip(self.pools, firsts, strict=True)
        ]
        if self.states:
            self.states.adopt(allocation, hit, boundaries, self._kv_hits(keys)[-1] * BLOCK_TOKENS)

    def shortfall(self, demands: Iterable[tuple[Allocation, int]], headroom: float = 0) -> float:
        """The blocks lacking to grow each allocation to so many tokens, and leave `headroom` of each pool."""
        # A sequence's block tables are all equally long, since a freed block leaves NULL_BLOCK behind.
        needed = sum(
            max(0, blocks_for(tokens) - (len(own.block_tables[0]) if own.block_tables else 0))
            for own, tokens in demands
        )
        return max((needed - pool.available + headroom * pool.size for pool in self.full_pools), default=0)

    def num_shared_blocks(self, allocation: Allocation) -> int:
        """How many of a running sequence's full-attention blocks other sequences use too."""
        pairs = zip(self.pools, allocation.block_tables, strict=True)
        shared = (sum(pool.ref_counts[x] > 1 for x in table) for pool, table in pairs if not pool.window)
        return max(shared, default=0)

    def allocate(self, allocation: Allocation, end: int) -> bool:
        """Makes room for the tokens up to `end` in every pool, or returns False and takes nothing."""
        needed = blocks_for(end) - len(allocation.block_tables[0])
        if needed > 0 and any(needed > pool.available for pool in self.pools):
            return False
        if self.states and not self.states.reserve(allocation):
            return False
        if needed > 0:
            for pool, table in zip(self.pools, allocation.block_tables, strict=True):
                table.extend(pool.allocate() for _ in range(needed))
        return True

    def commit(self, allocation: Allocation, start: int, end: int, prompt_length: int) -> None:
        """After [start, end) is computed: caches the blocks now full, and frees those behind a window."""
        if start // BLOCK_TOKENS < end // BLOCK_TOKENS or self.has_windows:
            for pool, table in zip(self.pools, allocation.block_tables, strict=True):
                for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                    pool.cache(table[index], allocation.keys[index])
                for index in range(pool.first_needed(start), pool.first_needed(end)):
                    pool.release([table[index]])
                    table[index] = NULL_BLOCK
        if self.states:
            self.states.commit(allocation, end, prompt_length)

    def free(self, allocation: Allocation) -> None:
        for pool, table in zip(self.pools, allocation.block_tables, strict=False):
            pool.release(reversed(table))  # so that a prefix is evicted from its end
        if self.states:
            self.states.release([allocation.state, allocation.next_state])
        allocation.block_tables, allocation.state, allocation.next_state = [], NO_STATE, NO_STATE
