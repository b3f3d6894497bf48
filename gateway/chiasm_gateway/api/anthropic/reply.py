"""The reply of /v1/messages, whole or as server-sent events, and its errors."""

import re
import secrets

import msgspec

from chiasm_core.errors import RequestError, error_body
from chiasm_gateway.answer.choices import Answer, Delta
from chiasm_gateway.api.anthropic.request import MessagesRequest
from chiasm_gateway.api.common.replies import EventReply, Events, Json, tile_usage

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


class MessagesReply(EventReply):
    def __init__(self, answer: Answer, body: MessagesRequest) -> None:
        self.answer = answer
        self.shows_reasoning = body.thinks and body.shows_reasoning
        self.only_prefills = body.output_limit == 0
        self.reports_cache = body.asks_for_caching
        self.content: list[Json] = []
        self.result = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": answer.chat.model,
            "content": self.content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage() | {"output_tokens": 0},
        }
        self.result |= {"notes": body.notes} if body.notes else {}
        self.block: Json = {}  # the content block that is open
        self.pieces: list[str] = []  # that block's text or input so far

    def _start(self) -> Events:
        yield "message_start", {"message": self.result}

    def _fail(self, error: RequestError) -> Events:
        yield "error", error_of(error)

    def _add(self, delta: Delta) -> Events:
        if self.only_prefills:
            yield from self._finish("max_tokens")
            return
        if delta.reasoning and self.shows_reasoning:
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
                self.block["input"] = msgspec.Raw("".join(self.pieces))
                yield from self._close()
        if delta.finish:
            yield from self._finish(STOP_REASONS[delta.finish])

    def _finish(self, reason: str) -> Events:
        if not (self.content or self.only_prefills):  # programs read content[0]
            yield from self._open({"type": "text", "text": ""})
        is_cut_off_call = self.block.get("type") == "tool_use"
        yield from self._close()
        if is_cut_off_call:  # an agent would run it with half its arguments
            self.content.pop()
        stop = None if self.only_prefills else self.answer.parsers[0].text.stop_string
        ending = {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}
        self.result |= ending | {"usage": self._usage()}
        yield "message_delta", {"delta": ending, "usage": self.result["usage"]}
        yield "message_stop", {}

    def _open(self, block: Json) -> Events:
        yield from self._close()
        self.block = block
        self.content.append(block)
        yield "content_block_start", self._block_index() | {"content_block": block}

    def _write(self, kind: str, name: str, text: str) -> tuple[str, Json]:
        self.pieces.append(text)
        return "content_block_delta", self._block_index() | {"delta": {"type": kind, name: text}}

    def _close(self) -> Events:
        if not self.block:
            return
        block, text = self.block, "".join(self.pieces)
        self.block, self.pieces = {}, []
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block |= {"thinking": text, "signature": SIGNATURE}
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            yield "content_block_delta", self._block_index() | {"delta": signature}
        yield "content_block_stop", self._block_index()

    def _block_index(self) -> Json:
        return {"index": len(self.content) - 1}

    def _usage(self) -> Json:
        """Anthropic leaves cached tokens out of `input_tokens`, which only callers of its cache expect."""
        usage = self.answer.usage
        cached = usage.cached_tokens if self.reports_cache else 0
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self.only_prefills else usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": 0 if self.only_prefills else usage.reasoning_tokens},
        } | tile_usage(usage)
