"""The reply of /v1/chat/completions, whole or as server-sent events."""

import secrets
import time
from collections.abc import AsyncGenerator

from chiasm_core.protocol.messages import Token
from chiasm_gateway.answer.choices import Answer, Delta
from chiasm_gateway.answer.tool_parser import ToolCallDelta
from chiasm_gateway.api.common.replies import (
    Json,
    chunk_events,
    logprobs,
    prompt_logprobs,
    tile_usage,
    token_usage,
)
from chiasm_gateway.api.openai.chat_request import ChatRequest
from chiasm_gateway.media.tiles import RequestTiles
from chiasm_gateway.media.video.planning import PlannedVideo


def tool_call(piece: ToolCallDelta, arguments: str) -> Json:
    return {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": arguments}}


def call_delta(piece: ToolCallDelta) -> Json:
    call = tool_call(piece, piece.arguments) if piece.first else {"function": {"arguments": piece.arguments}}
    return {"index": piece.index} | call


def reasoning_fields(text: str | None) -> Json:
    """vLLM's clients read the first name, and those of llama.cpp and DeepSeek the second."""
    return {"reasoning": text, "reasoning_content": text}


def message(deltas: list[Delta], shows_reasoning: bool) -> Json:
    """A choice's whole message. A tool call that was cut off is left out, or an agent would run it."""
    text, calls, arguments = "".join(delta.text for delta in deltas), [], []
    for piece in (piece for delta in deltas for piece in delta.calls):
        arguments.append(piece.arguments)
        if piece.last:
            calls.append(tool_call(piece, "".join(arguments)))
            arguments = []
    fields = {"role": "assistant", "content": text, "refusal": None}
    if shows_reasoning:
        fields |= reasoning_fields("".join(delta.reasoning or "" for delta in deltas) or None)
    return fields | {"content": text or None, "tool_calls": calls} if calls else fields


def tile_map(request_tiles: RequestTiles) -> list[Json]:
    """Where each image's tiles lie, and which ones were encoded. Of equal tiles only the first is marked."""
    unmarked, images = set(request_tiles.encoded), []
    for image, keys in request_tiles.manifests.items():
        tiles = []
        for key, region, size in zip(keys, image.layout.regions, image.layout.tiles, strict=True):
            edges = [round(edge, 4) for edge in region]
            tiles.append({"region": edges, "size": size, "encoded": key in unmarked})
            unmarked.discard(key)
        page: Json = {"page": image.page.index + 1, "width": image.page.width, "height": image.page.height}
        images.append({"param": image.where} | page | {"tiles": tiles})
        if isinstance(image, PlannedVideo):
            frames = [{"time": round(at, 6), "tile": tile} for at, tile in image.frames.items()]
            images[-1] |= {"duration": image.clip.duration, "frames": frames}
    return images


class ChatReply:
    def __init__(self, answer: Answer, body: ChatRequest) -> None:
        self.answer = answer
        self.thinks = answer.prompter.reasoning_markers is not None
        self.shows_reasoning = self.thinks and body.shows_reasoning
        self.include_usage = body.stream_options.include_usage
        self.extras: Json = {"tile_map": tile_map(answer.tiles)} if body.tile_map else {}
        self.head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model,
        }

    async def whole(self) -> Json:
        self.extras |= await prompt_logprobs(self.answer, self.answer.chat.prompt_logprobs)
        deltas: list[list[Delta]] = [[] for _ in range(self.answer.chat.choices)]
        async for batch in self.answer.deltas():
            for delta in batch:
                deltas[delta.choice].append(delta)
        choices = [
            {
                "index": index,
                "message": message(own, self.shows_reasoning),
                "logprobs": self._logprobs([token for delta in own for token in delta.tokens]),
                "finish_reason": own[-1].finish,
            }
            for index, own in enumerate(deltas)
        ]
        fields = {"object": "chat.completion", "choices": choices, "usage": self._usage()}
        return self.head | fields | self.extras

    def events(self) -> AsyncGenerator[bytes, None]:
        return chunk_events(self.chunks())

    async def chunks(self) -> AsyncGenerator[list[Json], None]:
        """The stream's `chat.completion.chunk` objects, in batches of those that are ready together."""
        self.extras |= await prompt_logprobs(self.answer, self.answer.chat.prompt_logprobs)
        head = self.head | {"object": "chat.completion.chunk"}
        head |= {"usage": None} if self.include_usage else {}

        def chunk(index: int, delta: Json, scores: Json | None = None, finish: str | None = None) -> Json:
            choice = {"index": index, "delta": delta, "logprobs": scores, "finish_reason": finish}
            extras, self.extras = self.extras, {}  # only the first chunk has them
            return head | {"choices": [choice]} | extras

        chunks = [chunk(i, {"role": "assistant", "content": ""}) for i in range(self.answer.chat.choices)]
        async for batch in self.answer.deltas():
            for delta in batch:
                scores = self._logprobs(delta.tokens) if delta.tokens else None
                parts = (
                    [reasoning_fields(delta.reasoning)] if delta.reasoning and self.shows_reasoning else []
                )
                parts += [{"content": delta.text}] if delta.text else []
                parts += [{"tool_calls": [*map(call_delta, delta.calls)]}] if delta.calls else []
                for part in parts or ([{"content": ""}] if scores else []):
                    chunks.append(chunk(delta.choice, part, scores))
                    scores = None
                if delta.finish:
                    chunks.append(chunk(delta.choice, {}, finish=delta.finish))
            if chunks:
                yield chunks
                chunks = []
        if self.include_usage:
            yield [head | {"choices": [], "usage": self._usage()}]

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        content = logprobs(self.answer, tokens)
        return None if content is None else {"content": content, "refusal": None}

    def _usage(self) -> Json:
        usage = self.answer.usage
        details = {"reasoning_tokens": usage.reasoning_tokens} if self.thinks else {}
        if self.answer.chat.prediction is not None:
            details["accepted_prediction_tokens"] = usage.hint_accepted
            details["rejected_prediction_tokens"] = usage.hint_rejected
        extras = {"completion_tokens_details": details} if details else {}
        return token_usage(usage) | tile_usage(usage) | extras
