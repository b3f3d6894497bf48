"""Tools, calls and results, put in a form that the model's prompter can write."""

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

OFFER = """You can call these functions:
{tools}
To call one, write <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call>. \
If you need none, just answer."""


def write_natively(
    write: Callable[[Turns], Prompt], messages: Turns, result_images: bool = False, literal: Escape = str
) -> Prompt:
    """With calls and results in the model's own format, if that can hold them."""
    try:
        return write(native_turns(messages, result_images))
    except RequestError as error:
        if error.code:
            raise
    # Formats are strict about the order and the number of calls and results, or about their arguments.
    return write(plain_turns(messages, literal))


def with_offer(messages: Turns, tools: Sequence[Tool], literal: Escape) -> Turns:
    if not tools:
        return messages
    functions = "\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools)
    offer = OFFER.format(tools=literal(functions))
    if messages[0].role == "system":
        return [Message("system", concatenate(messages[0].parts, ["\n\n" + offer])), *messages[1:]]
    return [Message("system", [offer]), *messages]


def plain_call(call: Call, literal: Escape) -> str:
    name = json.dumps(call.name, ensure_ascii=False)
    fields = f'{{"name": {name}, "arguments": {call.arguments or "{}"}}}'
    return f"<tool_call>{literal(fields)}</tool_call>"


def plain_turns(messages: Turns, literal: Escape) -> Turns:
    """Calls become the assistant's text, and results the user's."""
    turns: list[Message[Layout]] = []
    names: dict[str, str] = {}
    for n, message in enumerate(messages):
        if message.calls:
            names |= {call.id: call.name for call in message.calls}
            said = concatenate(message.parts, ["\n"]) if any(message.parts) else []
            calls = "\n".join(plain_call(call, literal) for call in message.calls)
            message = replace(message, parts=concatenate(said, [calls]), calls=[])
        elif message.role == "tool":
            name = literal(names.get(message.call_id, "the call")[:128])
            earlier = concatenate(turns.pop().parts, ["\n\n"]) if n and messages[n - 1].role == "tool" else []
            # In words and not in tags, which a small model repeats instead of answering.
            message = Message(
                "user", concatenate(earlier, [f"Result of {name}:\n"], join_texts(message.parts))
            )
        turns.append(message)
    return turns


def short_id(call_id: str) -> str:
    """Mistral's models know only ids of nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def native_turns(messages: Turns, result_images: bool) -> Turns:
    """Where a result can hold only text, its images follow in a user's turn."""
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
