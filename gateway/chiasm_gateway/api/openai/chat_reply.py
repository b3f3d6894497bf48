"""An answer as a chat completion, whole or as server-sent events."""

import secrets
import time
from collections.abc import AsyncGenerator
from typing import Any

from chiasm_core.protocol.messages import Token
from chiasm_gateway.answer.choices import Answer, Delta
from chiasm_gateway.answer.tool_parser import ToolCallDelta
from chiasm_gateway.api.common.replies import chunk_events, logprobs, prompt_logprobs
from chiasm_gateway.api.openai.chat_request import ChatRequest
from chiasm_gateway.api.openai.tile_map import tile_map


def tool_call(piece: ToolCallDelta, arguments: str) -> dict[str, Any]:
    return {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": arguments}}


def call_delta(piece: ToolCallDelta) -> dict[str, Any]:
    call = tool_call(piece, piece.arguments) if piece.first else {"function": {"arguments": piece.arguments}}
    return {"index": piece.index} | call


def reasoning_fields(text: str | None) -> dict[str, Any]:
    """vLLM's clients read the first name, and those of llama.cpp and DeepSeek the second."""
    return {"reasoning": text, "reasoning_content": text}


def message(deltas: list[Delta], thinks: bool) -> dict[str, Any]:
    """Agents run every call that they are given, so one that was cut off is left out."""
    text, calls, arguments = "".join(delta.text for delta in deltas), [], []
    for piece in (piece for delta in deltas for piece in delta.calls):
        arguments.append(piece.arguments)
        if piece.last:
            calls.append(tool_call(piece, "".join(arguments)))
            arguments = []
    said = {"role": "assistant", "content": text, "refusal": None}
    if thinks:
        said |= reasoning_fields("".join(delta.reasoning or "" for delta in deltas) or None)
    return said | {"content": text or None, "tool_calls": calls} if calls else said


class ChatReply:
    def __init__(self, answer: Answer, body: ChatRequest) -> None:
        self.answer = answer
        self.thinks = answer.prompter.reasoning_markers is not None
        self.shows_thoughts = self.thinks and body.shows_reasoning
        self.include_usage = body.stream_options.include_usage
        self.extras: dict[str, Any] = {"tile_map": tile_map(answer.tiles)} if body.tile_map else {}
        self.head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model,
        }

    async def whole(self) -> dict[str, Any]:
        self.extras |= await prompt_logprobs(self.answer, self.answer.chat.prompt_logprobs)
        deltas: list[list[Delta]] = [[] for _ in range(self.answer.chat.choices)]
        async for batch in self.answer.deltas():
            for delta in batch:
                deltas[delta.choice].append(delta)
        choices = [
            {
                "index": index,
                "message": message(own, self.shows_thoughts),
                "logprobs": self._logprobs([token for delta in own for token in delta.tokens]),
                "finish_reason": own[-1].finish,
            }
            for index, own in enumerate(deltas)
        ]
        return (
            self.head
            | {"object": "chat.completion", "choices": choices, "usage": self._usage()}
            | self.extras
        )

    def events(self) -> AsyncGenerator[bytes, None]:
        return chunk_events(self.chunks())

    async def chunks(self) -> AsyncGenerator[list[dict[str, Any]], None]:
        """The stream's `chat.completion.chunk` objects, in batches of those that are ready together."""
        self.extras |= await prompt_logprobs(self.answer, self.answer.chat.prompt_logprobs)
        head = (
            self.head | {"object": "chat.completion.chunk"} | ({"usage": None} if self.include_usage else {})
        )

        def chunk(
            index: int, delta: dict[str, Any], scores: object = None, finish: str | None = None
        ) -> dict[str, Any]:
            choice = {"index": index, "delta": delta, "logprobs": scores, "finish_reason": finish}
            extras, self.extras = self.extras, {}  # only the first chunk has them
            return head | {"choices": [choice]} | extras

        chunks = [
            chunk(index, {"role": "assistant", "content": ""}) for index in range(self.answer.chat.choices)
        ]
        async for batch in self.answer.deltas():
            for delta in batch:
                scores = self._logprobs(delta.tokens) if delta.tokens else None
                if delta.reasoning and self.shows_thoughts:
                    chunks.append(chunk(delta.choice, reasoning_fields(delta.reasoning), scores))
                    scores = None
                if delta.text or (scores and not delta.calls):
                    chunks.append(chunk(delta.choice, {"content": delta.text}, scores))
                    scores = None
                if delta.calls:
                    chunks.append(
                        chunk(delta.choice, {"tool_calls": [*map(call_delta, delta.calls)]}, scores)
                    )
                if delta.finish:
                    chunks.append(chunk(delta.choice, {}, finish=delta.finish))
            if chunks:
                yield chunks
                chunks = []
        if self.include_usage:
            yield [head | {"choices": [], "usage": self._usage()}]

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any] | None:
        content = logprobs(self.answer, tokens)
        return None if content is None else {"content": content, "refusal": None}

    def _usage(self) -> dict[str, Any]:
        usage = self.answer.usage
        details = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "image_tiles": {"encoded": usage.encoded_tiles, "total": usage.total_tiles},
        } | (details if self.thinks else {})
