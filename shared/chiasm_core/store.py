"""The cache of embeddings and manifests, in Redis or in memory. It may lose any entry at any time."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Protocol

import xxhash
from cachetools import TTLCache
from prometheus_client import Counter
from redis.asyncio import Redis
from redis.asyncio.client import Pipeline
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from chiasm_core.tasks import Interrupted, unless

log = logging.getLogger(__name__)

PREFIX = "chiasm:"
ENTRY_OVERHEAD = 300  # bytes that the key and its bookkeeping take
CHECKSUM_BYTES = 16
PART_BYTES = 2**27  # a longer entry is split into parts, since Redis refuses a value of over 512 MiB
UNLINK_INTERVAL = 0.1
PATIENCE = 1.0  # seconds of silence from Redis
PING_INTERVAL = 0.25  # while a transfer lasts
LONGEST_TRANSFER = 120  # seconds, for when one connection is lost although Redis answers on another
LOG_INTERVAL = 60
NEEDS = "Chiasm needs Redis 6.2 or later, not a cluster, with maxmemory-policy allkeys-lru."

ERRORS = Counter("chiasm_redis_errors", "Commands that Redis refused, and times that it was down.", ["kind"])
REFUSED, DOWN = ERRORS.labels("refused"), ERRORS.labels("down")


class Store(Protocol):
    async def get(self, keys: Collection[str]) -> dict[str, bytes]:
        """The entries that exist. Reading one renews its lifetime."""

    async def put(self, entries: Mapping[str, bytes]) -> None: ...

    async def overwrite(self, key: str, value: bytes) -> None:
        """For a key whose value can change. Even if the write fails, `get` never returns the old value."""

    async def close(self) -> None: ...


class MemoryStore:
    """An LRU cache of at most `max_bytes`, whose entries expire `seconds` after their last use."""

    def __init__(self, max_bytes: int, seconds: float) -> None:
        self.entries: TTLCache[str, bytes] = TTLCache(
            max_bytes, seconds, getsizeof=lambda value: len(value) + ENTRY_OVERHEAD
        )

    def __contains__(self, key: str) -> bool:
        """Unlike `get`, this does not renew the entry's lifetime."""
        return key in self.entries

    async def get(self, keys: Collection[str]) -> dict[str, bytes]:
        with self.entries.timer:  # stops the cache's clock, so that nothing expires between test and read
            found = {key: self.entries[key] for key in keys if key in self.entries}
        self.entries.update(found)
        return found

    async def put(self, entries: Mapping[str, bytes]) -> None:
        for key, value in entries.items():
            self.entries.pop(key, None)  # even if the new value is too large to replace it
            if len(value) + ENTRY_OVERHEAD <= self.entries.maxsize:
                self.entries[key] = value

    async def overwrite(self, key: str, value: bytes) -> None:
        await self.put({key: value})

    async def close(self) -> None:
        self.entries.clear()


def checksum(key: str, value: bytes) -> bytes:
    """The hash stored before each value. It covers the key, so a value copied from another key fails too."""
    hasher = xxhash.xxh3_128(key.encode())
    hasher.update(value)
    return hasher.digest()


def part_key(key: str, index: int) -> str:
    return f"{PREFIX}{key}:{index}" if index else PREFIX + key


def checked_value(key: str, entry: bytes) -> bytes | None:
    value = entry[CHECKSUM_BYTES:]
    return value if entry[:CHECKSUM_BYTES] == checksum(key, value) else None


class RedisStore:
    """A circuit breaker over Redis: after one failure, every call misses at once until a ping succeeds.

    redis-py's timeout covers a whole value, so a large one on a slow link would look like a failure. Here a
    transfer may last as long as Redis answers pings on another connection.
    """

    def __init__(self, url: str, seconds: int) -> None:
        self.redis = Redis.from_url(
            url,
            socket_timeout=None,
            socket_connect_timeout=PATIENCE,
            retry=Retry(NoBackoff(), 0),
            max_connections=4096,
        )
        self.seconds = seconds
        self.revival: asyncio.Task[None] | None = None  # pings Redis while it is down
        self.stale: set[str] = set()  # keys whose old values Redis may still hold after a failed overwrite
        self.unlinking: asyncio.Task[None] | None = None
        self.logged: dict[type, float] = {}  # when each kind of refusal was last logged

    async def get(self, keys: Collection[str]) -> dict[str, bytes]:
        parts: dict[str, list[bytes]] = {key: [] for key in keys if key not in self.stale}
        unfinished = list(parts)
        while unfinished:
            pipeline = self.redis.pipeline(transaction=False)
            for key in unfinished:
                pipeline.getex(part_key(key, len(parts[key])), ex=self.seconds)
            for key, part in zip_longest(unfinished, await self._send(pipeline)):
                parts[key].append(part if isinstance(part, bytes) else b"")
            unfinished = [key for key in unfinished if len(parts[key][-1]) == PART_BYTES]
        values = {key: checked_value(key, b"".join(parts.pop(key))) for key in list(parts)}
        return {key: value for key, value in values.items() if value is not None}

    async def put(self, entries: Mapping[str, bytes]) -> None:
        await self._write(entries)

    async def overwrite(self, key: str, value: bytes) -> None:
        if await self._write({key: value}):
            self.stale.discard(key)
            return
        self.stale.add(key)
        if not self.unlinking or self.unlinking.done():
            self.unlinking = asyncio.create_task(self._unlink_stale())

    async def delete(self, keys: Collection[str]) -> bool:
        """Returns whether Redis acknowledged it."""
        index, has_more = 0, True
        while has_more:
            pipeline = self.redis.pipeline(transaction=False)
            pipeline.unlink(*(part_key(key, index) for key in keys))
            if not ((replies := await self._send(pipeline)) and isinstance(replies[0], int)):
                return False
            index, has_more = index + 1, replies[0] > 0
        return True

    @property
    def is_down(self) -> bool:
        return self.revival is not None

    async def close(self) -> None:
        for task in filter(None, (self.revival, self.unlinking)):
            task.cancel()
        await self.redis.aclose()

    async def _write(self, entries: Mapping[str, bytes]) -> bool:
        """Whether Redis acknowledged all. An entry's last part is the one that is shorter than PART_BYTES."""
        pipeline = self.redis.pipeline(transaction=False)
        for key, value in entries.items():
            entry = memoryview(checksum(key, value) + value)
            for index, start in enumerate(range(0, len(entry) + 1, PART_BYTES)):
                pipeline.set(part_key(key, index), entry[start : start + PART_BYTES], ex=self.seconds)
        return set(await self._send(pipeline)) == {True}

    async def _unlink_stale(self) -> None:
        """Deletes the old values as soon as Redis allows it, so that other gateways do not read them."""
        while keys := set(self.stale):
            with suppress(RedisError, OSError):
                async with asyncio.timeout(PATIENCE):
                    await self.redis.unlink(*(part_key(key, 0) for key in keys))
                self.stale -= keys
            await asyncio.sleep(UNLINK_INTERVAL)

    async def _send(self, pipeline: Pipeline) -> list[Any]:
        if self.revival:
            return []
        try:
            async with asyncio.timeout(LONGEST_TRANSFER):
                replies: list[Any] = await unless(
                    self._until_silent(), pipeline.execute(raise_on_error=False)
                )
        except (RedisError, OSError, Interrupted) as error:
            if not self.revival:
                DOWN.inc()
                log.warning("Going on without Redis until it answers again: %s", str(error) or "it is silent")
                self.revival = asyncio.create_task(self._revive())
            return []
        for reply in replies:
            if isinstance(reply, RedisError):
                self._report_refusal(reply)
        return replies

    def _report_refusal(self, error: RedisError) -> None:
        """Counts and logs a refused command. The caller sees only a miss, which would hide a broken cache."""
        REFUSED.inc()
        now, kind = time.monotonic(), type(error)
        if now - self.logged.get(kind, -math.inf) > LOG_INTERVAL:
            self.logged[kind] = now
            log.warning("Redis refused a command (%s: %.200s). %s", kind.__name__, error, NEEDS)

    async def _answers(self) -> bool:
        try:
            async with asyncio.timeout(PATIENCE):
                await self.redis.ping()
        except (RedisError, OSError):
            return False
        return True

    async def _until_silent(self) -> None:
        await asyncio.sleep(PING_INTERVAL)
        while await self._answers():
            await asyncio.sleep(PING_INTERVAL)

    async def _revive(self) -> None:
        while self.revival:
            await self.redis.connection_pool.disconnect(inuse_connections=False)
            if await self._answers():
                self.revival = None
            else:
                await asyncio.sleep(PATIENCE)
        log.info("Redis answers again.")
