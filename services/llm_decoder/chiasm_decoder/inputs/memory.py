"""The memory for rows. A request that cannot have its part yet waits, and holds none."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Reservation:
    tenant: str
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    overtaken: int = 0  # bytes granted ahead of it while it was first in line


class RowMemory:
    """Tenants take turns, and each one's requests go in order.

    Smaller requests that fit may pass one that does not, until they add up to its own size.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.served: dict[str, int] = {}  # when each tenant last had a turn
        self.clock = itertools.count(1)
        self.waiting: list[Reservation] = []

    @asynccontextmanager
    async def reserve(self, size: int, tenant: str = "") -> AsyncIterator[Reservation]:
        """A request for more than there is gets all of it."""
        reservation = Reservation(tenant, min(size, self.limit))
        self.waiting.append(reservation)
        self._grant()
        try:
            await reservation.granted.wait()
            yield reservation
        finally:
            if reservation.granted.is_set():
                self.shrink(reservation, 0)
            else:
                self.waiting.remove(reservation)
                self._grant()

    def shrink(self, reservation: Reservation, size: int) -> None:
        spare = max(0, reservation.size - size)
        reservation.size -= spare
        self.held -= spare
        self._grant()

    def _grant(self) -> None:
        while self.waiting and (reservation := self._next()):
            self.waiting.remove(reservation)
            self.held += reservation.size
            self.served[reservation.tenant] = next(self.clock)
            reservation.granted.set()

    def _next(self) -> Reservation | None:
        free = self.limit - self.held
        first, *others = sorted(self.waiting, key=lambda each: self.served.get(each.tenant, 0))
        if first.size <= free:
            return first
        for other in others:
            if other.size <= min(free, first.size - first.overtaken):
                first.overtaken += other.size
                return other
        return None
