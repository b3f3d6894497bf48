"""Loads and unloads a model's adapters while it serves, and gives them to every replica that lacks one."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from chiasm_core.checkpoint import PARTS, Part
from chiasm_core.checkpoint.adapters import open_adapter_within
from chiasm_core.errors import ReplicaLost, RequestError, SetupError, Unavailable
from chiasm_core.protocol.keys import digest
from chiasm_core.protocol.messages import LoadAdapter
from chiasm_core.tasks import together
from chiasm_gateway.clients.replicas import Replica, Replicas
from chiasm_gateway.media.files import Files
from chiasm_gateway.serving.adapter_store import AdapterStore, LoadedAdapter
from chiasm_gateway.serving.pipeline import Pipeline

log = logging.getLogger(__name__)

SYNC_SECONDS = 1.0
RETRY_SECONDS = 30  # before a replica that refused an adapter is asked again


class AdapterManager:
    def __init__(self, base: Pipeline, folder: Path, files: Files, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `pipelines` has changed."""
        self.base = base
        self.folder = folder
        self.on_change = on_change
        self.store = AdapterStore(files, digest([base.model.fingerprint, base.name, str(folder)]))
        self.pools: dict[Part, Replicas[Any]] = {
            "text": base.decoders.replicas,
            "vision": base.encoders.replicas,
        }
        self.loaded: dict[str, LoadedAdapter] = {}
        self.pipelines: dict[
            str, Pipeline
        ] = {}  # each has only its own adapter, so a request's cannot change
        self.refused: TTLCache[tuple[str, str], bool] = TTLCache(2**12, RETRY_SECONDS)
        self.changing = asyncio.Lock()  # held for a whole load or unload
        self.reading = asyncio.Lock()

    async def load(self, name: str, path: str, replace: bool) -> None:
        """Returns once every ready replica has the adapter. If one refuses it, nothing changes."""
        async with self.changing:
            adapter = await asyncio.to_thread(self._open, name, path)
            await self.refresh()
            earlier, limit = self.loaded.get(name), self.base.settings.max_loras
            if earlier and earlier.fingerprint != adapter.fingerprint and not replace:
                reason = f"another adapter is loaded as {name!r}. Unload it, or send load_inplace."
                raise RequestError(reason, "lora_name")
            if not earlier and len(self.loaded) >= limit:
                raise RequestError(f"{limit} adapters are loaded, which is the limit (--max-loras).")
            await together(self._load_on_all(adapter, self.pools[part]) for part in adapter.parts)
            await self.store.add(adapter)
            await self.refresh()

    async def unload(self, name: str) -> None:
        """Requests that are running finish with the adapter, which keeps its slot until that is needed."""
        async with self.changing:
            await self.refresh()
            await self.store.remove(name)
            await self.refresh()

    async def refresh(self) -> None:
        """Reads the store, in which other gateways record their loads and unloads too."""
        async with self.reading:
            loaded = await self.store.read()
        if loaded != self.loaded:
            self.loaded = loaded
            self.pipelines = {name: self.base.with_adapter(adapter) for name, adapter in loaded.items()}
            self.on_change()

    async def keep_in_sync(self) -> None:
        """Follows the store, and brings new and restarted replicas up to date, until it is cancelled."""
        while True:
            with suppress(Unavailable):  # the store's failure has been logged, and its last list stands
                await self.refresh()
            await together(
                self._catch_up(replica, part) for part, pool in self.pools.items() for replica in pool.ready()
            )
            await asyncio.sleep(SYNC_SECONDS)

    def _open(self, name: str, path: str) -> LoadedAdapter:
        try:
            adapter = open_adapter_within(self.folder, path, self.base.settings.max_lora_rank)
        except SetupError as error:
            raise RequestError(str(error), "lora_path") from None
        if adapter.touches("vision") and not self.base.model.takes_images:
            raise RequestError("this adapter has weights that a text-only model lacks.", "lora_path")
        return LoadedAdapter(name, adapter.name, adapter.fingerprint, [*filter(adapter.touches, PARTS)])

    async def _load_on_all(self, adapter: LoadedAdapter, pool: Replicas[Any]) -> None:
        async def load_on(replica: Replica[Any]) -> bool:
            with suppress(ReplicaLost):  # it catches up when it is back
                await self._send(replica, adapter)
                return True
            return False

        if not any(await together(map(load_on, await pool.wait()))):
            raise Unavailable(f"Every {pool.service} was lost while it loaded the adapter.")

    async def _catch_up(self, replica: Replica[Any], part: Part) -> None:
        for adapter in self.loaded.values():
            status = replica.status
            if not status or not adapter.touches(part) or adapter.fingerprint in status.adapters:
                continue
            if (status.instance, adapter.fingerprint) not in self.refused:
                try:
                    await self._send(replica, adapter)
                except RequestError as error:
                    self.refused[status.instance, adapter.fingerprint] = True
                    who = f"{replica.service} at {replica.url}"
                    log.warning("The %s cannot load the adapter %r: %s", who, adapter.name, error)

    async def _send(self, replica: Replica[Any], adapter: LoadedAdapter) -> None:
        request = LoadAdapter(
            adapter.path, adapter.fingerprint, [x.fingerprint for x in self.loaded.values()]
        )
        with replica.call() as api:
            status = await api.load_adapter(request)
        replica.status = replica.status and status
