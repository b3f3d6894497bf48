"""Runs one request's choices as sequences on the decoders, and replays any that loses its decoder."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace

from chiasm_core.errors import Overloaded, ReplicaLost, Unavailable, Unprocessable
from chiasm_core.protocol.messages import GenerateOutput, GenerateRequest, SamplingParams, Token
from chiasm_gateway.clients.crash_guard import signature
from chiasm_gateway.clients.decoders import Decoder, Decoders
from chiasm_gateway.clients.dispatcher import RETRY_SECONDS, TileDispatcher
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.media.tiles import RequestTiles

SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps choice 1 of seed 7 from being choice 0 of seed 8
MAX_DECODER_LOSSES = 16


@dataclass(eq=False)
class Choice:
    """The progress of one of a request's `n` choices, from which its next attempt continues."""

    sampling: SamplingParams
    wait_seconds_left: float  # how long it may still wait for room in a decoder's queue
    emitted: list[int] = field(default_factory=list)
    dtype: str = ""  # an answer that has begun continues only in the same precision
    decoder_losses: int = 0
    crashes: int = 0  # of decoders that were running it, since its latest token
    accepted: bool = False  # its latest call was accepted by the decoder
    finished: bool = False


class Sequences:
    """One choice, the leader, prefills the prompt. The others then find it in that decoder's prefix cache."""

    def __init__(
        self, request: GenerateRequest, tiles: RequestTiles, encoders: Encoders, decoders: Decoders
    ) -> None:
        self.request = replace(
            request, spans=tiles.spans(), request_id=tiles.ctx.id, priority=tiles.ctx.priority
        )
        self.signature = signature(self.request)
        self.tiles = tiles
        self.dispatcher = TileDispatcher(tiles, encoders)
        self.decoders = decoders
        self.settings = decoders.replicas.settings
        self.leadership = asyncio.Lock()
        self.leader: Choice | None = None
        self.prefilled_on: Decoder | None = None  # where a choice last got its first token
        self.scored_prompt: list[Token] = []  # the prompt's logprobs from its second token on, if asked for
        self.admitted = False  # a full queue refuses a new request at once, and makes an admitted one wait

    async def outputs(self, index: int) -> AsyncGenerator[GenerateOutput, None]:
        """A choice's outputs, with no token lost or repeated. The last finishes with `stop` or `length`."""
        seed = (self.request.sampling.seed + index * SEED_STRIDE) % 2**63
        choice = Choice(replace(self.request.sampling, seed=seed), self.settings.failover_seconds)
        try:
            while not choice.finished:
                try:
                    async with aclosing(self._attempt(choice)) as outputs:
                        async for output in outputs:
                            yield output
                except ReplicaLost:
                    self._count_decoder_loss(choice)
                except Overloaded:
                    choice.wait_seconds_left -= RETRY_SECONDS
                    if not self.admitted or choice.wait_seconds_left < 0 or choice.accepted:
                        raise  # after the decoder has accepted it, the dispatcher has done the waiting
                    self.prefilled_on = None
                    await asyncio.sleep(RETRY_SECONDS)
                self.admitted = True
        finally:
            self._release_leadership(choice)

    async def close(self) -> None:
        self.tiles.drop_pixels()

    async def _attempt(self, choice: Choice) -> AsyncGenerator[GenerateOutput, None]:
        """One call to one decoder. It returns with the choice unfinished if the call must be made again."""
        async with AsyncExitStack() as until_first_token:
            decoder = await self._follow_or_lead(choice)
            await self.decoders.crash_guard.check(self.signature, choice.crashes, until_first_token)
            decoder = decoder or await self.decoders.choose(self.request, choice.emitted, choice.dtype)
            request, dtype, is_first = self._request_for(choice), decoder.dtype, True
            async with self._generate(choice, decoder, request) as outputs:
                async for output in outputs:
                    # The decoder is already waiting at the encoders for these tiles, and will get their
                    # embeddings directly. The gateway only has to supply the pixels.
                    keys = output.needs_pixels
                    if keys and not await self.dispatcher.encode(keys, request.encoders, self.admitted):
                        return
                    choice.finished = output.finish in ("stop", "length")
                    if output.tokens or choice.finished:
                        if is_first:
                            choice.crashes, choice.dtype, is_first = 0, dtype, False
                            self._on_first_token(choice, decoder, output)
                            await until_first_token.aclose()
                        choice.emitted += [token.id for token in output.tokens]
                        yield output if choice.finished or not output.finish else replace(output, finish=None)
                    if output.finish:
                        break
                else:
                    raise ReplicaLost("its stream broke off")
        if output.finish == "error":
            raise Unprocessable(f"The model failed on this request: {output.error}")
        if output.finish == "encoder_lost":
            cause = f"a decoder got no embeddings from it ({output.error})"
            self.dispatcher.record_failure(output.lost_encoder, cause)
        if output.finish == "no_encoder":
            await self.dispatcher.wait_for_encoder()

    @asynccontextmanager
    async def _generate(
        self, choice: Choice, decoder: Decoder, request: GenerateRequest
    ) -> AsyncIterator[AsyncIterator[GenerateOutput]]:
        """Calls the decoder, and counts a crash against the choice if the process ends while running it."""
        status, timeouts, choice.accepted = decoder.status, decoder.timeouts, False
        try:
            with decoder.call() as api:
                async with api.generate(request) as outputs:
                    choice.accepted = True
                    yield outputs
        except ReplicaLost:
            if choice.accepted and decoder.timeouts == timeouts and await decoder.has_crashed_since(status):
                choice.crashes += 1
            raise

    def _count_decoder_loss(self, choice: Choice) -> None:
        self.decoders.replicas.failovers.inc()
        choice.decoder_losses += 1
        if choice.decoder_losses == MAX_DECODER_LOSSES:
            raise Unavailable(f"This request lost its decoder {MAX_DECODER_LOSSES} times.")

    def _request_for(self, choice: Choice) -> GenerateRequest:
        # Computing the prompt's logprobs a second time would bypass the prefix cache.
        is_scored = self.scored_prompt and choice.sampling.max_tokens
        return replace(
            self.request,
            spans=self.tiles.spans(),
            sampling=choice.sampling,
            emitted=list(choice.emitted),
            prompt_logprobs=None if is_scored else self.request.prompt_logprobs,
            encoders=self.dispatcher.assignment(),
            encoder_seconds=self.settings.probe_seconds,
        )

    async def _follow_or_lead(self, choice: Choice) -> Decoder | None:
        """Waits for the leader's prefill and returns its decoder, or None if this choice must lead."""
        if self.leader is not choice:
            await self.leadership.acquire()
            if self.prefilled_on and self.prefilled_on.offers(self.request.adapter, choice.dtype):
                self.leadership.release()
                return self.prefilled_on
            self.leader = choice
        return None

    def _on_first_token(self, choice: Choice, decoder: Decoder, output: GenerateOutput) -> None:
        self.prefilled_on, self.admitted = decoder, True
        self.scored_prompt = self.scored_prompt or output.prompt
        self.tiles.drop_pixels()
        self._release_leadership(choice)

    def _release_leadership(self, choice: Choice) -> None:
        if self.leader is choice:
            self.leader = None
            self.leadership.release()
