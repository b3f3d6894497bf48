import asyncio
import os
import signal

import pytest
from prometheus_client import REGISTRY

from chiasm.launcher import free_ports
from chiasm_core.store import CHECKSUM_BYTES, ENTRY_OVERHEAD, PREFIX, MemoryStore, RedisStore, part_key
from tests.support.redis_server import RedisServer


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
        return await store.get(["a"]), store.entries.currsize

    assert asyncio.run(scenario()) == ({}, 0)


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


def refusals():
    return REGISTRY.get_sample_value("chiasm_redis_errors_total", {"kind": "refused"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--rename-command GETEX GONE", "unknown command"),
        ("--maxmemory 1 --maxmemory-policy noeviction", "OutOfMemoryError"),
        ("--cluster-enabled yes --cluster-port {port} --dir {folder}", "ClusterDownError"),
    ],
    ids=["before 6.2", "full", "cluster"],
)
def test_a_refused_command_is_a_miss_that_is_counted_and_logged_once(options, words, tmp_path, caplog):
    async def scenario():
        store = RedisStore(server.url, 60)
        for _ in range(3):
            await store.put({"a": b"1"})
            assert await store.get(["a"]) == {}
        assert not store.revival
        await store.close()

    before, server = refusals(), RedisServer()
    try:
        server.start(*options.format(port=free_ports(1)[0], folder=tmp_path).split())
        asyncio.run(scenario())
    finally:
        server.kill()
    [line] = [record.getMessage() for record in caplog.records if record.name == "chiasm_core.store"]
    assert words in line and "6.2 or later" in line
    assert refusals() - before in (3, 6)


def test_a_value_that_takes_longer_than_the_timeout_on_a_slow_link_still_arrives(redis_server):
    async def trickle(source, sink):
        while data := await source.read(2**14):
            sink.write(data)
            await asyncio.sleep(0.02)
        sink.close()

    async def link(reader, writer):
        answers, questions = await asyncio.open_connection("127.0.0.1", redis_server.port)
        await asyncio.gather(trickle(reader, questions), trickle(answers, writer))

    async def scenario():
        async with await asyncio.start_server(link, "127.0.0.1") as proxy:
            store = RedisStore(f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", 60)
            await store.put({"a": value})
            assert await store.get(["a"]) == {"a": value}
            await store.close()

    value = os.urandom(70 * 2**14)  # 1.4 s each way
    asyncio.run(scenario())


@pytest.mark.parametrize("size", [2**20 - CHECKSUM_BYTES, 2**20, 5 * 2**19])
def test_a_value_larger_than_redis_allows_is_stored_in_parts(redis_server, monkeypatch, size):
    monkeypatch.setattr("chiasm_core.store.PATIENCE", 30)
    monkeypatch.setattr("chiasm_core.store.PART_BYTES", 2**19)
    redis_server.client.config_set("proto-max-bulk-len", 2**20)  # 512 MiB by default

    async def scenario():
        store, entries = RedisStore(redis_server.url, 60), {"large": os.urandom(size), "small": b"1"}
        await store.put(entries)
        assert await store.get(entries) == entries
        redis_server.client.delete(part_key("large", 1))
        assert await store.get(entries) == {"small": b"1"}
        await store.close()

    asyncio.run(scenario())


def test_after_a_refused_overwrite_no_gateway_keeps_reading_the_old_value(redis_server, monkeypatch):
    monkeypatch.setattr("chiasm_core.store.PATIENCE", 30)

    async def scenario():
        store, other = RedisStore(redis_server.url, 60), RedisStore(redis_server.url, 60)
        await store.overwrite("name", b"old")
        redis_server.client.config_set("maxmemory-policy", "noeviction")
        redis_server.client.config_set("maxmemory", 1)
        await store.overwrite("name", b"new")
        assert await store.get(["name"]) == {}
        await asyncio.wait_for(store.unlinking, 30)
        assert await other.get(["name"]) == {}
        redis_server.client.config_set("maxmemory", 0)
        await store.overwrite("name", b"newer")
        assert await store.get(["name"]) == {"name": b"newer"}
        await store.close(), await other.close()

    asyncio.run(scenario())
