"""Assigns one request's tiles to encoders, sends them the pixels that they lack, and fails over."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from chiasm_core.errors import Overloaded, ReplicaLost, Unavailable
from chiasm_core.protocol.messages import Tile, TileKeys
from chiasm_core.protocol.services import EncoderApi
from chiasm_core.tasks import together
from chiasm_core.telemetry import stage
from chiasm_gateway.clients.encoders import Encoders, assign
from chiasm_gateway.clients.replicas import Replica
from chiasm_gateway.media.tiles import RequestTiles

MAX_FAILURES = 5
RETRY_SECONDS = 0.25  # between calls to a replica whose queue is full

Assignment = Mapping[str, str]  # from a tile's key to its encoder's URL


def by_encoder(keys: Iterable[str], assignment: Assignment) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(assignment[key], []).append(key)
    return groups


class TileDispatcher:
    def __init__(self, tiles: RequestTiles, encoders: Encoders) -> None:
        self.tiles = tiles
        self.share_a_store = encoders.share_a_store
        self.replicas = encoders.replicas
        self.cached_at: dict[str, str] = {}  # tiles found in the cache of another encoder than their own
        self.failures: list[str] = []  # an encoder's URL for each time that one was lost

    def assignment(self) -> dict[str, str]:
        """Each tile's encoder. It is empty if none is ready; the decoder's caches and Redis may suffice."""
        ready = [replica.url for replica in self._ready()] if self.tiles.manifests else []
        if not (urls := [url for url in ready if url not in self.failures] or ready):
            return {}
        assignment: dict[str, str] = {}
        for manifest in reversed(self.tiles.manifests.values()):  # a tile of several images follows the first
            assignment |= assign(manifest, urls)
        return assignment | {tile: url for tile, url in self.cached_at.items() if url in urls}

    async def encode(self, keys: list[str], assignment: Assignment, may_wait: bool = False) -> bool:
        """Sends these tiles' pixels to their encoders, and waits until they are encoded.

        Returns False if the tiles' keys or encoders have changed, so that `assignment` must be made again.
        With `may_wait`, a full queue makes the call wait, where it would otherwise raise Overloaded.
        """
        with stage("encode"):
            if await self._find_in_other_caches(keys, assignment):
                return False
            async with self.tiles.pixels(keys, may_wait) as pixels:
                if not pixels.keys() >= set(keys):
                    return False
                retrying = AsyncRetrying(
                    retry=retry_if_exception_type(Overloaded),
                    stop=stop_after_delay(self.replicas.settings.failover_seconds if may_wait else 0),
                    wait=wait_fixed(RETRY_SECONDS),
                    reraise=True,
                )
                send, groups = retrying.wraps(self._send), by_encoder(keys, assignment).items()
                return all(await together(send(url, {k: pixels[k] for k in own}) for url, own in groups))

    async def fetch_embeddings(self) -> dict[str, bytes]:
        """Brings every tile's embeddings into the gateway, in the store's format. It serves /v1/encode."""
        found: dict[str, bytes] = {}

        async def fetch_from(url: str, keys: list[str], assignment: Assignment) -> None:
            try:
                with self._replica(url).call() as api:
                    wanted = TileKeys(keys, self.tiles.request.tenant, self.tiles.ctx.priority)
                    async with aclosing(api.embeddings(wanted)) as frames:
                        async for frame in frames:
                            if frame.needs_pixels and not await self.encode(frame.needs_pixels, assignment):
                                return
                            if frame.tile:
                                found[frame.tile] = frame.data
            except ReplicaLost as error:
                self.record_failure(url, f"it sent no embeddings ({error})")

        while missing := {key for keys in self.tiles.manifests.values() for key in keys} - found.keys():
            await self.wait_for_encoder()
            groups = by_encoder(sorted(missing), assignment := self.assignment())
            await together(fetch_from(url, keys, assignment) for url, keys in groups.items())
        return found

    async def wait_for_encoder(self) -> None:
        await self.replicas.wait(self._suits)

    def record_failure(self, url: str, cause: str) -> None:
        """Avoids an encoder until it answers a probe, and fails the request after too many such failures."""
        self.replicas.failovers.inc()
        if replica := self.replicas.by_url.get(url):
            replica.mark_down(cause)
        self.failures.append(url)
        if len(self.failures) >= MAX_FAILURES:
            raise Unavailable(
                f"Encoders failed {len(self.failures)} times while they had this request's images. "
                f"The last time, {cause}."
            )

    async def _send(self, url: str, pixels: dict[str, Tile]) -> bool:
        """Returns False if the encoder was lost."""
        ctx = self.tiles.ctx
        try:
            with (
                self._replica(url).call() as api,
                ctx.live.background_call(api) if ctx.priority else nullcontext(),
            ):
                encoded = await api.encode(replace(self.tiles.request, tiles=pixels, priority=ctx.priority))
        except ReplicaLost:
            self.record_failure(url, "it did not answer")
            return False
        self.tiles.encoded.update(encoded.keys)
        return True

    async def _find_in_other_caches(self, keys: Collection[str], assignment: Assignment) -> bool:
        """Without Redis, any encoder may hold a tile, since its assignment depends on its whole image."""

        async def find(replica: Replica[EncoderApi]) -> list[str]:
            with suppress(ReplicaLost), replica.call() as api:
                return (await api.find(TileKeys([key for key in keys if key not in self.cached_at]))).keys
            return []

        replicas = [replica for replica in self._ready() if replica.url not in self.failures]
        if self.share_a_store or len(replicas) < 2:
            return False
        answers = zip(replicas, await together(map(find, replicas)), strict=True)
        found = {tile: replica.url for replica, tiles in answers for tile in tiles}
        elsewhere = {tile: url for tile, url in found.items() if url != assignment[tile]}
        self.cached_at |= elsewhere
        return bool(elsewhere)

    def _replica(self, url: str) -> Replica[EncoderApi]:
        if url not in self.replicas.by_url:
            raise ReplicaLost("it has left DNS")
        return self.replicas.by_url[url]

    def _suits(self, replica: Replica[EncoderApi]) -> bool:
        return replica.offers(self.tiles.request.adapter, self.tiles.dtype)

    def _ready(self) -> list[Replica[EncoderApi]]:
        return list(filter(self._suits, self.replicas.ready()))
