import asyncio
import threading

import pytest

from chiasm_core.errors import Overloaded, Unprocessable
from chiasm_core.protocol.messages import Tile
from chiasm_core.store import MemoryStore
from chiasm_encoder.batcher import Batcher, BatchLimit


async def settle():
    """Lets every task run until it waits for the tower. Turns of the loop are counted, not timed."""
    for _ in range(20):
        await asyncio.sleep(0)


class Bench:
    """A batcher whose tower records its batches, and blocks until `go` is set."""

    def __init__(self, batch_tiles=1, max_tiles=100, batch_pixels=100, store=None, at_once=1):
        self.batches, self.go = [], threading.Event()
        limit = BatchLimit(batch_tiles, batch_pixels)
        self.batcher = Batcher(self.encode, store or MemoryStore(2**20, 60), limit, max_tiles, at_once)
        self.task = asyncio.create_task(self.batcher.run())

    def encode(self, tiles, adapter):
        batch = "".join(tile.pixels.decode() for tile in tiles)
        self.batches.append(batch)
        self.go.wait(30)
        if "!" in batch:
            raise MemoryError
        return [tile.pixels.upper() for tile in tiles]

    async def ask(self, names, tenant="", width=1):
        """Starts a call that brings pixels, as a gateway does."""
        tiles = {name: Tile(width, 1, name.encode()) for name in names}
        call = asyncio.create_task(self.batcher.encode(tiles, tenant))
        await settle()
        return call

    async def fetch(self, names):
        """Starts a call that waits for embeddings, as a decoder does."""

        async def embeddings():
            with self.batcher.claim(list(names)) as jobs:
                return b"".join([await job.embeddings() for job in jobs])

        call = asyncio.create_task(embeddings())
        await settle()
        return call


def in_a_loop(test):
    return lambda: asyncio.run(test())


@in_a_loop
async def test_one_tile_does_not_wait_for_all_of_a_large_image():
    bench = Bench()
    calls = [await bench.ask("abcdefghijklmnopq"), await bench.ask("z")]
    bench.go.set()
    await asyncio.gather(*calls)
    assert "".join(bench.batches) == "azbcdefghijklmnopq"


@in_a_loop
async def test_a_second_batch_starts_while_the_first_runs_and_a_third_waits():
    bench = Bench(batch_tiles=2, at_once=2)
    calls = [await bench.ask("abc!e"), await bench.fetch("abce")]
    assert (bench.batcher.running, bench.batcher.waiting) == (4, 1)
    bench.go.set()
    failed, embeddings = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(failed), embeddings) == (Unprocessable, b"ABCE")


@in_a_loop
async def test_batches_are_filled_across_calls():
    bench = Bench(batch_tiles=4)
    calls = [await bench.ask(names) for names in ("a", "b", "cd", "e")]
    bench.go.set()
    answers = await asyncio.gather(*calls)
    assert [sorted(batch) for batch in bench.batches] == [["a"], list("bcde")]
    assert answers[2] == ["c", "d"]
    assert await (await bench.fetch("cd")) == b"CD"


@in_a_loop
async def test_a_batch_holds_no_more_pixels_than_its_limit_unless_it_is_one_tile():
    bench = Bench(batch_tiles=4, batch_pixels=10)
    calls = [await bench.ask("a", width=11), await bench.ask("bcd", width=4)]
    bench.go.set()
    await asyncio.gather(*calls)
    assert bench.batches == ["a", "bc", "d"]


@in_a_loop
async def test_embeddings_reach_a_caller_that_waits_for_them_although_the_store_keeps_nothing():
    bench = Bench(store=MemoryStore(1, 60))
    fetched = await bench.fetch("ab")
    bench.go.set()
    await (await bench.ask("ab"))
    assert await fetched == b"AB"


@in_a_loop
async def test_the_tower_does_not_wait_for_a_write_and_a_tile_being_written_is_not_encoded_again():
    class Slow(MemoryStore):
        async def put(self, entries):
            if entries:
                await asyncio.Event().wait()

    bench = Bench(store=Slow(2**20, 60))
    bench.go.set()
    assert [await (await bench.ask("abc")), await (await bench.ask("abc"))] == [list("abc"), []]
    assert bench.batches == list("abc")


@in_a_loop
async def test_a_tile_is_encoded_and_credited_once_even_if_its_first_caller_leaves():
    bench = Bench()
    first, second, by_key = await bench.ask("abc"), await bench.ask("ab"), await bench.fetch("b")
    first.cancel()
    await settle()
    bench.go.set()
    answers = [await second, await by_key, await (await bench.ask("ab"))]
    assert bench.batches == ["a", "b"]  # nobody wanted c any more
    assert answers == [["a", "b"], b"B", []]
    assert not bench.batcher.jobs and not bench.batcher.calls


@in_a_loop
async def test_a_tile_that_fails_the_tower_fails_only_its_own_call():
    bench = Bench(batch_tiles=4)
    _, good, bad = [await bench.ask(names) for names in ("a", "bc", "!")]
    bench.go.set()
    assert await good == ["b", "c"]
    with pytest.raises(Unprocessable):
        await bad


@in_a_loop
async def test_a_full_queue_refuses_at_once():
    bench = Bench(max_tiles=3)
    first, refused, joined = [await bench.ask(names) for names in ("abc", "d", "c")]
    assert isinstance(refused.exception(), Overloaded)
    bench.go.set()
    assert sorted(await joined + await first) == ["a", "b", "c"]


@in_a_loop
async def test_a_tenant_is_admitted_and_gets_every_other_batch_beside_anothers_flood():
    bench = Bench(max_tiles=5)
    calls = [await bench.ask(name, tenant="flood") for name in "abcde"] + [
        await bench.ask("xy", tenant="other")
    ]
    bench.go.set()
    await asyncio.gather(*calls)
    assert "".join(bench.batches) == "axbycde"
