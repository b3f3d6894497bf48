"""Batches tiles for the vision tower. Concurrent calls share a tile's work, and tenants take turns."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from chiasm_core.errors import DeviceLost, Overloaded, RequestError, Unprocessable
from chiasm_core.fairness import RoundRobin
from chiasm_core.protocol.messages import Tile
from chiasm_core.store import Store
from chiasm_core.tasks import together

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchLimit:
    """The most that one forward pass of the tower takes. A tile with more than `pixels` runs alone."""

    tiles: int
    pixels: int


@dataclass(eq=False)
class Job:
    """One tile in flight: it is looked up in the store and, on a miss, gets pixels, is encoded and stored."""

    key: str
    tile: Tile | None = None  # its pixels, from their arrival until its batch starts
    adapter: str = ""
    result: asyncio.Future[bytes | RequestError] = field(default_factory=asyncio.Future)
    looked_up: asyncio.Event = field(default_factory=asyncio.Event)
    callers: int = 0
    started: bool = False
    credited: bool = False  # a call has counted it in its request's `usage`

    @property
    def queued(self) -> bool:
        return self.tile is not None and not (self.started or self.result.done())

    @property
    def needs_pixels(self) -> bool:
        return self.tile is None and not (self.started or self.result.done())

    async def is_done_within(self, seconds: float) -> bool:
        if not self.result.done():
            await asyncio.wait([self.result], timeout=seconds)
        return self.result.done()

    async def embeddings(self) -> bytes:
        if isinstance(result := await asyncio.shield(self.result), RequestError):
            raise result
        return result


@dataclass(eq=False)
class Call:
    """The tiles that one caller waits for: a gateway that brought pixels, or a decoder that fetches."""

    tenant: str
    jobs: deque[Job]
    brought_pixels: bool
    last_served: int = 0  # on the clock of the tenants' round robin

    def next_job(self) -> Job | None:
        while self.jobs and (self.jobs[0].started or self.jobs[0].result.done()):
            self.jobs.popleft()
        return self.jobs[0] if self.jobs and self.jobs[0].queued and self.jobs[0].looked_up.is_set() else None


class Batcher:
    def __init__(
        self,
        run_tower: Callable[[Sequence[Tile], str], list[bytes]],
        store: Store,
        limit: BatchLimit,
        max_tiles: int,
        at_once: int = 1,
    ) -> None:
        """`at_once` batches may be in `run_tower`, each on a thread of its own."""
        self.run_tower = run_tower
        self.store = store
        self.limit = limit
        self.max_tiles = max_tiles  # the queue's limit (--max-queued-tiles), not a batch's or an image's
        self.jobs: dict[str, Job] = {}
        self.calls: list[Call] = []
        self.tenants = RoundRobin()
        self.woken = asyncio.Event()
        self.at_once = at_once
        self.threads = ThreadPoolExecutor(at_once, "tower")
        self.transfers: set[asyncio.Task[None]] = set()
        self.running = 0

    @property
    def waiting(self) -> int:
        return sum(job.queued for job in self.jobs.values())

    async def encode(self, tiles: Mapping[str, Tile], tenant: str = "", adapter: str = "") -> list[str]:
        """Waits for all the tiles. Returns those that the tower ran on and no other call has counted."""
        self._check_room(tiles, tenant)
        with self.claim(list(tiles), tenant, brought_pixels=True) as jobs:
            for job in jobs:
                if job.needs_pixels:
                    job.tile, job.adapter = tiles[job.key], adapter
            for job in jobs:
                await job.embeddings()
            fresh = [job for job in jobs if job.started and not job.credited]
            for job in fresh:
                job.credited = True
            return [job.key for job in fresh]

    def add_embeddings(self, key: str, data: bytes) -> None:
        """Completes and stores a tile with a client's own embeddings, without the tower."""
        job = self.jobs.setdefault(key, Job(key))
        if job.needs_pixels:
            job.started = job.credited = True
            job.result.set_result(data)
            job.looked_up.set()
            self._start_transfer(self._save({job: data}))

    @contextmanager
    def claim(
        self, keys: Sequence[str], tenant: str = "", brought_pixels: bool = False
    ) -> Iterator[list[Job]]:
        """Starts or joins the tiles' jobs. Their results stay available even if the store evicts them."""
        # A job starts before the store is read and ends after it is written, so no tile is encoded twice.
        new = {key: Job(key) for key in keys if key not in self.jobs}
        self.jobs |= new
        if new:
            self._start_transfer(self.look_up(new))
        jobs = [self.jobs[key] for key in keys]
        for job in jobs:
            job.callers += 1
        self.calls.append(call := Call(tenant, deque(jobs), brought_pixels))
        self.woken.set()
        try:
            yield jobs
        finally:
            self.calls.remove(call)
            for job in jobs:
                job.callers -= 1
                if not job.callers and not job.started:
                    self._forget(job)

    def fail_all(self, error: RequestError) -> None:
        for job in self.jobs.values():
            if not job.result.done():
                job.result.set_result(error)

    async def run(self) -> None:
        """Runs batches for ever, unless it raises DeviceLost."""
        await together([self._run_batches() for _ in range(self.at_once)])

    async def _run_batches(self) -> None:
        while True:
            if batch := self._next_batch():
                self.running += len(batch)
                await self._encode(batch)
                self.running -= len(batch)
            else:
                self.woken.clear()
                await self.woken.wait()

    def _check_room(self, tiles: Mapping[str, Tile], tenant: str) -> None:
        """Refuses new tiles when the queue is full, unless the tenant has no other call in it."""
        new = sum(key not in self.jobs or self.jobs[key].needs_pixels for key in tiles)
        held = self.waiting + self.running
        is_first = not any(call.brought_pixels and call.tenant == tenant for call in self.calls)
        if new and held + new > self.max_tiles and not is_first:
            raise Overloaded(f"{held} tiles are waiting to be encoded. Try again shortly.")

    def _next_batch(self) -> list[tuple[Job, Tile]]:
        """Round-robin over tenants and their calls, so a small image never waits for all of a large one."""
        batch: list[tuple[Job, Tile]] = []
        pixels = 0
        while len(batch) < self.limit.tiles:
            ready = [(call, job, job.tile) for call in self.calls if (job := call.next_job()) and job.tile]
            if not ready:
                break
            call, job, tile = min(
                ready, key=lambda x: (self.tenants.last_served(x[0].tenant), x[0].last_served)
            )
            pixels += tile.width * tile.height
            if batch and (pixels > self.limit.pixels or job.adapter != batch[0][0].adapter):
                break
            self.tenants.mark_served(call.tenant)
            call.last_served = self.tenants.clock
            job.started, job.tile = True, None
            batch.append((job, tile))
        return batch

    async def _encode(self, batch: list[tuple[Job, Tile]]) -> None:
        jobs, tiles = zip(*batch, strict=True)
        try:
            encoded = await asyncio.wrap_future(self.threads.submit(self.run_tower, tiles, jobs[0].adapter))
        except DeviceLost:
            raise
        except Exception as error:
            if len(batch) == 1:
                self._fail(*batch[0], error)
                return
        else:
            for job, data in zip(jobs, encoded, strict=True):
                job.result.set_result(data)
            self._start_transfer(self._save(dict(zip(jobs, encoded, strict=True))))
            return
        # Retry one by one, to find the tile at fault or to use less memory. This is outside the handler,
        # whose traceback holds the failed batch's tensors.
        for pair in batch:
            await self._encode([pair])

    def _fail(self, job: Job, tile: Tile, error: Exception) -> None:
        log.error("The tower failed on a %d x %d tile.", tile.width, tile.height, exc_info=error)
        job.result.set_result(Unprocessable(f"The vision tower failed on an image ({type(error).__name__})."))
        self._forget(job)

    def _start_transfer(self, transfer: Coroutine[Any, Any, None]) -> None:
        """Runs a read or write of the store in the background, so that the tower never waits for it."""
        task = asyncio.create_task(transfer)
        self.transfers.add(task)
        task.add_done_callback(self.transfers.discard)

    async def look_up(self, jobs: Mapping[str, Job]) -> None:
        found = await self.store.get(jobs)
        for key, job in jobs.items():
            job.looked_up.set()
            if key in found and not (job.started or job.result.done()):
                job.result.set_result(found[key])
                self._forget(job)
        self.woken.set()

    async def _save(self, encoded: Mapping[Job, bytes]) -> None:
        await self.store.put({job.key: data for job, data in encoded.items()})
        for job in encoded:
            self._forget(job)

    def _forget(self, job: Job) -> None:
        if self.jobs.get(job.key) is job:
            del self.jobs[job.key]
