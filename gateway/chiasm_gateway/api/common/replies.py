"""What the replies of all routes have in common."""

import asyncio
from typing import Any

import msgspec
from fastapi import Response

from chiasm_core.protocol.messages import Token
from chiasm_gateway.answer.choices import Answer
from chiasm_gateway.prompt.prompter import Prompter

Json = dict[str, Any]


def as_json(data: object) -> Response:
    return Response(msgspec.json.encode(data), media_type="application/json")


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def named_event(kind: str, fields: Json) -> bytes:
    return f"event: {kind}\n".encode() + event(fields | {"type": kind})


def spelling(prompter: Prompter, token: int) -> str:
    return prompter.bytes_of(token).decode(errors="replace")


def logprobs(answer: Answer, tokens: list[Token]) -> list[Json] | None:
    """None if they were not asked for."""

    def entry(token: int, logprob: float | None) -> Json:
        data = answer.prompter.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    if answer.chat.sampling.top_logprobs is None:
        return None
    return [entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top]} for t in tokens]


async def prompt_logprobs(answer: Answer, most: int | None) -> Json:
    """vLLM's field, if it was asked for: at each place but the first, the token and the `most` likeliest."""

    def entry(token: int, logprob: float | None, rank: int | None) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": spelling(answer.prompter, token)}

    def place(token: Token) -> Json:
        top = {str(id_): entry(id_, score, r + 1) for r, (id_, score) in enumerate(token.top[:most])}
        return {str(token.id): entry(token.id, token.logprob, token.rank)} | top

    if most is None:
        return {}
    places = await asyncio.to_thread(list, map(place, answer.sequences.scored_prompt))
    return {"prompt_logprobs": [None, *places]}
