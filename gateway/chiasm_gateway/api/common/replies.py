"""What the replies of all APIs have in common: server-sent events and log-probabilities."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any

import msgspec

from chiasm_core.errors import RequestError, Unavailable, error_body
from chiasm_core.protocol.messages import Token
from chiasm_core.telemetry import note_refusal
from chiasm_gateway.answer.choices import Answer
from chiasm_gateway.prompt.prompter import Prompter

log = logging.getLogger(__name__)

Json = dict[str, Any]


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def named_event(kind: str, fields: Json) -> bytes:
    return f"event: {kind}\n".encode() + event(fields | {"type": kind})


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
