"""Connects a gateway to its encoders and decoders, over HTTP or in the same process."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

import aiohttp

from chiasm_core.protocol.services import DecoderApi, EncoderApi
from chiasm_core.protocol.wire import call_headers
from chiasm_core.settings import Api, GatewaySettings
from chiasm_gateway import metrics
from chiasm_gateway.clients.decoders import Decoders
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.clients.remote import RemoteService
from chiasm_gateway.clients.replicas import Replicas

OnCapacity = Callable[[int], None]  # is told how many sequences the ready decoders on GPUs can hold in all


class Clients:
    """One model's encoders and decoders."""

    def __init__(self, settings: Api, has_encoders: bool) -> None:
        self.encoders = Encoders(Replicas("encoder", settings), share_a_store=bool(settings.redis_url))
        self.decoders = Decoders(Replicas("decoder", settings))
        self.watchers: list[asyncio.Task[None]] = []
        self.pools: list[Replicas[Any]] = [self.encoders.replicas] if has_encoders else []
        self.pools.append(self.decoders.replicas)
        for pool in self.pools:
            metrics.READY.labels(pool.service, settings.model_names[0]).set_function(pool.count_ready)

    @property
    def healthy(self) -> bool:
        """A gateway whose watcher has died would never notice a replica again, so it should be replaced."""
        return not any(watcher.done() for watcher in self.watchers)

    def ready_counts(self) -> dict[str, int]:
        return {pool.service: pool.count_ready() for pool in self.pools}

    @asynccontextmanager
    async def watching(self, *watchers: Coroutine[Any, Any, None]) -> AsyncIterator[Self]:
        self.watchers = [asyncio.create_task(watcher) for watcher in watchers]
        try:
            await asyncio.sleep(0)  # replicas in this process answer their first probe at once
            yield self
        finally:
            for watcher in self.watchers:
                watcher.cancel()
            await asyncio.wait(self.watchers)
            for pool in self.pools:
                pool.by_url.clear()  # or the pool's gauge would keep a local replica's weights in memory


@asynccontextmanager
async def remote_clients(
    settings: GatewaySettings, fingerprint: str, has_encoders: bool, on_capacity: OnCapacity
) -> AsyncIterator[Clients]:
    """The replicas at --encoder-urls and --decoder-urls that serve the model with this fingerprint."""

    def connect(url: str) -> RemoteService:
        return RemoteService(url, session, settings.probe_seconds)

    clients = Clients(settings, has_encoders)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # the replicas bound their own queues
        headers=call_headers(fingerprint, settings.secret),
        timeout=aiohttp.ClientTimeout(),
    )
    urls = {"encoder": settings.encoder_urls, "decoder": settings.decoder_urls}
    watching = clients.watching(
        *(pool.watch_dns(urls[pool.service], connect) for pool in clients.pools),
        clients.decoders.report_capacity(on_capacity),
    )
    async with session, watching:
        yield clients


def local_clients(
    settings: Api, encoder: EncoderApi | None, decoder: DecoderApi, on_capacity: OnCapacity
) -> AbstractAsyncContextManager[Clients]:
    """A decoder and, unless the model is text-only, an encoder in this process. Both are ready on entry."""
    clients = Clients(settings, encoder is not None)
    services = {"encoder": encoder, "decoder": decoder}
    return clients.watching(
        *(pool.watch(pool.add("this process", services[pool.service])) for pool in clients.pools),
        clients.decoders.report_capacity(on_capacity),
    )
