"""Connects a gateway to its encoders and decoders, over HTTP or in the same process."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

import aiohttp

from chiasm_core.protocol.services import DecoderApi, EncoderApi
from chiasm_core.protocol.wire import call_headers
from chiasm_core.settings import Api, GatewaySettings
from chiasm_gateway.clients.decoders import Decoders
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.clients.remote import RemoteService
from chiasm_gateway.clients.replicas import Replicas

OnCapacity = Callable[[int], None]  # is told how many sequences the ready decoders on GPUs can hold in all


class Clients:
    def __init__(self, settings: Api) -> None:
        self.encoders = Encoders(Replicas("encoder", settings), share_a_store=bool(settings.redis_url))
        self.decoders = Decoders(Replicas("decoder", settings))
        self.watchers: list[asyncio.Task[None]] = []

    @property
    def healthy(self) -> bool:
        """A gateway whose watcher has died would never notice a replica again, so it should be replaced."""
        return not any(watcher.done() for watcher in self.watchers)

    def ready_counts(self) -> dict[str, int]:
        return {pool.service: len(pool.ready()) for pool in (self.encoders.replicas, self.decoders.replicas)}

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
            for pool in (self.encoders.replicas, self.decoders.replicas):
                pool.by_url.clear()  # or the pool's gauge would keep a local replica's weights in memory


@asynccontextmanager
async def remote_clients(
    settings: GatewaySettings, fingerprint: str, on_capacity: OnCapacity
) -> AsyncIterator[Clients]:
    """The replicas at --encoder-urls and --decoder-urls that serve the model with this fingerprint."""

    def connect(url: str) -> RemoteService:
        return RemoteService(url, session, settings.probe_seconds)

    clients = Clients(settings)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # the replicas bound their own queues
        headers=call_headers(fingerprint, settings.secret),
        timeout=aiohttp.ClientTimeout(),
    )
    watching = clients.watching(
        clients.encoders.replicas.watch_dns(settings.encoder_urls, connect),
        clients.decoders.replicas.watch_dns(settings.decoder_urls, connect),
        clients.decoders.report_capacity(on_capacity),
    )
    async with session, watching:
        yield clients


def local_clients(
    settings: Api, encoder: EncoderApi, decoder: DecoderApi, on_capacity: OnCapacity
) -> AbstractAsyncContextManager[Clients]:
    """An encoder and a decoder in this process, which are ready on entry."""
    clients = Clients(settings)
    encoders, decoders = clients.encoders.replicas, clients.decoders.replicas
    return clients.watching(
        encoders.watch(encoders.add("this process", encoder)),
        decoders.watch(decoders.add("this process", decoder)),
        clients.decoders.report_capacity(on_capacity),
    )
