"""Starts a sequence once there is memory for its rows, and fetches those that the KV cache lacks."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from chiasm_core.compute.embedding_bytes import load_embeddings
from chiasm_core.errors import Unprocessable
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_core.protocol.messages import GenerateOutput, GenerateRequest, Retry, TileKeys
from chiasm_core.protocol.wire import call_headers
from chiasm_core.settings import DecoderSettings
from chiasm_core.store import RedisStore
from chiasm_core.tasks import together
from chiasm_core.telemetry import onward_headers
from chiasm_decoder.engine.thread import EngineThread
from chiasm_decoder.inputs.memory import RowMemory
from chiasm_decoder.inputs.sources import Download, EncoderLost, Post, Receive, RedisReader
from chiasm_decoder.inputs.tails import Tails, tail_of
from chiasm_decoder.scheduling.sequence import Sequence

log = logging.getLogger(__name__)

# Shares of --max-queued-bytes. The rest is for messages.
ROWS_SHARE = 1 / 2
TAILS_SHARE = 1 / 8

Report = Callable[[GenerateOutput], None]


@dataclass(frozen=True)
class Need:
    tile: str
    position: int  # of its first use that the KV cache does not cover
    rows: int  # that the tile must have


def batches_of(needs: list[Need], most_rows: int) -> Iterator[list[Need]]:
    """One batch, unless a request's rows are more than all the memory for them."""
    batch: list[Need] = []
    rows = 0
    for need in needs:
        if batch and rows + need.rows > most_rows:
            yield batch
            batch, rows = [], 0
        batch.append(need)
        rows += need.rows
    yield batch


class Feeder:
    def __init__(self, thread: EngineThread, fingerprint: str, settings: DecoderSettings, post: Post) -> None:
        model = thread.engine.model
        self.thread = thread
        self.post = post
        self.backend = model.backend
        self.row_width = model.shape.embedding_width
        self.row_bytes = self.row_width * model.backend.dtype.itemsize
        self.headers = call_headers(fingerprint, settings.secret)
        self.memory = RowMemory(int(settings.max_queued_bytes * ROWS_SHARE))
        self.tails = Tails(int(settings.max_queued_bytes * TAILS_SHARE))
        self.max_bytes = self.memory.limit + self.tails.room
        self.redis: RedisReader | None = None
        if settings.redis_url:
            self.redis = RedisReader(RedisStore(settings.redis_url, settings.cache_seconds), model.backend)

    async def feed(self, request: GenerateRequest, sequence: Sequence, report: Report) -> None:
        """Returns when prefill has passed the last row. What the gateway must know goes to `report`."""
        try:
            await self._feed(request, sequence, report)
        except EncoderLost as lost:
            finish: Retry = "encoder_lost" if lost.url else "no_encoder"
            report(GenerateOutput(finish=finish, lost_encoder=lost.url, error=str(lost)))
        except Unprocessable as error:
            report(GenerateOutput(finish="error", error=str(error)))
        except Exception as error:
            log.exception("Fetching a request's rows failed.")
            report(GenerateOutput(finish="error", error=f"{type(error).__name__}: {error}"))

    async def _feed(self, request: GenerateRequest, sequence: Sequence, report: Report) -> None:
        if not (needs := self._needs(sequence)):
            self.thread.add(sequence)
            return
        async with self.memory.reserve(self._size(needs), sequence.tenant) as reservation:
            needs = self._needs(sequence)  # others may have computed or evicted its prefix meanwhile
            self.memory.shrink(reservation, self._size(needs))
            first, *later = batches_of(needs, reservation.size // self.row_bytes)
            sequence.incoming = {need.tile for need in first}
            sequence.deferred = {need.tile for batch in later for need in batch}
            self.thread.add(sequence)
            await self._fetch(request, sequence, first, report)
            for batch in later:
                await self.thread.reached(sequence, batch[0].position)
                await self._fetch(request, sequence, batch, report)
            await self.thread.reached(sequence, sequence.spans[-1].end)

    def _needs(self, sequence: Sequence) -> list[Need]:
        """A forecast. If the blocks are gone when the sequence's turn comes, the scheduler turns it away."""
        if not sequence.spans:
            return []
        cached = self.thread.engine.blocks.match(sequence.reusable_keys) * BLOCK_TOKENS
        self.tails.lend(sequence, cached)
        needs: dict[str, Need] = {}
        for span in sequence.spans_without_rows(cached, sequence.prompt_length):
            known = needs.get(span.tile, Need(span.tile, span.position, 0))
            needs[span.tile] = Need(
                span.tile, known.position, max(known.rows, span.first_embedding + span.count)
            )
        return list(needs.values())

    def _size(self, needs: list[Need]) -> int:
        return self.row_bytes * sum(need.rows for need in needs)

    async def _fetch(
        self, request: GenerateRequest, sequence: Sequence, needs: list[Need], report: Report
    ) -> None:
        receive = partial(self._receive, sequence, {need.tile: need.rows for need in needs})
        tiles = [need.tile for need in needs]
        if self.redis and tiles:
            tiles = await self.redis.read(tiles, receive)
        if any(tile not in request.encoders for tile in tiles):
            raise EncoderLost("", "no encoder is ready")
        await self._download(request, tiles, receive, report)

    async def _download(
        self, request: GenerateRequest, tiles: list[str], receive: Receive, report: Report
    ) -> None:
        shares: dict[str, list[str]] = {}
        for tile in tiles:
            shares.setdefault(request.encoders[tile], []).append(tile)
        headers = self.headers | onward_headers()
        downloads = [
            Download(
                url,
                TileKeys(keys, request.tenant),
                headers,
                request.encoder_seconds,
                self.backend,
                receive,
                self.post,
            )
            for url, keys in shares.items()
        ]

        async def ask_for_pixels() -> None:
            wanted: set[str] = set()
            for download in downloads:
                wanted.update(await asyncio.wrap_future(download.wanted))
            if wanted:
                report(GenerateOutput(needs_pixels=[tile for tile in tiles if tile in wanted]))

        async def finish(download: Download) -> None:
            await asyncio.wrap_future(download.done)

        try:
            await together([*map(finish, downloads), ask_for_pixels()])
        finally:
            for download in downloads:
                download.abandoned = True

    def _receive(self, sequence: Sequence, heights: Mapping[str, int], tile: str, data: Tensor) -> bool:
        """Runs on the thread that read them."""
        rows = load_embeddings(data)
        if rows is None or rows.shape[1] != self.row_width or len(rows) < heights[tile]:
            return False
        if tail := tail_of(sequence, tile):
            kept = rows[tail.start : tail.stop].clone()
            self.thread.loop.call_soon_threadsafe(self.tails.put, tile, tail.start, kept)
        self.thread.give_rows(sequence, tile, rows)
        return True
