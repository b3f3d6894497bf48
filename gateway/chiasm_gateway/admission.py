"""What every guarded route passes first: the API key, then the budgets of requests and of bytes."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from fastapi import Request

from chiasm_core.budget import Budget, with_queues_for
from chiasm_core.machine import free_host_memory
from chiasm_core.settings import Api
from chiasm_gateway import metrics
from chiasm_gateway.access import ApiKeys
from chiasm_gateway.turns import Caller, current_caller


@dataclass(frozen=True)
class Ticket:
    tenant: str
    charge: Callable[[int], None]  # on the budget of bytes
    held: AsyncExitStack  # let go when the request ends; a stream takes it over
    memory: Budget
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # under which its sequences share places

    def has_plenty(self, size: int) -> bool:
        """Whether there is room for what only saves time, and must never get another request refused."""
        return self.memory.held.total() + size <= self.memory.limit / 2


class Gate:
    def __init__(self, settings: Api) -> None:
        self.settings = settings
        self.host_memory = free_host_memory()
        self.keys = ApiKeys(settings.api_key)
        self.places = Budget(settings.max_requests, "requests", self.keys.tenants)
        self.memory = Budget(settings.max_queued_bytes, "bytes of requests", self.keys.tenants)
        metrics.REQUESTS.set_function(self.places.held.total)
        metrics.BYTES.set_function(self.memory.held.total)

    def make_room(self, places: int) -> None:
        """Follows the number of sequences that the decoders on GPUs hold between them."""
        sized = with_queues_for(self.settings, places, self.host_memory)
        self.places.resize(sized.max_requests)
        self.memory.resize(sized.max_queued_bytes)

    def tenant(self, request: Request) -> str:
        as_anthropic = f"Bearer {request.headers.get('x-api-key', '')}"
        return self.keys.tenant(request.headers.get("authorization") or as_anthropic)

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[Ticket]:
        tenant = self.tenant(request)
        current_caller.set(Caller(tenant))
        async with AsyncExitStack() as held:
            held.enter_context(self.places.account(tenant))(1)
            yield Ticket(tenant, held.enter_context(self.memory.account(tenant)), held, self.memory)
