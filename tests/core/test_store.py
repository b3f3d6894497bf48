import asyncio
import os
import signal

import pytest

from chiasm_core.store import ENTRY_OVERHEAD, PREFIX, MemoryStore, RedisStore


def test_memory_store_evicts_the_least_recently_used():
    async def scenario():
        store = MemoryStore(2 * (100 + ENTRY_OVERHEAD), 60)
        await store.put({"a": bytes(100), "b": bytes(100)})
        await store.get(["a"])
        await store.put({"c": bytes(100)})
        return await store.get(["a", "b", "c"])

    assert set(asyncio.run(scenario())) == {"a", "c"}


def test_memory_entries_expire():
    async def scenario():
        store = MemoryStore(2**20, 0.01)
        await store.put({"a": b"1"})
        await asyncio.sleep(0.02)
        return await store.get(["a"]), store.room

    assert asyncio.run(scenario()) == ({}, 2**20)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda redis, key: redis.setrange(key, 40, b"\xff"),
        lambda redis, key: redis.set(key, redis.get(key)[:-1]),
        lambda redis, key: redis.set(key, b""),
        lambda redis, key: redis.set(key, redis.get(PREFIX + "good")),
        lambda redis, key: (redis.delete(key), redis.lpush(key, b"list")),
    ],
    ids=["flipped", "cut", "empty", "another key's", "another type"],
)
def test_a_damaged_or_foreign_entry_is_a_miss_and_can_be_replaced(redis_server, spoil, monkeypatch):
    monkeypatch.setattr("chiasm_core.store.PATIENCE", 30)  # a slow answer would be a miss too

    async def scenario():
        store = RedisStore(redis_server.url, 60)
        await store.put({"good": b"g" * 50, "bad": b"b" * 50})
        spoil(redis_server.client, PREFIX + "bad")
        assert await store.get(["bad", "good"]) == {"good": b"g" * 50}
        await store.put({"bad": b"new"})
        assert await store.get(["bad"]) == {"bad": b"new"}
        await store.close()

    asyncio.run(scenario())
    assert 0 < redis_server.client.ttl(PREFIX + "good") <= 60


def test_a_frozen_redis_costs_one_time_out_and_is_used_again_when_it_wakes(redis_server):
    async def scenario():
        store = RedisStore(redis_server.url, 60)
        await store.put({"a": b"1"})
        redis_server.process.send_signal(signal.SIGSTOP)
        os.waitpid(redis_server.process.pid, os.WUNTRACED)
        assert await store.get(["a"]) == {}
        with pytest.raises(StopIteration) as stop:  # it returns without once waiting
            store.get(["a"]).send(None)
        assert stop.value.value == {}
        redis_server.process.send_signal(signal.SIGCONT)
        await asyncio.wait_for(store.revival, 30)
        assert await store.get(["a"]) == {"a": b"1"}
        await store.close()

    asyncio.run(scenario())
