"""Keeps image decoding and sandboxed jobs, together, within the memory limit of the gateway's container.

They share five eighths of the limit, and the rest is for queued requests and the process itself. Jobs may
take only half of the limit, so that slow videos leave room for photos. With no limit, nothing waits here.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from chiasm_core.errors import TooLarge
from chiasm_core.fairness import MemoryQueue
from chiasm_core.machine import memory_limit, show_bytes

UNLIMITED = 2**62


class WorkingMemory:
    def __init__(self, limit: int) -> None:
        self.total = MemoryQueue(limit * 5 // 8)
        self.jobs = MemoryQueue(limit // 2)

    @asynccontextmanager
    async def for_job(self, size: int, tenant: str) -> AsyncIterator[None]:
        """Waits for the most that a job may use, which is its limit on address space."""
        async with self.jobs.reserve(size, tenant) as job, self.total.reserve(job.size, tenant):
            yield

    def check_image(self, size: int) -> None:
        """Refuses an image whose decoding could get the container killed."""
        if size > self.total.limit:
            raise TooLarge(
                f"decoding this image takes up to {show_bytes(size)}, and the gateway's container has "
                f"{show_bytes(self.total.limit)} for that. "
                "Send a smaller one, or raise the container's memory limit."
            )


by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, WorkingMemory] = WeakKeyDictionary()


def working_memory() -> WorkingMemory:
    """The one that all of a gateway's models and sandboxes share. A gateway is one event loop."""
    loop = asyncio.get_running_loop()
    if loop not in by_loop:
        by_loop[loop] = WorkingMemory(memory_limit() or UNLIMITED)
    return by_loop[loop]
