"""One request's choices as sequences on the decoders, each sent again until it has ended."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace

from chiasm_core.errors import Overloaded, Unavailable, Unprocessable
from chiasm_core.protocol.messages import (
    RETRY_REASONS,
    GenerateOutput,
    GenerateRequest,
    SamplingParams,
    Token,
)
from chiasm_gateway.clients.blame import signature
from chiasm_gateway.clients.decoders import Decoders, read_updates
from chiasm_gateway.clients.replicas import Lost, Replica
from chiasm_gateway.media.tiles import RequestTiles, TilesMoved

SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps choice 1 of seed 7 from being choice 0 of seed 8
MOST_LOSSES = 16
RETRY_SECONDS = 0.25


@dataclass(eq=False)
class Choice:
    """What a choice's next attempt continues from."""

    sampling: SamplingParams
    patience: float  # seconds that it may still wait for a place
    emitted: list[int] = field(default_factory=list)
    dtype: str = ""  # an answer that has begun goes on only in the precision that it began in
    losses: int = 0  # of decoders
    crashes: int = 0  # decoders that ended while they had it, since its latest token. A pause is none.


class Sequences:
    """One choice leads, and computes the prompt. The others then find it in that decoder's KV cache."""

    def __init__(self, request: GenerateRequest, tiles: RequestTiles, decoders: Decoders) -> None:
        self.request = replace(request, spans=tiles.spans(), request_id=tiles.ticket.id)
        self.name = signature(self.request)
        self.tiles = tiles
        self.decoders = decoders
        self.settings = decoders.replicas.settings
        self.lead = asyncio.Lock()
        self.leader: Choice | None = None
        self.home: Replica | None = None  # where the latest leader got its first token
        self.scored_prompt: list[Token] = []  # from its second token on, if the request asks for it
        self.admitted = False  # a full queue refuses a new request at once, and makes any other wait

    async def updates(self, index: int) -> AsyncGenerator[GenerateOutput, None]:
        """A choice's updates, with no token lost or repeated. The last ends in `stop` or `length`."""
        seed = (self.request.sampling.seed + index * SEED_STRIDE) % 2**63
        choice = Choice(replace(self.request.sampling, seed=seed), self.settings.failover_seconds)
        try:
            while True:
                try:
                    async with aclosing(self._attempt(choice)) as updates:
                        async for update in updates:
                            yield update
                    return
                except (Lost, Overloaded, TilesMoved) as setback:
                    await self._prepare_retry(choice, setback)
        finally:
            self._give_up_lead(choice)

    async def close(self) -> None:
        self.tiles.drop_pixels()

    async def _prepare_retry(self, choice: Choice, setback: Exception) -> None:
        """Raises if the choice has had enough."""
        if isinstance(setback, Lost):
            self.decoders.replicas.failovers.inc()
            choice.losses += 1
            if choice.losses == MOST_LOSSES:
                raise Unavailable(f"This request lost its decoder {MOST_LOSSES} times.")
        if isinstance(setback, Overloaded):
            choice.patience -= RETRY_SECONDS
            if not self.admitted or choice.patience < 0:
                raise setback
            self.home = None
            await asyncio.sleep(RETRY_SECONDS)
        self.admitted = True

    async def _attempt(self, choice: Choice) -> AsyncGenerator[GenerateOutput, None]:
        """One call to one decoder."""
        async with AsyncExitStack() as until_first_token:
            home = await self._follow_or_lead(choice)
            await self.decoders.blame.check(self.name, choice.crashes, until_first_token)
            replica = home or await self.decoders.choose(self.request, choice.emitted, choice.dtype)
            dtype, is_first = replica.dtype, True
            async with aclosing(self._stream(choice, replica)) as updates:
                async for update in updates:
                    if is_first:
                        choice.crashes, choice.dtype, is_first = 0, dtype, False
                        self.scored_prompt = self.scored_prompt or update.prompt
                        self._share_prefill(choice, replica)
                        await until_first_token.aclose()
                    choice.emitted += [token.id for token in update.tokens]
                    yield update

    async def _stream(self, choice: Choice, replica: Replica) -> AsyncGenerator[GenerateOutput, None]:
        """The updates that have tokens or end the answer. The others are answered here."""
        request, accepted = self._message(choice), False
        instance, fell_silent = replica.instance, replica.silent
        try:
            async with replica.call("/generate", request) as response:
                accepted = True
                async for update in read_updates(response):
                    if update.needs_pixels:
                        await self.tiles.encode(update.needs_pixels, request.encoders)
                    if update.tokens or update.finish == "length":
                        yield (
                            replace(update, finish=None)
                            if update.finish in (*RETRY_REASONS, "error")
                            else update
                        )
                    if update.finish:
                        break
        except Lost:
            if accepted and not fell_silent.is_set() and not await replica.still_runs(instance):
                choice.crashes += 1
            raise
        if update.finish == "error":
            raise Unprocessable(f"The model failed on this request: {update.error}")
        if update.finish in RETRY_REASONS:
            await self.tiles.recover(update.lost_encoder, update.error)
            raise TilesMoved

    def _message(self, choice: Choice) -> GenerateRequest:
        is_scored = self.scored_prompt and choice.sampling.max_tokens  # scoring again would skip the KV cache
        return replace(
            self.request,
            spans=self.tiles.spans(),
            sampling=choice.sampling,
            emitted=list(choice.emitted),
            prompt_logprobs=None if is_scored else self.request.prompt_logprobs,
            encoders=self.tiles.placement(),
            encoder_seconds=self.settings.probe_seconds,
        )

    async def _follow_or_lead(self, choice: Choice) -> Replica | None:
        """The decoder that has the prompt, or None for the choice that is to compute it."""
        if self.leader is not choice:
            await self.lead.acquire()
            if self.home and self.home.offers(self.request.adapter, choice.dtype):
                self.lead.release()
                return self.home
            self.leader = choice
        return None

    def _share_prefill(self, choice: Choice, replica: Replica) -> None:
        self.home, self.admitted = replica, True
        self.tiles.drop_pixels()
        self._give_up_lead(choice)

    def _give_up_lead(self, choice: Choice) -> None:
        if self.leader is choice:
            self.leader = None
            self.lead.release()
