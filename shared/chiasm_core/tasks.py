"""Helpers for running coroutines concurrently."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

log = logging.getLogger(__name__)
K = TypeVar("K")
T = TypeVar("T")
STALL_CHECKS = 10


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest before it is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


class SingleFlight(Generic[K, T]):
    """Concurrent callers with the same key share one result.

    The first caller does the work. If it fails or is cancelled, the next one does it with its own inputs.
    """

    def __init__(self) -> None:
        self.results: dict[K, asyncio.Future[T | None]] = {}

    def __contains__(self, key: K) -> bool:
        return key in self.results

    async def run(self, key: K, work: Callable[[], Awaitable[T]]) -> T:
        while key in self.results:
            if (shared := await asyncio.shield(self.results[key])) is not None:
                return shared
        self.results[key], result = asyncio.Future(), None
        try:
            return (result := await work())
        finally:
            self.results.pop(key).set_result(result)


class Interrupted(Exception):
    """The event that `unless` was given came before its work was done."""


async def unless(event: Awaitable[object], work: Awaitable[Any]) -> Any:
    """The result of `work`, or Interrupted if `event` comes first. Neither outlives the call."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(work), asyncio.ensure_future(event)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if tasks[0] not in done:
        raise Interrupted
    return tasks[0].result()


async def until_stalled(busy: Callable[[], bool], progress: Callable[[], object], seconds: float) -> None:
    """A watchdog. Returns once `busy` has held for `seconds` with no change in `progress`.

    Checks are counted, not timed, so a process that was suspended is not stalled when it wakes.
    """
    seen, quiet = progress(), 0
    while quiet < STALL_CHECKS:
        await asyncio.sleep(seconds / STALL_CHECKS)
        now = progress()
        seen, quiet = now, quiet + 1 if busy() and now == seen else 0
    log.error("Work is waiting, and nothing has advanced for %g s (--stall-seconds).", seconds)
