"""Shares a resource among tenants, so that one tenant's flood of requests does not starve another's."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


class RoundRobin:
    """Orders tenants by when each was last served: sort by `last_served`, and mark the one that is chosen."""

    def __init__(self) -> None:
        self.clock = 0
        self.served_at: dict[str, int] = {}

    def last_served(self, tenant: str) -> int:
        return self.served_at.get(tenant, 0)

    def mark_served(self, tenant: str) -> None:
        self.served_at[tenant] = self.clock = self.clock + 1


@dataclass(eq=False)
class Reservation:
    tenant: str
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    overtaken: int = 0  # bytes granted to others while it was first in line


class MemoryQueue:
    """Bytes of memory that requests wait for. A request gets all that it asks for at once, so none deadlocks.

    Tenants are served round-robin, and each tenant's requests in order. Smaller requests that fit may
    overtake one that does not, until they add up to its size.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.tenants = RoundRobin()
        self.waiting: list[Reservation] = []

    async def acquire(self, size: int, tenant: str = "") -> Reservation:
        """Waits for `size` bytes, or for all the memory if it has less. Shrink to 0 to release them."""
        reservation = Reservation(tenant, min(size, self.limit))
        self.waiting.append(reservation)
        self._grant()
        try:
            await reservation.granted.wait()
        except asyncio.CancelledError:
            if not reservation.granted.is_set():
                self.waiting.remove(reservation)
                reservation.size = 0
            self.shrink(reservation, 0)
            raise
        return reservation

    @asynccontextmanager
    async def reserve(self, size: int, tenant: str = "") -> AsyncIterator[Reservation]:
        reservation = await self.acquire(size, tenant)
        try:
            yield reservation
        finally:
            self.shrink(reservation, 0)

    def shrink(self, reservation: Reservation, size: int) -> None:
        released = max(0, reservation.size - size)
        reservation.size -= released
        self.held -= released
        self._grant()

    def _grant(self) -> None:
        while self.waiting and (reservation := self._next()):
            self.waiting.remove(reservation)
            self.held += reservation.size
            self.tenants.mark_served(reservation.tenant)
            reservation.granted.set()

    def _next(self) -> Reservation | None:
        free = self.limit - self.held
        first, *others = sorted(self.waiting, key=lambda each: self.tenants.last_served(each.tenant))
        if first.size <= free:
            return first
        for other in others:
            if other.size <= min(free, first.size - first.overtaken):
                first.overtaken += other.size
                return other
        return None
