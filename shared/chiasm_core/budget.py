"""Limits on the requests and bytes that a process holds at a time."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from chiasm_core.errors import Overloaded
from chiasm_core.settings import Common

Settings = TypeVar("Settings", bound=Common)

BYTES_PER_REQUEST = 4 * 2**20
TILES_PER_REQUEST = 2
HOST_SHARE = 1 / 8  # of the free memory, since several processes may share the machine


class Budget:
    """A limit that requests are charged against. A charge that would exceed it raises Overloaded.

    With several `tenants`, half is reserved for them in equal shares, so no tenant can take all. A tenant
    that holds nothing is never refused, which protects tenants where their number is unknown.
    """

    def __init__(self, limit: int, what: str, tenants: int = 1) -> None:
        self.what = what
        self.tenants = tenants
        self.held: Counter[str] = Counter()
        # Its holder may use memory without charging it, so that requests cannot deadlock on a full budget.
        self.overdraft = asyncio.Lock()
        self.resize(limit)

    def resize(self, limit: int) -> None:
        """Changes the limit. Existing charges stay, even if they now exceed it."""
        self.limit = limit
        self.share = max(1, limit // (2 * self.tenants)) if self.tenants > 1 else 0

    def check_room_for(self, priority: int) -> None:
        """Refuses background work well before the limit, so that it never gets a live request refused."""
        if priority and self.held.total() >= self.limit / 2**priority:
            raise Overloaded(f"The server holds too many {self.what} for background work.")

    @contextmanager
    def account(self, tenant: str = "") -> Iterator[Callable[[int], None]]:
        """Yields a function that charges an amount, or refunds a negative one. Leaving refunds the rest."""
        charged, is_open = 0, True

        def charge(amount: int) -> None:
            nonlocal charged
            # One request never counts as more than a tenant may hold, or it could never be served.
            most = max(self.share, self.limit - self.share * (self.tenants - 1))
            amount = max(-charged, min(amount, max(0, most - charged)))
            beyond_shares = sum(
                max(0, held - self.share) for name, held in self.held.items() if name != tenant
            )
            mine = self.held[tenant] + amount - self.share
            overdrawn = mine > 0 and beyond_shares + mine > self.limit - self.share * self.tenants
            if amount > 0 and overdrawn and self.held[tenant]:
                raise Overloaded(f"The server holds as many {self.what} as it may. Try again shortly.")
            if is_open:  # a download that is being cancelled may still charge
                self.held[tenant] += amount
                charged += amount

        try:
            yield charge
        finally:
            is_open = False
            self.held[tenant] -= charged


def with_queues_for(settings: Settings, requests: int, host_memory: int) -> Settings:
    """Raises the default queue limits to fit this many requests. Limits that the user set are kept."""
    size = min(requests * BYTES_PER_REQUEST, int(host_memory * HOST_SHARE))
    wanted = {
        "max_requests": requests,
        "max_queued_sequences": requests,
        "max_queued_tiles": requests * TILES_PER_REQUEST,
        "max_queued_bytes": size,
    }
    defaulted = (wanted.keys() & type(settings).model_fields.keys()) - settings.model_fields_set
    return settings.model_copy(
        update={name: max(wanted[name], getattr(settings, name)) for name in defaulted}
    )
