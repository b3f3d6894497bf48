"""Each gateway's watch over the store: it takes the batches that no living gateway is running."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from chiasm_core.errors import Unavailable
from chiasm_gateway.api.batches.run import BatchRun
from chiasm_gateway.api.batches.store import Activity, Batch, BatchStore, Progress, owner_of
from chiasm_gateway.api.batches.window import LineWindow
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.serving.gateway import Gateway

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
LEASE_SECONDS = 10.0  # for which a lease must stay unchanged before its holder counts as lost
OUTAGE_SECONDS = 30  # between polls while the store fails
MAX_RUNNING = 4  # batches of one tenant at one gateway


class BatchWorker:
    def __init__(self, gateway: Gateway, endpoints: Iterable[Endpoint[Any]]) -> None:
        self.gateway = gateway
        self.endpoints = {endpoint.path: endpoint for endpoint in endpoints}
        self.store = BatchStore(gateway.files)
        self.window = LineWindow(gateway.admission)
        self.tenants = {owner_of(name): name for name in gateway.admission.keys.names.values() or [""]}
        self.runs: dict[tuple[str, str], asyncio.Task[None]] = {}  # by owner and id
        self.sightings: dict[str, tuple[object, float]] = {}  # each other batch's lease, and since when
        self.woken = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        watching = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            for task in (tasks := [watching, *self.runs.values()]):
                task.cancel()
            await asyncio.wait(tasks)

    def fingerprint(self, name: str) -> str | None:
        """Identifies the weights behind a served name, so that one batch is never answered by two models."""
        if not (pipeline := self.gateway.pipelines.get(name)):
            return None
        adapter = pipeline.model.adapters.get(name)
        return pipeline.model.fingerprint + (f"+{adapter.fingerprint}" if adapter else "")

    async def _watch(self) -> None:
        while True:
            self.woken.clear()
            seconds = POLL_SECONDS
            try:
                await self._poll()
            except Unavailable:  # it has been logged
                seconds = OUTAGE_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.woken.wait()

    async def _poll(self) -> None:
        active = await self.gateway.files.call(self.store.active)
        self.sightings = {name: self.sightings[name] for _, name in active if name in self.sightings}
        for owner, batch_id in active:
            if owner in self.tenants and (owner, batch_id) not in self.runs:
                with suppress(Unavailable):  # a damaged batch must not hold up the others
                    await self._consider(owner, batch_id)

    async def _consider(self, owner: str, batch_id: str) -> None:
        call, store = self.gateway.files.call, self.store
        if not (batch := await call(lambda: store.find(owner, batch_id))):
            return None
        if batch.ending:  # its gateway was lost before it could clear up, or wrote after losing its lease
            return await call(lambda: store.remove_work(batch))
        activity = await call(lambda: store.activity(batch))
        is_over = bool(activity.cancelling_at) or time.time() >= batch.expires_at
        has_room = Counter(key[0] for key in self.runs)[owner] < MAX_RUNNING
        if self._is_free(batch, activity) and (is_over or (has_room and self._can_serve(batch))):
            self.runs[owner, batch_id] = asyncio.create_task(self._run(batch, activity, is_over))
        return None

    def _can_serve(self, batch: Batch) -> bool:
        """Servers of other models may share the store, as they do the default folder."""
        has_models = all(self.fingerprint(name) == wanted for name, wanted in batch.fingerprints.items())
        return has_models and batch.endpoint in self.endpoints

    def _is_free(self, batch: Batch, activity: Activity) -> bool:
        if not activity.lease or activity.lease.is_released:
            return True
        seen, since = self.sightings.get(batch.id, (None, 0))
        if seen != activity.lease:
            self.sightings[batch.id] = activity.lease, time.monotonic()
            return False
        return time.monotonic() - since >= LEASE_SECONDS

    async def _run(self, batch: Batch, activity: Activity, is_over: bool) -> None:
        progress = activity.lease.progress if activity.lease else Progress()
        tenant, lease_name = self.tenants[batch.owner], activity.next_lease_name()
        try:
            run = BatchRun(self.gateway, self.store, tenant, batch, lease_name, progress)
            await run.run(None if is_over else self.endpoints[batch.endpoint], self.window)
            self.woken.set()  # another batch may be waiting for its turn
        except Exception:
            log.exception("Running %s failed. It will be taken up again.", batch.id)
        finally:
            del self.runs[batch.owner, batch.id]
