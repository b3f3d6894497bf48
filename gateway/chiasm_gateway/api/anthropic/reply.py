"""An answer as a message, whole or as server-sent events."""

import re
import secrets
from collections.abc import AsyncGenerator, Iterator

import msgspec

from chiasm_core.errors import RequestError, error_body
from chiasm_gateway.answer.choices import Answer, Delta
from chiasm_gateway.api.anthropic.request import MessagesRequest
from chiasm_gateway.api.common.replies import Json, named_event, stream_failure

Events = Iterator[tuple[str, Json]]

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
SIGNATURE = "unsigned"  # clients drop a thought whose signature is empty, and this server never reads one


def error_of(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    fields = error_body(error)["error"] | {"type": kind}
    if error.code == "context_length_exceeded":  # agents compact their history when they see these words
        found = re.search(r"length is (\d+) tokens.*? has (?:at least )?(\d+) and", error.reason)
        counts = f": {found[2]} tokens > {int(found[1]) - 1} maximum" if found else ""
        fields["message"] = f"prompt is too long{counts}. {error.reason}"
    return {"type": "error", "error": fields}


class MessagesReply:
    """Builds the message delta by delta. Each change gives its events, which a whole reply leaves unsent."""

    def __init__(self, answer: Answer, body: MessagesRequest) -> None:
        self.answer = answer
        self.shows_thoughts = body.thinks and body.shows_reasoning
        self.only_prefills = body.output_limit == 0
        self.shows_cache = body.asks_for_caching
        self.content: list[Json] = []
        self.message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": answer.chat.model,
            "content": self.content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage() | {"output_tokens": 0},
        }
        if notes := body.notes():
            self.message["notes"] = notes
        self.block: Json = {}  # the one being written
        self.words: list[str] = []  # its text or input

    async def whole(self) -> Json:
        async for batch in self.answer.deltas():
            for delta in batch:
                list(self._add(delta))
        return self.message

    async def events(self) -> AsyncGenerator[bytes, None]:
        yield named_event("message_start", {"message": self.message})
        try:
            async for batch in self.answer.deltas():
                if lines := [named_event(*change) for delta in batch for change in self._add(delta)]:
                    yield b"".join(lines)
        except Exception as error:
            yield named_event("error", error_of(stream_failure(error)))

    def _add(self, delta: Delta) -> Events:
        if self.only_prefills:
            yield from self._finish("max_tokens")
            return
        if delta.reasoning and self.shows_thoughts:
            if self.block.get("type") != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield self._write("thinking_delta", "thinking", delta.reasoning)
        if delta.text:
            if self.block.get("type") != "text":
                yield from self._open({"type": "text", "text": ""})
            yield self._write("text_delta", "text", delta.text)
        for piece in delta.calls:
            if piece.first:
                yield from self._open({"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}})
            yield self._write("input_json_delta", "partial_json", piece.arguments)
            if piece.last:
                self.block["input"] = msgspec.Raw("".join(self.words))
                yield from self._close()
        if delta.finish:
            yield from self._finish(STOP_REASONS[delta.finish])

    def _finish(self, reason: str) -> Events:
        if not (self.content or self.only_prefills):  # programs read content[0]
            yield from self._open({"type": "text", "text": ""})
        is_cut_off_call = self.block.get("type") == "tool_use"
        yield from self._close()
        if is_cut_off_call:  # agents run every call that they are given
            self.content.pop()
        stop = None if self.only_prefills else self.answer.parsers[0].text.stop_string
        ending = {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}
        self.message |= ending | {"usage": self._usage()}
        yield "message_delta", {"delta": ending, "usage": self.message["usage"]}
        yield "message_stop", {}

    def _open(self, block: Json) -> Events:
        yield from self._close()
        self.block = block
        self.content.append(block)
        yield "content_block_start", self._place() | {"content_block": block}

    def _write(self, kind: str, name: str, words: str) -> tuple[str, Json]:
        self.words.append(words)
        return "content_block_delta", self._place() | {"delta": {"type": kind, name: words}}

    def _close(self) -> Events:
        if not self.block:
            return
        block, text = self.block, "".join(self.words)
        self.block, self.words = {}, []
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block |= {"thinking": text, "signature": SIGNATURE}
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            yield "content_block_delta", self._place() | {"delta": signature}
        yield "content_block_stop", self._place()

    def _place(self) -> Json:
        return {"index": len(self.content) - 1}

    def _usage(self) -> Json:
        """Cached tokens are not among `input_tokens`, which only a program that asks for caching expects."""
        usage = self.answer.usage
        cached = usage.cached_tokens if self.shows_cache else 0
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self.only_prefills else usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": 0 if self.only_prefills else usage.reasoning_tokens},
            "image_tiles": {"encoded": usage.encoded_tiles, "total": usage.total_tiles},
        }
