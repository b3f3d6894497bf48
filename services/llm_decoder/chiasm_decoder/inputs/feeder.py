"""Adds a sequence to the engine once there is memory for its image embeddings, and then fetches them."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from chiasm_core.compute.embedding_bytes import load_embeddings
from chiasm_core.errors import Unprocessable
from chiasm_core.fairness import MemoryQueue
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_core.protocol.messages import GenerateOutput, GenerateRequest, Priority, Retry
from chiasm_decoder.engine.thread import EngineThread
from chiasm_decoder.inputs.sources import EmbeddingSources, EncoderLost
from chiasm_decoder.inputs.tails import TailCache
from chiasm_decoder.scheduling.sequence import Sequence

log = logging.getLogger(__name__)

# Shares of --max-queued-bytes. The rest is for messages.
EMBEDDINGS_SHARE = 1 / 2
TAILS_SHARE = 1 / 8
# Background prompts may be paused for long, so they must not hold memory that a more urgent one waits for.
BACKGROUND_SHARES = {Priority.BATCH: 1 / 16, Priority.IDLE: 1 / 32}

Report = Callable[[GenerateOutput], None]


@dataclass(frozen=True)
class NeededTile:
    """A tile whose embeddings must be fetched, because the prefix cache does not cover all of its tokens."""

    key: str
    position: int  # of its first span that is not covered
    num_embeddings: int  # the least that it must have


def batches_of(tiles: list[NeededTile], max_embeddings: int) -> Iterator[list[NeededTile]]:
    """Splits tiles into groups that fit in memory. All but very large requests make one group."""
    batch: list[NeededTile] = []
    count = 0
    for tile in tiles:
        if batch and count + tile.num_embeddings > max_embeddings:
            yield batch
            batch, count = [], 0
        batch.append(tile)
        count += tile.num_embeddings
    yield batch


class Feeder:
    """Once it has added a sequence to the engine, it changes it only by commands to the engine's thread."""

    def __init__(self, thread: EngineThread, sources: EmbeddingSources, max_queued_bytes: int) -> None:
        model = thread.engine.model
        self.thread = thread
        self.sources = sources
        self.width = model.shape.embedding_width
        self.embedding_bytes = self.width * model.backend.dtype.itemsize
        self.memory = MemoryQueue(int(max_queued_bytes * EMBEDDINGS_SHARE))
        self.tails = TailCache(int(max_queued_bytes * TAILS_SHARE))
        self.background_memory = {
            priority: MemoryQueue(int(max_queued_bytes * share))
            for priority, share in BACKGROUND_SHARES.items()
        }
        shares = EMBEDDINGS_SHARE, TAILS_SHARE, *BACKGROUND_SHARES.values()
        self.max_bytes = int(max_queued_bytes * sum(shares))

    async def feed(self, request: GenerateRequest, sequence: Sequence, report: Report) -> None:
        """Returns when prefill has passed the last image. Outputs for the gateway go to `report`."""
        try:
            await self._feed(request, sequence, report)
        except EncoderLost as lost:
            finish: Retry = "encoder_lost" if lost.url else "no_encoder"
            report(GenerateOutput(finish=finish, lost_encoder=lost.url, error=str(lost)))
        except Unprocessable as error:
            report(GenerateOutput(finish="error", error=str(error)))
        except Exception as error:
            log.exception("Fetching a request's embeddings failed.")
            report(GenerateOutput(finish="error", error=f"{type(error).__name__}: {error}"))

    async def _feed(self, request: GenerateRequest, sequence: Sequence, report: Report) -> None:
        if not (tiles := self._needed_tiles(sequence)):
            self.thread.add(sequence)
            return
        memory = self.background_memory.get(request.priority, self.memory)
        async with memory.reserve(self._size(tiles), request.tenant) as reservation:
            tiles = self._needed_tiles(sequence)  # its prefix may have been computed or evicted meanwhile
            memory.shrink(reservation, self._size(tiles))
            room = self._size(tiles) if sequence.bidirectional else reservation.size  # it runs in one step
            first, *later = batches_of(tiles, room // self.embedding_bytes)
            sequence.embeddings.incoming = {tile.key for tile in first}
            sequence.embeddings.deferred = {tile.key for batch in later for tile in batch}
            self.thread.add(sequence)
            await self._fetch(request, sequence, first, report)
            for batch in later:
                await self.thread.wait_for_prefill(sequence, batch[0].position)
                await self._fetch(request, sequence, batch, report)
            # The memory stays reserved until prefill has used the last of the embeddings.
            await self.thread.wait_for_prefill(sequence, request.spans[-1].end)

    def _needed_tiles(self, sequence: Sequence) -> list[NeededTile]:
        """The tiles to fetch, after giving the sequence any embeddings that `TailCache` has for it.

        This assumes that the cached prefix stays. If it does not, the sequence finishes as `evicted`.
        """
        if not sequence.spans:
            return []
        keys = sequence.allocation.keys[: sequence.num_reusable_blocks]
        cached = self.thread.engine.cache.match(keys) * BLOCK_TOKENS
        self.tails.lend(sequence, cached)
        tiles: dict[str, NeededTile] = {}
        for span in sequence.embeddings.missing(cached, sequence.prompt_length):
            known = tiles.get(span.tile, NeededTile(span.tile, span.position, 0))
            count = max(known.num_embeddings, span.first_embedding + span.count)
            tiles[span.tile] = NeededTile(span.tile, known.position, count)
        return list(tiles.values())

    def _size(self, tiles: list[NeededTile]) -> int:
        return self.embedding_bytes * sum(tile.num_embeddings for tile in tiles)

    async def _fetch(
        self, request: GenerateRequest, sequence: Sequence, tiles: list[NeededTile], report: Report
    ) -> None:
        counts = {tile.key: tile.num_embeddings for tile in tiles}

        def receive(tile: str, data: Tensor) -> bool:
            embeddings = load_embeddings(data)
            if embeddings is None or embeddings.shape[1] != self.width or len(embeddings) < counts[tile]:
                return False
            self.thread.give_embeddings(sequence, tile, embeddings)
            self.tails.put(sequence, tile, embeddings)
            return True

        await self.sources.fetch(
            request, list(counts), receive, lambda keys: report(GenerateOutput(needs_pixels=keys))
        )
