"""Rewrites tools, tool calls and results into messages that the model's prompt format can render."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Layout
from chiasm_gateway.conversation import Call, Message, Tool
from chiasm_gateway.prompt.template import concatenate, join_texts

Turns = Sequence[Message[Layout]]
Escape = Callable[[str], str]  # keeps text from becoming control tokens
Prompt = TypeVar("Prompt")

TOOL_PROMPT = """You can call these functions:
{tools}
To call one, write <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call>. \
If you need none, just answer."""


def render_with_tools(
    render: Callable[[Turns], Prompt], messages: Turns, result_images: bool = False, escape: Escape = str
) -> Prompt:
    """Renders calls and results in the model's own format or, if that fails, as plain text."""
    try:
        return render(native_turns(messages, result_images))
    except RequestError as error:
        if error.code:
            raise
    # Formats are strict about the order and the number of calls and results, or about their arguments.
    return render(plain_turns(messages, escape))


def with_tool_prompt(messages: Turns, tools: Sequence[Tool], escape: Escape) -> Turns:
    if not tools:
        return messages
    functions = "\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools)
    prompt = TOOL_PROMPT.format(tools=escape(functions))
    if messages[0].role == "system":
        return [Message("system", concatenate(messages[0].parts, ["\n\n" + prompt])), *messages[1:]]
    return [Message("system", [prompt]), *messages]


def plain_call(call: Call, escape: Escape) -> str:
    name = json.dumps(call.name, ensure_ascii=False)
    fields = f'{{"name": {name}, "arguments": {call.arguments or "{}"}}}'
    return f"<tool_call>{escape(fields)}</tool_call>"


def plain_turns(messages: Turns, escape: Escape) -> Turns:
    """Turns tool calls into assistant text, and their results into user text."""
    turns: list[Message[Layout]] = []
    names: dict[str, str] = {}
    for n, message in enumerate(messages):
        if message.calls:
            names |= {call.id: call.name for call in message.calls}
            said = concatenate(message.parts, ["\n"]) if any(message.parts) else []
            calls = "\n".join(plain_call(call, escape) for call in message.calls)
            message = replace(message, parts=concatenate(said, [calls]), calls=[])
        elif message.role == "tool":
            name = escape(names.get(message.call_id, "the call")[:128])
            earlier = concatenate(turns.pop().parts, ["\n\n"]) if n and messages[n - 1].role == "tool" else []
            # A result is introduced in words, since a small model would repeat tags instead of answering.
            message = Message(
                "user", concatenate(earlier, [f"Result of {name}:\n"], join_texts(message.parts))
            )
        turns.append(message)
    return turns


def short_id(call_id: str) -> str:
    """Mistral's models know only ids of nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def native_turns(messages: Turns, result_images: bool) -> Turns:
    """Shortens call ids. Without `result_images`, a result's images move to a user message after it."""
    turns: list[Message[Layout]] = []
    images: list[Any] = []
    for n, message in enumerate(messages):
        if message.role != "tool":
            turns.append(replace(message, calls=[replace(c, id=short_id(c.id)) for c in message.calls]))
            continue
        if result_images:
            turns.append(replace(message, call_id=short_id(message.call_id)))
            continue
        text = "".join(
            part if isinstance(part, str) else "(image below)" for part in join_texts(message.parts)
        )
        turns.append(Message("tool", [text], call_id=short_id(message.call_id)))
        images += [part for part in message.parts if not isinstance(part, str)]
        if images and (n + 1 == len(messages) or messages[n + 1].role != "tool"):
            turns.append(Message("user", images))
            images = []
    return turns
