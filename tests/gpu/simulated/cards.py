"""The GPUs that can be simulated, and a model of torch's caching allocator on them."""

import weakref
from dataclasses import dataclass

import torch

KIB, MIB, GIB = 2**10, 2**20, 2**30
PROCESS_BYTES = 512 * MIB  # a CUDA context with cuBLAS and its loaded kernels


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    total_memory: int
    multi_processor_count: int
    L2_cache_size: int
    shared_memory_per_block_optin: int


L4 = Card("L4", (8, 9), 22 * GIB, 58, 48 * MIB, 99 * KIB)
RTX_4090 = Card("RTX 4090", (8, 9), 47 * GIB // 2, 128, 72 * MIB, 99 * KIB)
A100 = Card("A100", (8, 0), 79 * GIB, 108, 40 * MIB, 163 * KIB)
H100 = Card("H100", (9, 0), 79 * GIB, 132, 50 * MIB, 227 * KIB)
CARDS = [L4, RTX_4090, A100, H100]


class Pool:
    """Memory that stays reserved when its tensors are freed. Fragmentation is not modelled."""

    allocated = reserved = 0

    def release(self, size):
        self.allocated -= size


class Memory:
    """One process's view of a card's memory. A CUDA graph's pool is reserved while the graph lives."""

    def __init__(self, total, others=PROCESS_BYTES):
        self.total = total
        self.others = others
        self.main = Pool()
        self.graph_pools = weakref.WeakSet()
        self.peak = 0

    @property
    def reserved(self):
        return self.main.reserved + sum(pool.reserved for pool in self.graph_pools)

    @property
    def free(self):
        return self.total - self.others - self.reserved

    def new_graph_pool(self):
        self.graph_pools.add(pool := Pool())
        return pool

    def allocate(self, storage, graph_pool):
        pool, size = graph_pool or self.main, storage.nbytes()
        if (growth := pool.allocated + size - pool.reserved) > 0:
            if growth > self.free:
                raise torch.OutOfMemoryError(
                    f"Tried to allocate {size // MIB} MiB, with {self.free // MIB} free."
                )
            pool.reserved += growth
            self.peak = max(self.peak, self.reserved)
        pool.allocated += size
        weakref.finalize(storage, pool.release, size)

    def empty_cache(self):
        self.main.reserved = self.main.allocated

    def reset_peak(self):
        self.peak = self.reserved

    def new_process(self):
        """What this process holds now belongs to another, and a new one starts with a context of its own."""
        self.others += self.reserved + PROCESS_BYTES
        self.main, self.graph_pools, self.peak = Pool(), weakref.WeakSet(), 0
