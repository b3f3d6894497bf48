"""Admission control: each request is charged to its tenant's share of the gateway's slots and memory."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

from chiasm_core.budget import Budget, with_queues_for
from chiasm_core.errors import Overloaded
from chiasm_core.machine import free_host_memory
from chiasm_core.protocol.messages import Priority
from chiasm_core.settings import Api
from chiasm_core.telemetry import current
from chiasm_gateway import metrics
from chiasm_gateway.access import ApiKeys
from chiasm_gateway.fair_semaphore import Caller, current_caller
from chiasm_gateway.live_requests import LiveRequests


@dataclass(frozen=True)
class RequestContext:
    """An admitted request's tenant, and the resources that it holds until it ends."""

    tenant: str  # the client, as its API key identifies it; limits and caches are kept per tenant
    charge: Callable[[int], None]  # charges bytes to --max-queued-bytes, or refunds a negative amount
    held: AsyncExitStack  # closed when the request ends; a streamed response takes it over
    memory: Budget
    live: LiveRequests = field(default_factory=LiveRequests)
    priority: Priority = Priority.LIVE
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # groups its sequences in the scheduler

    def can_spare(self, size: int) -> bool:
        """Whether `size` bytes may be kept only to save time, without getting another request refused."""
        return self.memory.held.total() + size <= self.memory.limit / 2


class AdmissionControl:
    """Refuses a request with a 429 when the gateway holds too many requests or bytes."""

    def __init__(self, settings: Api, models: int = 1) -> None:
        self.settings = settings
        self.host_memory = free_host_memory()
        self.keys = ApiKeys(settings.api_key, settings.operator_key)
        self.requests = Budget(settings.max_requests, "requests", self.keys.tenants)
        self.memory = Budget(settings.max_queued_bytes, "bytes of requests", self.keys.tenants)
        self.live = LiveRequests()
        # The same limits again, divided by model, so that a slow or failed one cannot starve the others.
        self.model_requests = Budget(settings.max_requests, "requests for this model", models)
        self.model_memory = Budget(settings.max_queued_bytes, "bytes of requests for this model", models)
        self.capacities: dict[str, int] = {}  # by model
        self.large_body_lock = asyncio.Lock()  # parsing copies a body several times, so large ones queue
        metrics.REQUESTS.set_function(self.requests.held.total)
        metrics.BYTES.set_function(self.memory.held.total)

    def resize(self, decoder_capacity: int, model: str = "") -> None:
        """Scales the default limits to the number of sequences that the decoders on GPUs can hold."""
        self.capacities[model] = decoder_capacity
        sized = with_queues_for(self.settings, sum(self.capacities.values()), self.host_memory)
        for requests, memory in ((self.requests, self.memory), (self.model_requests, self.model_memory)):
            requests.resize(sized.max_requests)
            memory.resize(sized.max_queued_bytes)

    def admit_to_model(self, model: str, ctx: RequestContext, body_bytes: int) -> RequestContext:
        """The context of an admitted request, which from now on is charged to its model's share too."""
        if self.model_requests.tenants == 1:
            return ctx
        ctx.held.enter_context(self.model_requests.account(model))(1)
        charge_model = ctx.held.enter_context(self.model_memory.account(model))
        charge_model(body_bytes)

        def charge(size: int) -> None:
            ctx.charge(size)
            try:
                charge_model(size)
            except Overloaded:
                ctx.charge(-size)
                raise

        return replace(ctx, charge=charge)

    @asynccontextmanager
    async def admit(self, tenant: str, priority: Priority = Priority.LIVE) -> AsyncIterator[RequestContext]:
        self.requests.check_room_for(priority)
        self.memory.check_room_for(priority)
        current_caller.set(Caller(tenant))
        if (record := current.get()) and tenant in self.keys.labels:
            record.labels["key"] = self.keys.labels[tenant]
        async with AsyncExitStack() as held:
            held.enter_context(self.requests.account(tenant))(1)
            charge = held.enter_context(self.memory.account(tenant))
            yield RequestContext(tenant, charge, held, self.memory, self.live, priority)
