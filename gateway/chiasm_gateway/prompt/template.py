"""Renders the checkpoint's chat template, adapting any conversation that OpenAI's API takes to its rules."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families import family_of
from chiasm_core.families.geometry import Layout
from chiasm_core.families.video import VideoMarks
from chiasm_gateway.conversation import Call, Ending, Message, Role, Schema, Tool
from chiasm_gateway.prompt.tool_schemas import with_plain_types

Kwargs = Mapping[str, Any]

GREETING: list[Message[Any]] = [Message("user", ["Hello"])]
ROLE_PROBES: dict[Role, list[Role]] = {
    "user": ["user"],
    "assistant": ["user", "assistant", "user"],
    "system": ["system", "user"],
}


def find_template(checkpoint: Checkpoint, override: str | None, tokenizer_template: str | None) -> str:
    if override and os.path.isfile(override):  # noqa: PTH113 - Path.is_file raises on a long template
        return Path(override).read_text("utf-8-sig")
    if override and "{" not in override:
        raise SetupError(f"--chat-template {override} is neither a file nor a Jinja template.")
    file = checkpoint.folder / "chat_template.jinja"
    source = (
        override
        or checkpoint.read("chat_template.json").get("chat_template")
        or (file.exists() and file.read_text("utf-8-sig"))
        or checkpoint.read("processor_config.json").get("chat_template")
        or tokenizer_template
        or family_of(checkpoint).chat_template
    )
    if not source:
        raise SetupError(f"The model {checkpoint.name} has no chat template. Give one with --chat-template.")
    return str(source)


def alternate_roles(messages: Sequence[Message[Any]], keep_system: bool) -> list[Message[Any]]:
    """Merges messages so that user and assistant alternate, user first, after at most one system message.

    Each tool result stays a message of its own.
    """
    folded: list[Message[Any]] = []
    for message in messages:
        leading = keep_system and all(earlier.role == "system" for earlier in folded)
        role: Role = "user" if message.role == "system" and not leading else message.role
        if folded and folded[-1].role == role != "tool":
            parts = concatenate(folded[-1].parts, ["\n\n"], message.parts)
            thought = "\n\n".join(filter(None, [folded[-1].reasoning, message.reasoning]))
            folded[-1] = Message(role, parts, folded[-1].calls + message.calls, reasoning=thought)
            continue
        if role == "assistant" and (not folded or folded[-1].role == "system"):
            folded.append(Message("user", [""]))
        folded.append(replace(message, role=role))
    return folded


def starts_with_user(messages: Sequence[Message[Any]]) -> bool:
    """Whether a user speaks first, after at most one system message, and no system message comes later."""
    roles = [message.role for message in messages]
    turns = roles[1:] if roles[0] == "system" else roles
    return turns[:1] == ["user"] and "system" not in turns


def has_image(message: Message[Any]) -> bool:
    return not all(isinstance(part, str) for part in message.parts)


def join_texts(parts: Sequence[Any]) -> list[Any]:
    """Joins adjacent text parts with a newline, as vLLM does where a message must be one string."""
    runs = groupby(parts, lambda part: isinstance(part, str))
    return [part for is_text, run in runs for part in (["\n".join(filter(None, run))] if is_text else run)]


def concatenate(*contents: Sequence[Any]) -> list[Any]:
    """Appends lists of parts, making one part of two texts that meet where a list ends."""
    parts: list[Any] = []
    for content in contents:
        if parts and content and isinstance(parts[-1], str) and isinstance(content[0], str):
            content = [parts.pop() + content[0], *content[1:]]
        parts += content
    return parts


def text_before_calls(message: Message[Any]) -> list[Message[Any]]:
    """Splits an assistant's message into one with its text and one with its tool calls."""
    if not (message.calls and any(message.parts)):
        return [message]
    return [replace(message, calls=[]), Message("assistant", [""], message.calls)]


def all_text(messages: Sequence[Message[Any]], tools: Sequence[Tool]) -> str:
    """The text that the prompt is certain to contain, for refusing a long one before it is rendered."""
    texts = [part for message in messages for part in message.parts if isinstance(part, str)]
    texts += [call.name + call.arguments.replace(" ", "") for message in messages for call in message.calls]
    return "".join(texts + [tool.description for tool in tools])


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def call_fields(call: Call) -> dict[str, Any]:
    """A tool call as templates take it, with its arguments parsed if they are valid JSON."""
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except ValueError:
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Template:
    """A chat template. Templates do not declare what they support, so trial renderings find it out."""

    def __init__(
        self,
        source: str,
        variables: dict[str, str],
        marker: str,
        escape: Callable[[str], str] = str,
        video: VideoMarks | None = None,
    ) -> None:
        """`escape` keeps the text of tools, calls, reasoning and kwargs from becoming control tokens."""
        self.escape = escape
        self.source = source
        self.variables = variables
        self.marker = marker
        self.video = video
        self.video_part = {"type": "video"}
        self.string_roles: set[Role] = set()  # roles whose content must be a string, not a list of parts
        self.multipart_roles = set(ROLE_PROBES)  # roles with all parts rendered, not only the first
        self.takes_result_images = True  # this and the next three are set by the trials below
        self.pads_system_parts = self.splits_calls = self.needs_plain_types = False
        # Mistral's first reasoning templates take earlier reasoning only as a content part.
        self.takes_thinking_parts = "[THINK]" in source and "reasoning_content" not in source
        for role, roles in ROLE_PROBES.items():
            if not self._shows(roles):
                self.string_roles.add(role)
            if role != "user" and not self._shows(roles, parts=2):
                self.multipart_roles.remove(role)
        if not self._shows(["user"]):
            try:
                self.apply(GREETING)
            except Exception as error:
                raise SetupError(f"The chat template fails: {error}") from error
            raise SetupError("The chat template leaves out what the user says.")
        self.has_system = self._shows(["system", "user"])
        # Gemma 4's template puts a space after each part, and none after the string that clients send.
        with_part = self._probe([Message("system", ["\0"]), *GREETING])
        self.pads_system_parts = True
        self.pads_system_parts = (
            self._probe([Message("system", ["\0"]), *GREETING]).replace("\0", "\0 ") == with_part
        )
        self.takes_any_order = self._shows(["assistant", "user", "user", "system", "user"])
        self.takes_repeats = self._shows(["user", "user", "assistant", "assistant", "user"])
        with_video = self._probe([Message("user", [Layout((), (), "", (), video=True), "Q"])])
        if video and with_video.count(video.marker) != 1:
            self.video_part = {"type": "text", "text": video.written}
        self.takes_result_images = self.example_call(image=True).count(marker) == 1
        # Gemma 4's template writes a message's text after its calls' results, and then ends the turn.
        self.splits_calls = "@text" in self.example_call(text="@text").partition("@result")[2]
        union = {"type": "object", "properties": {"a": {"anyOf": [{"type": "string", "enum": ["@value"]}]}}}
        self.needs_plain_types = "@value" not in self.example_call(parameters=union)

    def render(
        self,
        messages: Sequence[Message[Any]],
        tools: Sequence[Tool],
        kwargs: Kwargs,
        ending: Ending = "new_turn",
    ) -> list[str]:
        """The prompt's text, split at each image. If a kwarg breaks the template, the error names it."""
        try:
            return self._render(messages, tools, kwargs, ending)
        except RequestError:
            if not kwargs:
                raise
        self._render(messages, tools, {}, ending)  # raises if the conversation is at fault
        tried = {}
        for name, value in kwargs.items():
            tried[name] = value
            try:
                texts = self._render(messages, tools, tried, ending)
            except RequestError as error:
                reason = f"the model's chat template fails with this value: {str(error.__cause__)[:300]}"
                raise RequestError(reason, f"chat_template_kwargs.{name}", "invalid_value") from None
        return texts

    def takes(self, kwargs: Kwargs) -> bool:
        """Whether the template renders with these variables."""
        return bool(self._probe(GREETING, kwargs=kwargs))

    def _render(
        self, messages: Sequence[Message[Any]], tools: Sequence[Tool], kwargs: Kwargs, ending: Ending
    ) -> list[str]:
        images = sum(not isinstance(part, str) for message in messages for part in message.parts)
        has_roles = self.has_system or messages[0].role != "system"
        as_given = self.takes_any_order or (self.takes_repeats and has_roles and starts_with_user(messages))
        usual = messages if as_given else alternate_roles(messages, self.has_system)
        problem: Exception = ValueError("it has no place for an image in that role")
        # Some templates drop a system message that stands alone, or fail on an image in one.
        attempts = [usual] if any(message.role != "system" for message in messages) else []
        for attempt in (*attempts, alternate_roles(messages, keep_system=False)):
            try:
                texts = self.split(self.apply(attempt, tools, ending, kwargs))
            except Exception as error:
                problem = error
                continue
            if len(texts) == images + 1:
                return texts
        reason = f"the model's chat template cannot write this conversation: {problem}"
        raise RequestError(reason, "messages") from problem

    def split(self, text: str) -> list[str]:
        return (text.replace(self.video.marker, self.marker) if self.video else text).split(self.marker)

    def _part(self, part: Any) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return self.video_part if isinstance(part, Layout) and part.video else {"type": "image"}

    def _plain_part(self, part: Any) -> str:
        if self.video and isinstance(part, Layout) and part.video:
            return self.video.written
        return part if isinstance(part, str) else self.marker

    def apply(
        self,
        messages: Sequence[Message[Any]],
        tools: Sequence[Tool] = (),
        ending: Ending = "new_turn",
        kwargs: Kwargs | None = None,
    ) -> str:
        def content(message: Message[Any]) -> Any:
            of_tools = message.role == "tool" or message.calls
            as_parts = not of_tools or (self.takes_result_images and has_image(message))
            if message.role == "system" and self.pads_system_parts and len(message.parts) == 1:
                as_parts = False
            thinking = []
            if message.reasoning and self.takes_thinking_parts:
                thinking = [{"type": "thinking", "thinking": self.escape(message.reasoning)}]
            elif message.role in self.string_roles or not as_parts:
                return "".join(map(self._plain_part, join_texts(message.parts)))
            parts = message.parts if message.role in self.multipart_roles else join_texts(message.parts)
            return [*thinking, *map(self._part, parts)]

        def fields(message: Message[Any]) -> dict[str, Any]:
            calls = {"tool_calls": [*map(call_fields, message.calls)]} if message.calls else {}
            result = {"tool_call_id": message.call_id} if message.role == "tool" else {}
            thought = {"reasoning_content": message.reasoning} if message.reasoning else {}
            return {
                "role": message.role,
                "content": content(message),
                **map_strings(calls | result | thought, self.escape),
            }

        def function(tool: Tool) -> dict[str, Any]:
            plain = {"parameters": with_plain_types(tool.parameters.value)} if self.needs_plain_types else {}
            return {"type": "function", "function": tool.function | plain}

        if self.splits_calls:
            messages = [part for message in messages for part in text_before_calls(message)]
        [text], _ = render_jinja_template(
            [[fields(message) for message in messages]],
            tools=map_strings([*map(function, tools)], self.escape) or None,
            chat_template=self.source,
            add_generation_prompt=ending == "new_turn",
            continue_final_message=ending == "open",
            **self.variables,
            **map_strings(dict(kwargs or {}), self.escape),
        )
        return str(text)

    def after_answer(self) -> str:
        """What the template writes when the assistant's turn ends."""
        return self._probe([*GREETING, Message("assistant", ["\0"])], ending="closed").partition("\0")[2]

    def example_call(self, image: bool = False, text: str = "", parameters: Kwargs | None = None) -> str:
        """Renders a conversation with a call of `f`. Returns "" if the template does not support tools."""
        turns: list[Message[Any]] = [
            Message("assistant", [text], [Call("123456789", "f", '{"flag": true}')]),
            Message("tool", ["@result", None] if image else ["@result"], call_id="123456789"),
        ]
        tool = Tool("f", "@description", Schema(dict(parameters or {}), ""))
        prompt = self._probe([*GREETING, *turns], tools=[tool])
        return prompt if "@description" in prompt and "@result" in prompt else ""

    def _shows(self, roles: list[Role], parts: int = 1) -> bool:
        """Whether messages in these roles all reach the prompt, as text and not as a printed list."""
        turns: list[Message[Any]] = [
            Message(role, [f"@{n}.{part}\0" for part in range(parts)]) for n, role in enumerate(roles)
        ]
        prompt = self._probe(turns)
        return all(part in prompt for turn in turns for part in turn.parts)

    def _probe(self, messages: Sequence[Message[Any]], **options: Any) -> str:
        """Renders a trial conversation. Returns "" if the template raises."""
        try:
            return self.apply(messages, **options)
        except Exception:
            return ""
