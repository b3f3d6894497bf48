"""No admitted request waits for ever on the gateway's budgets, however they are contended."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest

from chiasm_core.errors import Overloaded
from chiasm_core.protocol.messages import EncodeRequest, Tile
from chiasm_core.settings import Api
from chiasm_gateway.admission import AdmissionControl
from chiasm_gateway.fair_semaphore import FairSemaphore, current_caller
from chiasm_gateway.media.preprocessing import DecodePool, PlannedImage, Preprocessor
from chiasm_gateway.media.tiles import RequestTiles

LIMIT = 1000


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


class CountingPreprocessor(Preprocessor):
    """Makes each image one tile of the file's size, after a sandbox's slot and a wait for --decode-bytes."""

    def __init__(self, settings):
        super().__init__(None, settings, None, DecodePool(settings))
        self.turns, self.decodes = FairSemaphore(2), Counter()

    async def _preprocess(self, scope, dtype, image):
        self.decodes[image] += 1
        async with self.turns.take(current_caller.get()):
            await ticks(3)
        return await self.pool.run(lambda: [(image.file_digest, Tile(1, 1, image.data))], len(image.data))


def planned_image(name, size):
    layout = SimpleNamespace(tiles=(), steps=(), pieces=())
    return PlannedImage(bytes(size), name, SimpleNamespace(index=0), name, layout)


@pytest.mark.parametrize("seed", range(30))
def test_requests_that_each_hold_part_of_the_memory_all_get_their_pixels_with_few_decodes(seed):
    rng = random.Random(seed)
    settings = Api(max_queued_bytes=LIMIT, decode_bytes=LIMIT // 2, api_key=rng.choice([[], ["a:1", "b:2"]]))
    admission, preprocessor = AdmissionControl(settings), CountingPreprocessor(settings)
    beyond_the_budget = set()

    async def request(number, tenant, images, others_have_their_pixels):
        async with admission.admit(tenant) as ctx:
            with suppress(Overloaded):
                ctx.charge(rng.randrange(LIMIT // 2))  # its body
            tiles = RequestTiles(EncodeRequest("", {}), "", preprocessor, None, ctx)
            tiles.manifests = {image: [image.file_digest] for image in images}
            keys = [image.file_digest for image in images]
            async with tiles.pixels(keys, may_wait=True) as pixels:
                assert list(pixels) == keys
                if pixels.keys() - tiles.kept.keys():
                    beyond_the_budget.add(number)
                try:
                    await ticks(rng.randrange(20))  # the encoder works
                    assert len(beyond_the_budget) <= 1
                finally:
                    beyond_the_budget.discard(number)
            await others_have_their_pixels()  # so no request can count on another's memory being freed

    async def scenario():
        count = rng.randrange(2, 9)
        leavers = rng.sample(range(count), rng.randrange(count - 1))
        barrier, tasks = asyncio.Barrier(count - len(leavers)), []
        for number in range(count):
            images = [
                planned_image(f"{number}/{n}", rng.randrange(1, 400)) for n in range(rng.randrange(1, 15))
            ]
            end = asyncio.Event().wait if number in leavers else barrier.wait
            tenant = rng.choice("ab") if settings.api_key else ""
            tasks.append(asyncio.create_task(request(number, tenant, images, end)))
        for number in leavers:
            await ticks(rng.randrange(200))
            tasks[number].cancel()
        outcomes = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)
        assert [outcome for outcome in outcomes if isinstance(outcome, Exception)] == []
        await asyncio.to_thread(preprocessor.pool.threads.shutdown)

    asyncio.run(scenario())
    assert max(preprocessor.decodes.values()) <= 2
    assert (
        admission.memory.held.total(),
        preprocessor.pool.memory.held,
        preprocessor.turns.held.total(),
    ) == (
        0,
        0,
        0,
    )
