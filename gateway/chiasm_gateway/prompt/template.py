"""The checkpoint's chat template, made to take any conversation that OpenAI's API would."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families.geometry import Layout
from chiasm_core.families.video import VideoMarks
from chiasm_gateway.conversation import Call, Ending, Message, Role, Schema, Tool

Kwargs = Mapping[str, Any]

GREETING: list[Message[Any]] = [Message("user", ["Hello"])]


def find_template(checkpoint: Checkpoint, override: str | None, tokenizer_template: str | None) -> str:
    if override and os.path.isfile(override):  # noqa: PTH113 - unlike Path's, it takes a text too long for a name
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
    )
    if not source:
        raise SetupError(f"The model {checkpoint.name} has no chat template. Give one with --chat-template.")
    return str(source)


def fold(messages: Sequence[Message[Any]], keep_system: bool) -> list[Message[Any]]:
    """The conversation as turns that alternate from a user's, after at most one system message.

    Tools' results stay apart, each in a message of its own.
    """
    folded: list[Message[Any]] = []
    for message in messages:
        leading = keep_system and all(earlier.role == "system" for earlier in folded)
        role: Role = "user" if message.role == "system" and not leading else message.role
        if folded and folded[-1].role == role != "tool":
            parts = join_texts([*folded[-1].parts, "\n\n", *message.parts])
            thought = "\n\n".join(filter(None, [folded[-1].thought, message.thought]))
            folded[-1] = Message(role, parts, folded[-1].calls + message.calls, thought=thought)
            continue
        if role == "assistant" and (not folded or folded[-1].role == "system"):
            folded.append(Message("user", [""]))
        folded.append(replace(message, role=role))
    return folded


def is_orderly(messages: Sequence[Message[Any]]) -> bool:
    """Whether a user speaks first, after at most one system message, and no system message comes later."""
    roles = [message.role for message in messages]
    turns = roles[1:] if roles[0] == "system" else roles
    return turns[:1] == ["user"] and "system" not in turns


def has_image(message: Message[Any]) -> bool:
    return not all(isinstance(part, str) for part in message.parts)


def join_texts(parts: Sequence[Any]) -> list[Any]:
    joined: list[Any] = []
    for part in parts:
        if joined and isinstance(part, str) and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return joined


def all_text(messages: Sequence[Message[Any]], tools: Sequence[Tool]) -> str:
    """What a prompt holds at least, for refusing a long one before it is written."""
    texts = [part for message in messages for part in message.parts if isinstance(part, str)]
    texts += [call.name + call.arguments.replace(" ", "") for message in messages for call in message.calls]
    return "".join(texts + [tool.description for tool in tools])


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def call_fields(call: Call) -> dict[str, Any]:
    """Templates take the arguments parsed."""
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except ValueError:
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Template:
    """What a template can do is found by trying it, since templates do not say."""

    def __init__(
        self,
        source: str,
        variables: dict[str, str],
        marker: str,
        literal: Callable[[str], str] = str,
        video: VideoMarks | None = None,
    ) -> None:
        """`literal` keeps the text of tools, calls, thoughts and kwargs from becoming control tokens."""
        self.literal = literal
        self.source = source
        self.variables = variables
        self.marker = marker
        self.video = video
        self.video_part = {"type": "video"}
        self.plain_roles: set[Role] = set()  # whose content must be a string, not a list of parts
        self.takes_result_images = True  # until it has been tried
        trials: list[list[Role]] = [["user"], ["user", "assistant", "user"], ["system", "user"]]
        for role, roles in zip(("user", "assistant", "system"), trials, strict=True):
            if not self._shows(roles):
                self.plain_roles.add(role)  # type: ignore[arg-type]
        if not self._shows(["user"]):
            try:
                self.apply(GREETING)
            except Exception as error:
                raise SetupError(f"The chat template fails: {error}") from error
            raise SetupError("The chat template leaves out what the user says.")
        self.has_system = self._shows(["system", "user"])
        if self.has_system and self._pads_system_parts():
            self.plain_roles.add("system")
        self.takes_any_order = self._shows(["assistant", "user", "user", "system", "user"])
        self.takes_repeats = self._shows(["user", "user", "assistant", "assistant", "user"])
        if video and not self._shows_videos():
            self.video_part = {"type": "text", "text": video.written}
        self.takes_result_images = self.written_call(image=True).count(marker) == 1

    def render(
        self,
        messages: Sequence[Message[Any]],
        tools: Sequence[Tool],
        kwargs: Kwargs,
        ending: Ending = "new_turn",
    ) -> list[str]:
        """The prompt, cut where each image goes."""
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
        try:
            self.apply(GREETING, kwargs=kwargs)
        except Exception:
            return False
        return True

    def _render(
        self, messages: Sequence[Message[Any]], tools: Sequence[Tool], kwargs: Kwargs, ending: Ending
    ) -> list[str]:
        images = sum(not isinstance(part, str) for message in messages for part in message.parts)
        has_roles = self.has_system or messages[0].role != "system"
        as_given = self.takes_any_order or (self.takes_repeats and has_roles and is_orderly(messages))
        usual = messages if as_given else fold(messages, self.has_system)
        problem: Exception = ValueError("it has no place for an image in that role")
        # Some templates drop a system message that stands alone, or fail on an image in one.
        attempts = [usual] if any(message.role != "system" for message in messages) else []
        for attempt in (*attempts, fold(messages, keep_system=False)):
            try:
                texts = self._split(self.apply(attempt, tools, ending, kwargs))
            except Exception as error:
                problem = error
                continue
            if len(texts) == images + 1:
                return texts
        reason = f"the model's chat template cannot write this conversation: {problem}"
        raise RequestError(reason, "messages") from problem

    def _split(self, text: str) -> list[str]:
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
            if message.role in self.plain_roles or not as_parts:
                return "".join(map(self._plain_part, message.parts))
            # Some templates read only the first part of a system or assistant message.
            parts = message.parts if message.role == "user" else join_texts(message.parts)
            return [self._part(part) for part in parts]

        def fields(message: Message[Any]) -> dict[str, Any]:
            calls = {"tool_calls": [*map(call_fields, message.calls)]} if message.calls else {}
            result = {"tool_call_id": message.call_id} if message.role == "tool" else {}
            thought = {"reasoning_content": message.thought} if message.thought else {}
            return {
                "role": message.role,
                "content": content(message),
                **each_text(calls | result | thought, self.literal),
            }

        functions = [{"type": "function", "function": tool.function} for tool in tools]
        [text], _ = render_jinja_template(
            [[fields(message) for message in messages]],
            tools=each_text(functions, self.literal) or None,
            chat_template=self.source,
            add_generation_prompt=ending == "new_turn",
            continue_final_message=ending == "open",
            **self.variables,
            **each_text(dict(kwargs or {}), self.literal),
        )
        return str(text)

    def after_answer(self) -> str:
        """What the template writes when the assistant's turn ends."""
        turns: list[Message[Any]] = [Message("user", ["Q"]), Message("assistant", ["\0"])]
        try:
            return self.apply(turns, ending="closed").partition("\0")[2]
        except Exception:
            return ""

    def written_call(self, image: bool = False) -> str:
        """A conversation with a call of `f`, or nothing if the template has no place for tools."""
        turns: list[Message[Any]] = [
            Message("user", ["Q"]),
            Message("assistant", [""], [Call("123456789", "f", '{"flag": true}')]),
            Message("tool", ["@result", None] if image else ["@result"], call_id="123456789"),
        ]
        try:
            text = self.apply(turns, [Tool("f", "@description", Schema({}, ""))])
        except Exception:
            return ""
        return text if "@description" in text and "@result" in text else ""

    def _pads_system_parts(self) -> bool:
        """Gemma 4's template puts a space after each part, and none after the string that clients send."""
        turns: list[Message[Any]] = [Message("system", ["\0"]), *GREETING]
        with_string = copy(self)
        with_string.plain_roles = self.plain_roles | {"system"}
        if not with_string._shows(["system", "user"]):
            return False
        return with_string.apply(turns).replace("\0", "\0 ") == self.apply(turns)

    def _shows_videos(self) -> bool:
        try:
            text = self.apply([Message("user", [Layout((), (), "", (), video=True), "Q"])])
        except Exception:
            return False
        return self.video is not None and text.count(self.video.marker) == 1

    def _shows(self, roles: list[Role]) -> bool:
        """Whether turns in these roles all come out, as text and not as a printed list."""
        try:
            text = self.apply([Message(role, [f"@{n}\0"]) for n, role in enumerate(roles)])
        except Exception:
            return False
        return all(f"@{n}\0" in text for n in range(len(roles)))
