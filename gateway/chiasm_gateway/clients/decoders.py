"""Chooses a decoder, the one that holds the prefix, and reads its stream."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, Mapping

import aiohttp
import msgspec

from chiasm_core.errors import Overloaded
from chiasm_core.protocol.keys import adapted_scope, block_keys
from chiasm_core.protocol.messages import GenerateOutput, GenerateRequest, MatchRequest, MatchResponse
from chiasm_core.tasks import together
from chiasm_gateway.clients.blame import Blame
from chiasm_gateway.clients.replicas import Lost, Replica, Replicas

MATCH_SECONDS = 1.0
UPDATE = msgspec.json.Decoder(GenerateOutput)


def pick(offers: Mapping[Replica, MatchResponse]) -> Replica:
    """The decoder with the longest prefix, of those that are not overloaded."""
    # This gateway's own count is newer than the offer, which matters in a burst.
    loads = {replica: max(offer.sequences, replica.calls) for replica, offer in offers.items()}
    fair = 2 * min(loads.values()) + 4
    able = [replica for replica, offer in offers.items() if not offer.full and loads[replica] < fair]
    if not able:
        return min(loads, key=loads.__getitem__)
    return max(able, key=lambda replica: (offers[replica].blocks, -loads[replica], random.random()))


class Decoders:
    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.blame = Blame()
        self.contexts: list[int] = []  # as last reported

    def context(self, configured: int) -> int:
        """The least that any decoder has room for, so that each can continue another's answer."""
        statuses = (replica.status for replica in self.replicas.ready())
        self.contexts = [status.context for status in statuses if status and status.context] or self.contexts
        return min([configured, *self.contexts])

    async def choose(self, request: GenerateRequest, emitted: list[int], dtype: str) -> Replica:
        """An empty `dtype` asks for none in particular."""
        scope = adapted_scope(request.scope, request.adapter)
        while len(ready := await self.replicas.wait(lambda r: r.offers(request.adapter, dtype))) > 1:
            question = MatchRequest(block_keys(scope, request.prompt + emitted, request.spans))
            answers = await together(offer(replica, question) for replica in ready)
            if offers := {r: answer for r, answer in zip(ready, answers, strict=True) if r.status}:
                return pick(offers)
        return ready[0]


async def offer(replica: Replica, question: MatchRequest) -> MatchResponse:
    try:
        async with asyncio.timeout(MATCH_SECONDS):
            return await replica.ask("/match", question, MatchResponse)
    except (Lost, Overloaded, TimeoutError):
        return MatchResponse(blocks=0, sequences=2**20, full=True)


async def read_updates(response: aiohttp.ClientResponse) -> AsyncGenerator[GenerateOutput, None]:
    """Raises Lost if the lines end before one has said that it is the last."""
    rest = b""
    async for data in response.content.iter_any():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            update = UPDATE.decode(line)
            if update.finish:
                with contextlib.suppress(aiohttp.ClientError):
                    await response.read()  # to its end, so that the connection can be used again
            yield update
    raise Lost("its stream broke off")
