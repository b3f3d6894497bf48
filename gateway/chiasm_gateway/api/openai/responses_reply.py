"""The reply of /v1/responses, whole or as server-sent events."""

import itertools
import json
import secrets
import time
from collections.abc import Awaitable, Callable

from chiasm_core.errors import RequestError, error_body
from chiasm_gateway.answer.choices import Answer, Delta
from chiasm_gateway.answer.tool_parser import ToolCallDelta
from chiasm_gateway.api.common.body import replace_surrogates
from chiasm_gateway.api.common.replies import EventReply, Events, Json, logprobs, tile_usage
from chiasm_gateway.api.openai.builtin_tools import BUILTINS
from chiasm_gateway.api.openai.responses_request import ResponsesRequest


class ResponsesReply(EventReply):
    def __init__(
        self, answer: Answer, body: ResponsesRequest, save: Callable[[Json], Awaitable[None]] | None
    ) -> None:
        """`save` stores the finished response."""
        self.answer = answer
        self.save = save
        self.random_digits = secrets.token_hex(16)  # in its items' ids too, so that a reference leads here
        self.item_numbers = itertools.count()
        self.catalog = body.catalog
        self.shows_reasoning = body.shows_reasoning
        self.output: list[Json] = []
        self.result = body.echo() | {
            "id": f"resp_{self.random_digits}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "previous_response_id": body.previous_response_id or None,
            "store": save is not None,
            "truncation": "disabled",
            "output": self.output,
            "usage": None,
        }
        if body.catalog.notes:
            self.result["notes"] = body.catalog.notes
        self.item: Json = {}  # the output item that is open
        self.pieces: list[str] = []  # that item's text or arguments so far
        self.logprobs: list[Json] = []  # of text that has not been sent
        self.sequence_numbers = itertools.count()

    def _start(self) -> Events:
        yield from ((f"response.{state}", {"response": self.result}) for state in ("created", "in_progress"))

    async def _on_finish(self) -> None:
        if self.save:
            await self.save(self.result)

    def _fail(self, error: RequestError) -> Events:
        fields = error_body(error)["error"]
        self.result |= {"status": "failed", "error": {"code": "server_error", "message": fields["message"]}}
        # OpenAI's types have the error's fields in the event itself, and its clients raise on `error`.
        yield "error", fields | {"error": fields}
        yield "response.failed", {"response": self.result}

    def _encode(self, kind: str, fields: Json) -> bytes:
        return super()._encode(kind, fields | {"sequence_number": next(self.sequence_numbers)})

    def _add(self, delta: Delta) -> Events:
        if delta.reasoning is None:
            self.logprobs += logprobs(self.answer, delta.tokens) or []
        elif delta.reasoning and self.shows_reasoning:
            yield from self._add_reasoning(delta.reasoning)
        if delta.text or (delta.finish and not delta.calls and self._lacks_answer(delta)):
            yield from self._add_text(delta.text)
        for piece in delta.calls:
            yield from self._add_call(piece)
        if delta.finish:
            status = "incomplete" if delta.finish == "length" else "completed"
            yield from self._close(status)
            self.result |= {"status": status, "usage": self._usage()}
            if delta.finish == "length":
                self.result["incomplete_details"] = {"reason": "max_output_tokens"}
            else:
                self.result["completed_at"] = int(time.time())
            yield f"response.{status}", {"response": self.result}

    def _lacks_answer(self, last: Delta) -> bool:
        """Whether the output needs an empty message. Reasoning that was cut off is not followed by one."""
        if last.finish == "length" and last.reasoning is not None:
            return not self.output
        return all(item["type"] == "reasoning" for item in self.output)

    def _add_reasoning(self, text: str) -> Events:
        yield from self._ensure_open("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"})
        self.pieces.append(text)
        yield "response.reasoning_text.delta", self._location() | {"delta": text}

    def _add_text(self, text: str) -> Events:
        part = {"type": "output_text", "annotations": [], "logprobs": []}
        yield from self._ensure_open("msg", {"type": "message", "role": "assistant"}, part)
        if text:
            fresh, self.logprobs = self.logprobs, []
            self.pieces.append(text)
            self.item["content"][0]["logprobs"] += fresh
            yield "response.output_text.delta", self._location() | {"delta": text, "logprobs": fresh}

    def _add_call(self, piece: ToolCallDelta) -> Events:
        if piece.first:
            yield from self._close("completed")
            tool = self.catalog.called(piece.name)
            call = {"call_id": piece.id, "name": tool.name}
            call |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.type in BUILTINS:  # its item is not valid without its arguments, so `_close` announces it
                self._open("call", {"type": f"{tool.type}_call", "call_id": piece.id})
            elif tool.type == "custom":
                yield self._open("ctc", call | {"type": "custom_tool_call", "input": ""})
            else:
                yield self._open("fc", call | {"type": "function_call", "arguments": ""})
        self.pieces.append(piece.arguments)
        if self.item["type"] == "function_call":
            yield "response.function_call_arguments.delta", self._location() | {"delta": piece.arguments}
        if piece.last:
            yield from self._close("completed")

    def _ensure_open(self, prefix: str, fields: Json, part: Json) -> Events:
        """Opens an item with one content part, unless the open item is of that type already."""
        if self.item.get("type") != fields["type"]:
            yield from self._close("completed")
            yield self._open(prefix, fields | {"content": []})
            self.item["content"].append(part | {"text": ""})
            yield "response.content_part.added", self._location() | {"part": self.item["content"][0]}

    def _open(self, prefix: str, fields: Json) -> tuple[str, Json]:
        item_id = f"{prefix}_{self.random_digits}{next(self.item_numbers):04x}"
        self.item = {"id": item_id, "status": "in_progress"} | fields
        self.output.append(self.item)
        return "response.output_item.added", {"output_index": len(self.output) - 1, "item": self.item}

    def _close(self, status: str) -> Events:
        if not self.item:
            return
        item, location, text = self.item, self._location(), "".join(self.pieces)
        self.item, self.pieces, item["status"] = {}, [], status
        if "content" in item:
            [part] = item["content"]
            part["text"] = text
            scores = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield f"response.{part['type']}.done", location | {"text": text} | scores
            yield "response.content_part.done", location | {"part": part}
        elif status != "completed":  # a call that was cut off is left out, or an agent would run it
            self.output.pop()
            return
        elif item["type"] == "custom_tool_call":
            item["input"] = replace_surrogates(json.loads(text)["input"], 0)
            yield "response.custom_tool_call_input.delta", location | {"delta": item["input"]}
            yield "response.custom_tool_call_input.done", location | {"input": item["input"]}
        elif builtin := BUILTINS.get(item["type"].removesuffix("_call")):
            item[builtin.item_field] = replace_surrogates(json.loads(text), 2) | builtin.constants
            yield "response.output_item.added", {"output_index": location["output_index"], "item": item}
        else:
            item["arguments"] = text
            yield (
                "response.function_call_arguments.done",
                location | {"name": item["name"], "arguments": text},
            )
        yield "response.output_item.done", {"output_index": location["output_index"], "item": item}

    def _location(self) -> Json:
        part = {"content_index": 0} if "content" in self.item else {}
        return {"item_id": self.item["id"], "output_index": len(self.output) - 1} | part

    def _usage(self) -> Json:
        usage = self.answer.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        } | tile_usage(usage)
