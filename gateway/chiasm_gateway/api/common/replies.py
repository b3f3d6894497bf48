"""What the replies of all APIs have in common: server-sent events and log-probabilities."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from typing import Any

import msgspec

from chiasm_core.errors import RequestError, Unavailable, error_body
from chiasm_core.protocol.messages import Token
from chiasm_core.telemetry import note_refusal
from chiasm_gateway.answer.choices import Answer, Delta
from chiasm_gateway.conversation import Usage
from chiasm_gateway.prompt.prompter import Prompter

log = logging.getLogger(__name__)

Json = dict[str, Any]
Events = Iterator[tuple[str, Json]]  # each event's type and fields


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def stream_failure(error: Exception) -> RequestError:
    """The error to report to a client whose stream has failed after its 200."""
    if not isinstance(error, RequestError):
        log.exception("A stream failed.")
        error = Unavailable("The gateway failed.")
    note_refusal(error)
    return error


async def chunk_events(batches: AsyncIterable[list[Json]]) -> AsyncGenerator[bytes, None]:
    """OpenAI's event stream. After a failure no [DONE] is sent, so that the answer cannot look complete."""
    try:
        async for chunks in batches:
            yield b"".join(map(event, chunks))
    except Exception as error:
        yield event(error_body(stream_failure(error)))
    else:
        yield b"data: [DONE]\n\n"


class EventReply(ABC):
    """A reply that is built by applying events to one object, as in the Responses and Messages APIs.

    A stream sends each event as it is applied. A whole reply discards them, and sends the finished object.
    """

    answer: Answer
    result: Json

    @abstractmethod
    def _start(self) -> Events: ...

    @abstractmethod
    def _add(self, delta: Delta) -> Events: ...

    @abstractmethod
    def _fail(self, error: RequestError) -> Events: ...

    async def _on_finish(self) -> None:  # noqa: B027
        """Runs when `result` is complete, before the client can see that it is."""

    async def whole(self) -> Json:
        async for batch in self.answer.deltas():
            for delta in batch:
                list(self._add(delta))
        await self._on_finish()
        return self.result | await prompt_logprobs(self.answer, self.answer.chat.prompt_logprobs)

    async def events(self) -> AsyncGenerator[bytes, None]:
        yield b"".join(self._encode(*event) for event in self._start())
        try:
            self.result |= await prompt_logprobs(self.answer, self.answer.chat.prompt_logprobs)
            async for batch in self.answer.deltas():
                lines = [self._encode(*event) for delta in batch for event in self._add(delta)]
                if batch[-1].finish:
                    await self._on_finish()
                if lines:
                    yield b"".join(lines)
        except Exception as error:
            yield b"".join(self._encode(*event) for event in self._fail(stream_failure(error)))

    def _encode(self, kind: str, fields: Json) -> bytes:
        return f"event: {kind}\n".encode() + event(fields | {"type": kind})


def tile_usage(usage: Usage) -> Json:
    return {"image_tiles": {"encoded": usage.encoded_tiles, "total": usage.total_tiles}}


def token_usage(*usages: Usage) -> Json:
    """The `usage` of a chat completion, or of a completion with its several prompts."""
    prompt, completion = sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages)
    cached = {"prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)}}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    } | cached


def spelling(prompter: Prompter, token: int) -> str:
    return prompter.bytes_of(token).decode(errors="replace")


def logprobs(answer: Answer, tokens: list[Token]) -> list[Json] | None:
    """The log-probabilities of these output tokens, or None if the request did not ask for them."""

    def entry(token: int, logprob: float | None) -> Json:
        data = answer.prompter.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    if answer.chat.sampling.top_logprobs is None:
        return None
    return [entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top]} for t in tokens]


async def prompt_logprobs(answer: Answer, most: int | None) -> Json:
    """vLLM's field, if requested: for each prompt token but the first, itself and the `most` likeliest."""

    def entry(token: int, logprob: float | None, rank: int | None) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": spelling(answer.prompter, token)}

    def position(token: Token) -> Json:
        top = {str(id_): entry(id_, score, r + 1) for r, (id_, score) in enumerate(token.top[:most])}
        return {str(token.id): entry(token.id, token.logprob, token.rank)} | top

    if most is None:
        return {}
    positions = await asyncio.to_thread(list, map(position, answer.sequences.scored_prompt))
    return {"prompt_logprobs": [None, *positions]}
