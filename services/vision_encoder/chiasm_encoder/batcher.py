"""Batches tiles for the vision tower. Concurrent calls share a tile's work, and tenants take turns.

Background tiles start only while no live call is open. On a CPU, where one tile can take seconds, they have a
thread of their own, whose forward pass also pauses as soon as a live call comes.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from chiasm_core.errors import DeviceLost, Overloaded, RequestError, Unprocessable
from chiasm_core.fairness import RoundRobin
from chiasm_core.protocol.messages import Priority, Tile
from chiasm_core.store import Store
from chiasm_core.tasks import together

log = logging.getLogger(__name__)

RunTower = Callable[[Sequence[Tile], str], list[bytes]]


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
    jobs: deque[Job]  # those that have yet to start
    all_jobs: frozenset[Job]
    brought_pixels: bool
    priority: Priority
    last_served: int = 0  # on the clock of the tenants' round robin

    def next_job(self) -> Job | None:
        while self.jobs and (self.jobs[0].started or self.jobs[0].result.done()):
            self.jobs.popleft()
        return self.jobs[0] if self.jobs and self.jobs[0].queued and self.jobs[0].looked_up.is_set() else None


class Batcher:
    def __init__(
        self,
        run_tower: RunTower,
        store: Store,
        limit: BatchLimit,
        max_tiles: int,
        at_once: int = 1,
        run_pausable: Callable[[Sequence[Tile], str, threading.Event], list[bytes]] | None = None,
    ) -> None:
        """`at_once` batches may be in `run_tower`, each on a thread of its own, and one in `run_pausable`."""
        self.run_pausable = run_pausable
        self.background_may_run = threading.Event()
        self.background_may_run.set()
        self.pausable: set[Job] = set()  # in `run_pausable`
        self.run_tower = run_tower
        self.store = store
        self.limit = limit
        self.max_tiles = max_tiles  # the queue's limit (--max-queued-tiles), not a batch's or an image's
        self.jobs: dict[str, Job] = {}
        self.calls: list[Call] = []
        self.tenants = RoundRobin()
        self.woken = asyncio.Event()
        self.at_once = at_once
        self.threads = ThreadPoolExecutor(at_once + 1, "tower")
        self.transfers: set[asyncio.Task[None]] = set()
        self.running = 0

    @property
    def waiting(self) -> int:
        return sum(job.queued for job in self.jobs.values())

    @property
    def is_busy(self) -> bool:
        """Whether the tower should be making progress."""
        return self.running > (0 if self.background_may_run.is_set() else len(self.pausable))

    async def encode(
        self,
        tiles: Mapping[str, Tile],
        tenant: str = "",
        adapter: str = "",
        priority: Priority = Priority.LIVE,
    ) -> list[str]:
        """Waits for all the tiles. Returns those that the tower ran on and no other call has counted."""
        self._check_room(tiles, tenant, priority)
        with self.claim(list(tiles), tenant, brought_pixels=True, priority=priority) as jobs:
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
        self,
        keys: Sequence[str],
        tenant: str = "",
        brought_pixels: bool = False,
        priority: Priority = Priority.LIVE,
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
        self.calls.append(call := Call(tenant, deque(jobs), frozenset(jobs), brought_pixels, priority))
        self._calls_changed()
        try:
            yield jobs
        finally:
            self.calls.remove(call)
            self._calls_changed()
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
        lanes = [self._run_batches(is_pausable=False) for _ in range(self.at_once)]
        await together([*lanes, self._run_batches(is_pausable=True)] if self.run_pausable else lanes)

    async def _run_batches(self, is_pausable: bool) -> None:
        while True:
            priority = min((call.priority for call in self.calls), default=Priority.LIVE)
            is_for_this_lane = is_pausable == bool(priority and self.run_pausable)
            if is_for_this_lane and (batch := self._next_batch(priority)):
                jobs = {job for job, _ in batch} if is_pausable else set()
                self.pausable |= jobs
                self.running += len(batch)
                await self._encode(batch, self._run_in_background if is_pausable else self.run_tower)
                self.running -= len(batch)
                self.pausable -= jobs
            else:
                self.woken.clear()
                await self.woken.wait()

    def _run_in_background(self, tiles: Sequence[Tile], adapter: str) -> list[bytes]:
        assert self.run_pausable
        return self.run_pausable(tiles, adapter, self.background_may_run)

    def _calls_changed(self) -> None:
        """Pauses the background pass while a live call is open, unless such a call needs its result."""
        live = [call for call in self.calls if call.priority == Priority.LIVE]
        if live and not any(self.pausable & call.all_jobs for call in live):
            self.background_may_run.clear()
        else:
            self.background_may_run.set()
        self.woken.set()

    def _check_room(self, tiles: Mapping[str, Tile], tenant: str, priority: Priority) -> None:
        """Refuses new tiles when the queue is full, unless the tenant has no other such call in it.

        Background tiles may fill only part of the queue, so that they never get a live request refused.
        """
        new = sum(key not in self.jobs or self.jobs[key].needs_pixels for key in tiles)
        held = self.waiting + self.running
        peers = (call for call in self.calls if call.brought_pixels and call.priority == priority)
        is_first = not any(call.tenant == tenant for call in peers)
        if new and held + new > self.max_tiles / 2**priority and not is_first:
            raise Overloaded(f"{held} tiles are waiting to be encoded. Try again shortly.")

    def _next_batch(self, priority: Priority) -> list[tuple[Job, Tile]]:
        """Round-robin over tenants and their calls, so a small image never waits for all of a large one."""
        batch: list[tuple[Job, Tile]] = []
        pixels, calls = 0, [call for call in self.calls if call.priority == priority]
        while len(batch) < self.limit.tiles:
            ready = [(call, job, job.tile) for call in calls if (job := call.next_job()) and job.tile]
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

    async def _encode(self, batch: list[tuple[Job, Tile]], run_tower: RunTower) -> None:
        jobs, tiles = zip(*batch, strict=True)
        try:
            encoded = await asyncio.wrap_future(self.threads.submit(run_tower, tiles, jobs[0].adapter))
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
            await self._encode([pair], run_tower)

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
