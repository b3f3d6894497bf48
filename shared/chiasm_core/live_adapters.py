"""The slots of an encoder or decoder for the adapters that gateways load while it serves."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from chiasm_core.checkpoint.adapters import Adapter, open_adapter_within
from chiasm_core.errors import Overloaded, RequestError, SetupError, WrongModel
from chiasm_core.protocol.messages import LoadAdapter, ReplicaStatus
from chiasm_core.settings import Common

log = logging.getLogger(__name__)


def spare_slots(settings: Common) -> int:
    """One more than --max-loras, so that an adapter's new version can load while its old one still serves."""
    return settings.max_loras + 1 if settings.allowed_lora_path else 0


class LiveAdapters:
    """An adapter leaves its slot only when another needs it, so gateways need not agree on when to unload."""

    def __init__(
        self, settings: Common, status: ReplicaStatus, fill: Callable[[int, Adapter], Awaitable[None]]
    ) -> None:
        """`fill` replaces what a slot holds, counting from 0. `status.adapters` is kept up to date."""
        self.settings = settings
        self.status = status
        self.fill = fill
        self.slots = [""] * spare_slots(settings)  # the fingerprint in each
        self.users: Counter[str] = Counter()  # calls in progress, by fingerprint
        self.lock = asyncio.Lock()

    @contextmanager
    def using(self, fingerprint: str) -> Iterator[None]:
        """Keeps a request's adapter, if it has one, in its slot."""
        if fingerprint and fingerprint not in self.status.adapters:
            raise WrongModel("This replica lacks the adapter that the caller names.")
        self.users[fingerprint] += 1
        try:
            yield
        finally:
            self.users -= Counter([fingerprint])

    async def load(self, request: LoadAdapter) -> ReplicaStatus:
        """Runs to its end even if the caller leaves, since the thread that fills a slot cannot be stopped."""
        return await asyncio.shield(self._load(request))

    async def _load(self, request: LoadAdapter) -> ReplicaStatus:
        async with self.lock:
            if request.fingerprint in self.status.adapters:
                return self.status
            try:
                adapter = await asyncio.to_thread(self._open, request)
                slot = self._free_slot(request.keep)
                await self.fill(slot, adapter)
                await asyncio.to_thread(self._open, request)  # its files may have changed as they were read
            except SetupError as error:
                raise RequestError(str(error), "lora_path") from None
            self.slots[slot] = adapter.fingerprint
            self.status.adapters.append(adapter.fingerprint)
            log.info("Loaded the adapter in %r.", request.path)
            return self.status

    def _open(self, request: LoadAdapter) -> Adapter:
        if not (folder := self.settings.allowed_lora_path):
            raise SetupError("A replica has no --allowed-lora-path. Give it to all three services.")
        adapter = open_adapter_within(folder, request.path, self.settings.max_lora_rank)
        if adapter.fingerprint != request.fingerprint:
            raise SetupError(f"The files in {request.path} are no longer those that the gateway read.")
        return adapter

    def _free_slot(self, keep: list[str]) -> int:
        if "" in self.slots:
            return self.slots.index("")
        for slot, fingerprint in enumerate(self.slots):
            if fingerprint not in keep and not self.users[fingerprint]:
                self.status.adapters.remove(fingerprint)
                self.slots[slot] = ""
                return slot
        raise Overloaded("Every adapter slot is in use (--max-loras). Try again once requests have ended.")
