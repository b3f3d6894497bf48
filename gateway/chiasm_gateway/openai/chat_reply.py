"""An answer as a chat completion, whole or as server-sent events."""

import secrets
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from chiasm_core.http import error_body, stream_failure
from chiasm_core.messages import Token
from chiasm_gateway.answer import Answer, Delta


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class ChatReply:
    def __init__(self, answer: Answer, model: str) -> None:
        self.answer = answer
        self.head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def whole(self) -> bytes:
        deltas: list[list[Delta]] = [[] for _ in range(self.answer.chat.choices)]
        async for batch in self.answer.deltas():
            for delta in batch:
                deltas[delta.choice].append(delta)
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": "".join(d.text for d in own), "refusal": None},
                "logprobs": self._logprobs([token for delta in own for token in delta.tokens]),
                "finish_reason": own[-1].finish,
            }
            for index, own in enumerate(deltas)
        ]
        return msgspec.json.encode(
            self.head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}
        )

    async def events(self, include_usage: bool) -> AsyncGenerator[bytes, None]:
        head = self.head | {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})

        def chunk(
            index: int, delta: dict[str, str], logprobs: object = None, finish: str | None = None
        ) -> bytes:
            choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
            return event(head | {"choices": [choice]})

        lines = [
            chunk(index, {"role": "assistant", "content": ""}) for index in range(self.answer.chat.choices)
        ]
        try:
            async for batch in self.answer.deltas():
                for delta in batch:
                    logprobs = self._logprobs(delta.tokens) if delta.tokens else None
                    if delta.text or logprobs:
                        lines.append(chunk(delta.choice, {"content": delta.text}, logprobs))
                    if delta.finish:
                        lines.append(chunk(delta.choice, {}, finish=delta.finish))
                if lines:
                    yield b"".join(lines)
                    lines = []
        except Exception as error:  # no [DONE] follows, so that the answer cannot look complete
            yield event(error_body(stream_failure(error)))
            return
        yield (
            event(head | {"choices": [], "usage": self._usage()}) if include_usage else b""
        ) + b"data: [DONE]\n\n"

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any] | None:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            spelling = self.answer.prompter.bytes_of(token)
            return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}

        if self.answer.chat.sampling.top_logprobs is None:
            return None
        content = [entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top]} for t in tokens]
        return {"content": content, "refusal": None}

    def _usage(self) -> dict[str, Any]:
        usage = self.answer.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "image_tiles": {"encoded": usage.encoded_tiles, "total": usage.total_tiles},
        }
