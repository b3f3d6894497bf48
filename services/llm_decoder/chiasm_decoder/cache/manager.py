"""Allocates KV blocks and recurrent states to sequences, and finds their cached prefixes."""

from array import array
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, Self

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.blocks import NO_STATE, NULL_BLOCK, Allocation, BlockPool, blocks_for
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.cache.pages import PagedPool, PagedStatePool, Pages
from chiasm_decoder.cache.states import STATES_EACH, StatePool


class Demand(NamedTuple):
    """What a sequence is going to need."""

    allocation: Allocation
    length: int  # that it will grow to
    chunk: int  # the most tokens that it will compute in one step, which a sliding window holds on top


class KVCacheManager:
    """Has a pool for each KV cache group, and `states` if the model has recurrent layers too."""

    def __init__(self, pools: list[BlockPool], states: StatePool | None = None) -> None:
        self.pools = pools
        self.states = states
        self.full_pools = [pool for pool in pools if not pool.window]  # of full attention
        self.has_windows = pools != self.full_pools
        self.num_tokens = BLOCK_TOKENS * min(pool.size for pool in self.full_pools or pools)
        self.all_pools = [*pools, states] if states else pools
        self.paged_pools = [pool for pool in self.all_pools if isinstance(pool, PagedPool)]  # all or none
        self.num_running = 0

    @classmethod
    def of(cls, capacity: Capacity, windows: list[int | None]) -> Self:
        """`windows` has each KV cache group's sliding window."""
        if layout := capacity.pages:
            pages = Pages(layout.count)
            return cls(
                [PagedPool(pages, *pair) for pair in zip(layout.groups, windows, strict=True)],
                PagedStatePool(pages, layout.states) if layout.states else None,
            )
        pools = [BlockPool(*pair) for pair in zip(capacity.pool_sizes, windows, strict=True)]
        return cls(pools, StatePool(capacity.state_slots) if capacity.state_slots else None)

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
        self.num_running += 1
        firsts = [pool.first_needed(hit * BLOCK_TOKENS) for pool in self.pools]
        allocation.block_tables = [
            array("i", [NULL_BLOCK] * first + pool.share(keys[first:hit]))
            for pool, first in zip(self.pools, firsts, strict=True)
        ]
        if self.states:
            self.states.adopt(allocation, hit, boundaries, self._kv_hits(keys)[-1] * BLOCK_TOKENS)

    def forget(self, keys: list[bytes]) -> None:
        """Evicts a cached prefix, as far as no sequence uses it."""
        for pool in self.all_pools:
            for key in keys:
                pool.evict(key)

    def has_room(
        self, demands: list[Demand], leaving: Sequence[Allocation] = (), headroom: float = 0
    ) -> bool:
        """Whether all `demands` can be met once `leaving` are freed, with `headroom` of the memory to spare.

        With recurrent states, `demands` must have every sequence that stays.
        """
        needed = []
        for index, pool in enumerate(self.pools):
            freed = sum(
                x >= 0 and pool.ref_counts[x] == 1 for own in leaving for x in own.block_tables[index]
            )
            needed.append(sum(self._growth(index, *demand) for demand in demands) - freed)
        return self._can_supply([*needed, *self._lacking_states(len(demands))], headroom)

    def _growth(self, index: int, allocation: Allocation, length: int, chunk: int) -> int:
        pool, table = self.pools[index], allocation.block_tables[index] if allocation.block_tables else ()
        growth = blocks_for(length) - len(table)
        if pool.window:
            most = min(pool.size, blocks_for(pool.window + chunk) + 1)
            growth = min(growth, most - sum(block >= 0 for block in table[-most:]))
        return max(0, growth)

    def _lacking_states(self, sequences: int) -> list[int]:
        return [STATES_EACH * sequences - self.states.num_referenced] if self.states else []

    def _can_supply(self, needed: list[int], headroom: float = 0) -> bool:
        """`needed` is a number of blocks for each of `all_pools`."""
        if self.paged_pools:
            pages = self.paged_pools[0].pages
            return (
                sum(map(PagedPool.pages_for, self.paged_pools, needed)) + headroom * pages.count
                <= pages.available
            )
        return all(
            n + headroom * pool.size <= pool.available for pool, n in zip(self.all_pools, needed, strict=True)
        )

    def num_shared_blocks(self, allocation: Allocation) -> int:
        """How many of a running sequence's full-attention blocks other sequences use too."""
        pairs = zip(self.pools, allocation.block_tables, strict=True)
        shared = (sum(pool.ref_counts[x] > 1 for x in table) for pool, table in pairs if not pool.window)
        return max(shared, default=0)

    def allocate(self, allocation: Allocation, end: int) -> bool:
        """Makes room for the tokens up to `end` in every pool, or returns False and takes nothing."""
        needed = blocks_for(end) - len(allocation.block_tables[0])
        if needed > 0:
            blocks, state = (
                [needed] * len(self.pools),
                [allocation.next_state == NO_STATE] * bool(self.states),
            )
            if not self._can_supply([*blocks, *state]):
                return False
            if self.paged_pools:
                soon = [*blocks, *(max(0, lacking) for lacking in self._lacking_states(self.num_running))]
                self.paged_pools[0].pages.promised = sum(map(PagedPool.pages_for, self.paged_pools, soon))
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
        self.num_running -= bool(allocation.block_tables)
        for pool, table in zip(self.pools, allocation.block_tables, strict=False):
            pool.release(reversed(table))  # so that a prefix is evicted from its end
        if self.states:
            self.states.release([allocation.state, allocation.next_state])
        allocation.block_tables, allocation.state, allocation.next_state = [], NO_STATE, NO_STATE
