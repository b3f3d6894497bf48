"""The pool of decoders, and prefix-aware routing among them."""

import asyncio
import random
from collections.abc import Callable, Mapping

from chiasm_core.errors import Overloaded, ReplicaLost
from chiasm_core.protocol.keys import adapted_scope, block_keys
from chiasm_core.protocol.messages import GenerateRequest, MatchRequest, MatchResponse
from chiasm_core.protocol.services import DecoderApi
from chiasm_core.tasks import together
from chiasm_gateway.clients.crash_guard import CrashGuard
from chiasm_gateway.clients.replicas import Replica, Replicas

MATCH_SECONDS = 1.0

Decoder = Replica[DecoderApi]


def pick(matches: Mapping[Decoder, MatchResponse]) -> Decoder:
    """The decoder with the longest cached prefix, of those that are not overloaded."""
    # This gateway's own count of calls is newer than the decoder's answer, which matters in a burst.
    loads = {decoder: max(match.sequences, decoder.calls) for decoder, match in matches.items()}
    max_load = 2 * min(loads.values()) + 4
    candidates = [
        decoder for decoder, match in matches.items() if not match.full and loads[decoder] < max_load
    ]
    if not candidates:
        return min(loads, key=loads.__getitem__)
    return max(candidates, key=lambda decoder: (matches[decoder].blocks, -loads[decoder], random.random()))


async def match_prefix(decoder: Decoder, request: MatchRequest) -> MatchResponse:
    try:
        async with asyncio.timeout(MATCH_SECONDS):
            with decoder.call() as api:
                return await api.match(request)
    except (ReplicaLost, Overloaded, TimeoutError):
        return MatchResponse(blocks=0, sequences=2**20, full=True)


class Decoders:
    def __init__(self, replicas: Replicas[DecoderApi]) -> None:
        self.replicas = replicas
        self.crash_guard = CrashGuard()
        self.contexts: list[int] = []  # as last reported

    def context(self, configured: int) -> int:
        """The shortest context of any decoder, so that each can continue another's answer."""
        statuses = (replica.status for replica in self.replicas.ready())
        self.contexts = [status.context for status in statuses if status and status.context] or self.contexts
        return min([configured, *self.contexts])

    async def report_capacity(self, report: Callable[[int], None]) -> None:
        """Reports the queues' total size after each probe. With no decoder ready, the last report stands."""
        while True:
            if ready := self.replicas.ready():
                used = self.replicas.precision()
                report(sum(r.status.queue_capacity for r in ready if r.status and r.dtype == used))
            await self.replicas.next_probe()

    async def choose(self, request: GenerateRequest, emitted: list[int], dtype: str) -> Decoder:
        """Picks a decoder by cached prefix and load, after waiting for one that can serve the request.

        It must have the request's adapter, and compute in `dtype`. A new answer gives no dtype, and gets the
        most common one: equal requests then get equal answers, and the most decoders can take it over.
        """

        def suits(decoder: Decoder) -> bool:
            return decoder.offers(request.adapter, dtype or self.replicas.precision())

        scope = adapted_scope(request.scope, request.adapter)
        while len(ready := await self.replicas.wait(suits)) > 1:
            prefix = MatchRequest(block_keys(scope, request.prompt + emitted, request.spans))
            answers = await together(match_prefix(decoder, prefix) for decoder in ready)
            if matches := {r: answer for r, answer in zip(ready, answers, strict=True) if r.status}:
                return pick(matches)
        return ready[0]
