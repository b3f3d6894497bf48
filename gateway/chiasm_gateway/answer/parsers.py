"""One choice's tokens → its thought, its text and its calls."""

from collections.abc import Mapping
from typing import Literal, Protocol

from chiasm_gateway.answer.detokenizer import Detokenizer, ReasoningDetokenizer
from chiasm_gateway.answer.tool_parser import ToolCallDelta, ToolParser
from chiasm_gateway.conversation import Chat
from chiasm_gateway.prompt.prompter import Prompter
from chiasm_gateway.structured.reasoning import Reasoning
from chiasm_gateway.structured.tool_formats.format import CONTROL, Arguments

FinishReason = Literal["stop", "length", "tool_calls"]
Read = tuple[str | None, str, list[ToolCallDelta]]  # more of the thought, the text and the calls


class OutputParser(Protocol):
    thought_tokens: int
    text: Detokenizer  # of the reply, after any thought

    def add(self, token: int | None, last: bool) -> Read:
        """`token` is None if it only ends the answer. The thought is None if the token is outside it."""

    def reason(self, finish: str | None) -> FinishReason | None: ...


class ContentParser:
    """Reads text and calls. Stop strings apply to free text, never to JSON."""

    thought_tokens = 0

    def __init__(self, chat: Chat, prompter: Prompter, arguments: Mapping[str, Arguments]) -> None:
        self.prompter = prompter
        self.skip_special_tokens = chat.skip_special_tokens
        keeps_space = chat.continues and not chat.schema
        self.text = Detokenizer([] if chat.schema else chat.stop, chat.include_stop, keeps_space)
        self.calls = (
            ToolParser(prompter.tool_format, arguments, after_text=not chat.schema) if chat.tools else None
        )

    def add(self, token: int | None, last: bool) -> Read:
        control = token is not None and self.prompter.is_control(token)
        data = b"" if token is None or control else self.prompter.bytes_of(token)
        if not self.calls:
            if control and token is not None:
                data = self._shown(token)
            return None, self.text.add(data, last), []
        data, pieces = self.calls.add(CONTROL if control or token in self.calls.syntax.tokens else data, last)
        words = self.text.add(data, last or self.calls.opened)
        return None, words, [] if self.text.stopped else pieces

    def reason(self, finish: str | None) -> FinishReason | None:
        if self.text.stopped:
            return "stop"
        if finish == "stop":
            return "tool_calls" if self.calls and self.calls.count else "stop"
        return "length" if finish else None

    def _shown(self, control: int) -> bytes:
        """One that is skipped still ends the answer if it is a stop string."""
        spelling = self.prompter.bytes_of(control)
        stops = self.text.may_stop and spelling.decode() in self.text.stops
        return spelling if stops or not self.skip_special_tokens else b""


class ReasoningParser:
    """Reads a thought, and leaves what follows it to `reply`. Stop strings do not apply in a thought.

    Markers are known by their tokens, so a thought may spell one out and go on.
    """

    def __init__(self, thought: Reasoning, reply: ContentParser) -> None:
        self.markers = thought.markers
        self.reply = reply
        self.prompter = reply.prompter
        self.text = reply.text
        self.thought = ReasoningDetokenizer("" if thought.begun else self.markers.label)
        self.thought_tokens = 0
        self.blanks: list[int] = []  # that came before it was known whether the model would think
        self.read = self._in_thought if thought.begun else self._at_start

    def add(self, token: int | None, last: bool) -> Read:
        return self.read(token, last)

    def reason(self, finish: str | None) -> FinishReason | None:
        return self.reply.reason(finish)

    def _at_start(self, token: int | None, last: bool) -> Read:
        if token == self.markers.opener:
            self.read = self._in_thought
            return self.read(token, last)
        if token is not None and not last and self.prompter.bytes_of(token).isspace():
            self.blanks.append(token)
            return None, "", []
        self.read = self.reply.add
        said = ""
        for blank in self.blanks:
            said += self.read(blank, False)[1]
            if self.text.stopped:
                return None, said, []
        _, words, calls = self.read(token, last)
        return None, said + words, calls

    def _in_thought(self, token: int | None, last: bool) -> Read:
        if token is None:
            return self.thought.add(b"", last), "", []
        if self.reply.calls and token in self.prompter.tool_format.tokens:
            self.read = self._in_call
            return None, "", []
        self.thought_tokens += 1
        if token == self.markers.closer:
            self.text.gap = "\n"
            self.read = self.reply.add
            return self.thought.add(b"", last=True), "", []
        is_silent = token == self.markers.opener or (
            self.reply.skip_special_tokens and self.prompter.is_control(token)
        )
        return self.thought.add(b"" if is_silent else self.prompter.bytes_of(token), last), "", []

    def _in_call(self, token: int | None, last: bool) -> Read:
        """Models do call tools before they have closed their thought, which then goes on."""
        if token is None or not self.reply.calls or token in self.prompter.tool_format.tokens:
            self.read = self._in_thought
            return None, "", []
        data = CONTROL if self.prompter.is_control(token) else self.prompter.bytes_of(token)
        return None, "", self.reply.calls.read(data)


def parser_for(
    chat: Chat, prompter: Prompter, arguments: Mapping[str, Arguments], thought: Reasoning | None
) -> OutputParser:
    reply = ContentParser(chat, prompter, arguments)
    return ReasoningParser(thought, reply) if thought else reply
