"""An answer as a response, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, Iterator

from chiasm_core.errors import error_body
from chiasm_gateway.answer.choices import Answer, Delta
from chiasm_gateway.answer.tool_parser import ToolCallDelta
from chiasm_gateway.api.common.body import replace_surrogates
from chiasm_gateway.api.common.replies import Json, logprobs, named_event, prompt_logprobs, stream_failure
from chiasm_gateway.api.openai.builtin_tools import BUILTINS
from chiasm_gateway.api.openai.responses_request import ResponsesRequest
from chiasm_gateway.api.openai.responses_tools import custom_input


class ResponsesReply:
    """Builds the response delta by delta. Each change gives its events, which a whole reply leaves unsent."""

    def __init__(self, answer: Answer, body: ResponsesRequest) -> None:
        self.answer = answer
        self.toolbox = body.toolbox
        self.shows_reasoning = body.shows_reasoning
        self.output: list[Json] = []
        self.response = body.echo() | {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            "output": self.output,
            "usage": None,
        }
        if body.toolbox.notes:
            self.response["notes"] = body.toolbox.notes
        self.item: Json = {}  # the one being written
        self.words: list[str] = []  # its text or arguments
        self.logprobs: list[Json] = []  # of text that has not been sent
        self.sent = 0

    async def whole(self) -> Json:
        async for batch in self.answer.deltas():
            for delta in batch:
                list(self._add(delta))
        return self.response | await prompt_logprobs(self.answer, self.answer.chat.prompt_logprobs)

    async def events(self) -> AsyncGenerator[bytes, None]:
        yield b"".join(
            self._send(f"response.{s}", {"response": self.response}) for s in ("created", "in_progress")
        )
        self.response |= await prompt_logprobs(self.answer, self.answer.chat.prompt_logprobs)  # for the last
        try:
            async for batch in self.answer.deltas():
                if lines := [self._send(*change) for delta in batch for change in self._add(delta)]:
                    yield b"".join(lines)
        except Exception as failure:
            error = error_body(stream_failure(failure))["error"]
            self.response |= {
                "status": "failed",
                "error": {"code": "server_error", "message": error["message"]},
            }
            # OpenAI's types have the error's fields in the event, and its clients raise on `error`.
            yield self._send("error", error | {"error": error})
            yield self._send("response.failed", {"response": self.response})

    def _send(self, kind: str, fields: Json) -> bytes:
        self.sent += 1
        return named_event(kind, fields | {"sequence_number": self.sent - 1})

    def _add(self, delta: Delta) -> Iterator[tuple[str, Json]]:
        if delta.reasoning is None:
            self.logprobs += logprobs(self.answer, delta.tokens) or []
        elif delta.reasoning and self.shows_reasoning:
            yield from self._add_thought(delta.reasoning)
        if delta.text or (delta.finish and not delta.calls and self._lacks_answer(delta)):
            yield from self._add_text(delta.text)
        for piece in delta.calls:
            yield from self._add_call(piece)
        if delta.finish:
            status = "incomplete" if delta.finish == "length" else "completed"
            yield from self._close(status)
            self.response |= {"status": status, "usage": self._usage()}
            if delta.finish == "length":
                self.response["incomplete_details"] = {"reason": "max_output_tokens"}
            else:
                self.response["completed_at"] = int(time.time())
            yield f"response.{status}", {"response": self.response}

    def _lacks_answer(self, last: Delta) -> bool:
        """Whether an empty message is due. None follows a thought that was cut off."""
        if last.finish == "length" and last.reasoning is not None:
            return not self.output
        return all(item["type"] == "reasoning" for item in self.output)

    def _add_thought(self, text: str) -> Iterator[tuple[str, Json]]:
        if self.item.get("type") != "reasoning":
            yield from self._close("completed")
            yield self._open("rs", {"type": "reasoning", "summary": [], "content": []})
            part = {"type": "reasoning_text", "text": ""}
            self.item["content"].append(part)
            yield "response.content_part.added", self._place() | {"part": part}
        self.words.append(text)
        yield "response.reasoning_text.delta", self._place() | {"delta": text}

    def _add_text(self, text: str) -> Iterator[tuple[str, Json]]:
        if self.item.get("type") != "message":
            yield from self._close("completed")
            yield self._open("msg", {"type": "message", "role": "assistant", "content": []})
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self.item["content"].append(part)
            yield "response.content_part.added", self._place() | {"part": part}
        if text:
            fresh, self.logprobs = self.logprobs, []
            self.words.append(text)
            self.item["content"][0]["logprobs"] += fresh
            yield "response.output_text.delta", self._place() | {"delta": text, "logprobs": fresh}

    def _add_call(self, piece: ToolCallDelta) -> Iterator[tuple[str, Json]]:
        if piece.first:
            yield from self._close("completed")
            tool = self.toolbox.called(piece.name)
            call = {"call_id": piece.id, "name": tool.name}
            call |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.type in BUILTINS:  # its item is not valid without its arguments, so `_close` announces it
                self._open("call", {"type": f"{tool.type}_call", "call_id": piece.id})
            elif tool.type == "custom":
                yield self._open("ctc", call | {"type": "custom_tool_call", "input": ""})
            else:
                yield self._open("fc", call | {"type": "function_call", "arguments": ""})
        self.words.append(piece.arguments)
        if self.item["type"] == "function_call":
            yield "response.function_call_arguments.delta", self._place() | {"delta": piece.arguments}
        if piece.last:
            yield from self._close("completed")

    def _open(self, prefix: str, fields: Json) -> tuple[str, Json]:
        self.item = {"id": f"{prefix}_{secrets.token_hex(16)}", "status": "in_progress"} | fields
        self.output.append(self.item)
        return "response.output_item.added", {"output_index": len(self.output) - 1, "item": self.item}

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if not self.item:
            return
        item, place, text = self.item, self._place(), "".join(self.words)
        self.item, self.words, item["status"] = {}, [], status
        if item["type"] == "message":
            [part] = item["content"]
            part["text"] = text
            yield "response.output_text.done", place | {"text": text, "logprobs": part["logprobs"]}
            yield "response.content_part.done", place | {"part": part}
        elif item["type"] == "reasoning":
            [part] = item["content"]
            part["text"] = text
            yield "response.reasoning_text.done", place | {"text": text}
            yield "response.content_part.done", place | {"part": part}
        elif status != "completed":  # agents run every call that they are given, so this one is left out
            self.output.pop()
            return
        elif item["type"] == "custom_tool_call":
            item["input"] = custom_input(text)
            yield "response.custom_tool_call_input.delta", place | {"delta": item["input"]}
            yield "response.custom_tool_call_input.done", place | {"input": item["input"]}
        elif builtin := BUILTINS.get(item["type"].removesuffix("_call")):
            item[builtin.item_field] = replace_surrogates(json.loads(text), 2) | builtin.constants
            yield "response.output_item.added", {"output_index": place["output_index"], "item": item}
        else:
            item["arguments"] = text
            yield "response.function_call_arguments.done", place | {"name": item["name"], "arguments": text}
        yield "response.output_item.done", {"output_index": place["output_index"], "item": item}

    def _place(self) -> Json:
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
            "image_tiles": {"encoded": usage.encoded_tiles, "total": usage.total_tiles},
        }
