"""A fair semaphore: it shares a few slots among tenants, and within a tenant among its requests."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from chiasm_core.fairness import RoundRobin

SMALL_REQUEST_JOBS = 3  # enough to check a schema, or to open a PDF and render two pages


@dataclass(eq=False)
class Caller:
    """The request on whose behalf jobs wait for a slot."""

    tenant: str
    arrival: float = field(default_factory=time.monotonic)
    jobs: Counter["FairSemaphore"] = field(default_factory=Counter)  # granted so far, by semaphore


current_caller: ContextVar[Caller] = ContextVar("caller")


@dataclass
class TenantQueue:
    """One tenant's waiting jobs, by request. The requests are in round-robin order."""

    waiting: dict[Caller, deque[asyncio.Future[None]]] = field(default_factory=dict)
    newest_first: bool = False


class FairSemaphore:
    """A free slot goes to the tenant that holds the fewest. One that holds none may take an extra slot.

    A tenant's requests are served round-robin, but every second slot goes to its newest request that has run
    few jobs. So a small request does not wait a whole round of large ones for each job, and none starves.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.held: Counter[str] = Counter()  # by tenant
        self.queues: dict[str, TenantQueue] = {}
        self.tenants = RoundRobin()

    @asynccontextmanager
    async def take(self, caller: Caller) -> AsyncIterator[None]:
        slot = asyncio.get_running_loop().create_future()
        self.queues.setdefault(caller.tenant, TenantQueue()).waiting.setdefault(caller, deque()).append(slot)
        try:
            self._grant()
            await slot
            yield
        finally:
            if not slot.cancelled():
                self.held[caller.tenant] -= 1
                self._grant()

    def _grant(self) -> None:
        while self.queues:
            tenant = min(self.queues, key=lambda name: (self.held[name], self.tenants.last_served(name)))
            if self.held.total() >= self.slots + (0 if self.held[tenant] else 1):
                return
            queue = self.queues[tenant]
            caller = self._next_caller(queue)
            jobs = queue.waiting.pop(caller)
            if not (slot := jobs.popleft()).cancelled():
                slot.set_result(None)
                self.held[tenant] += 1
                self.tenants.mark_served(tenant)
                caller.jobs[self] += 1
            if jobs:
                queue.waiting[caller] = jobs
            if not queue.waiting:
                del self.queues[tenant]

    def _next_caller(self, queue: TenantQueue) -> Caller:
        queue.newest_first = not queue.newest_first
        small = [caller for caller in queue.waiting if caller.jobs[self] < SMALL_REQUEST_JOBS]
        if small and queue.newest_first:
            return max(small, key=lambda caller: caller.arrival)
        return next(iter(queue.waiting))
