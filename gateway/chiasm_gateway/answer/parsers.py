"""Splits one choice's tokens into reasoning, content and tool calls while they are generated."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Literal

from chiasm_gateway.answer.detokenizer import Detokenizer, ReasoningDetokenizer
from chiasm_gateway.answer.tool_parser import ToolCallDelta, ToolParser
from chiasm_gateway.conversation import Chat
from chiasm_gateway.prompt.prompter import Prompter
from chiasm_gateway.structured.reasoning import Reasoning
from chiasm_gateway.structured.tool_formats.format import CONTROL, Arguments

FinishReason = Literal["stop", "length", "tool_calls"]
# What one token adds to the reasoning (None outside a reasoning block), the content and the tool calls.
Parsed = tuple[str | None, str, list[ToolCallDelta]]

CALL_HEAD_TOKENS = 192  # a call names its function within this many tokens of its opener


class OutputParser:
    """Parses content and tool calls. Stop strings apply to free text, never to JSON."""

    reasoning_tokens = 0

    def __init__(self, chat: Chat, prompter: Prompter, arguments: Mapping[str, Arguments]) -> None:
        self.chat = chat
        self.prompter = prompter
        keeps_space = chat.continues and not chat.schema
        self.text = Detokenizer([] if chat.schema else chat.stop, chat.include_stop, keeps_space)
        self.calls = ToolParser(prompter.tool_format, arguments, not chat.schema) if chat.tools else None

    def add(self, token: int | None, last: bool) -> Parsed:
        """Parses the next token. None stands for a stop token, which adds no text."""
        if not self.calls:
            return None, self.text.add(self._text_bytes(token), last), []
        data, deltas = self.calls.add(self._call_bytes(token), last)
        content = self.text.add(data, last or self.calls.opened)
        return None, content, [] if self.text.stopped else deltas

    def reason(self, finish: str | None) -> FinishReason | None:
        """The choice's finish reason, given the decoder's."""
        if self.text.stopped:
            return "stop"
        if finish == "stop":
            return "tool_calls" if self.calls and self.calls.count else "stop"
        return "length" if finish else None

    def _text_bytes(self, token: int | None, may_stop: bool = True) -> bytes:
        """A special token is skipped, unless the request keeps them or it is one of the stop strings."""
        if token is None:
            return b""
        data = self.prompter.bytes_of(token)
        if not (self.chat.skip_special_tokens and self.prompter.is_special(token)):
            return data
        return data if may_stop and self.text.may_stop and data.decode() in self.text.stops else b""

    def _call_bytes(self, token: int | None) -> bytes:
        if token is None:
            return b""
        is_marker = self.prompter.is_special(token) or token in self.prompter.tool_format.tokens
        return CONTROL if is_marker else self.prompter.bytes_of(token)


class ReasoningParser(OutputParser):
    """Also parses reasoning blocks, in which stop strings do not apply.

    Markers are recognised by token id, so reasoning may spell one out in ordinary tokens. A tool call inside
    a block is a draft, and counts only if the model ends its turn without closing the block.
    """

    def __init__(
        self, chat: Chat, prompter: Prompter, arguments: Mapping[str, Arguments], reasoning: Reasoning
    ) -> None:
        super().__init__(chat, prompter, arguments)
        self.markers = reasoning.markers
        self.reasoning = ReasoningDetokenizer()
        self.call_tokens = prompter.tool_format.tokens if chat.tools else ()
        self.held: list[int] = []  # leading whitespace, or a block's tokens from its first draft on
        self.parse = self._in_reasoning if reasoning.begun else self._at_start

    def add(self, token: int | None, last: bool) -> Parsed:
        return self.parse(token, last)

    def _at_start(self, token: int | None, last: bool) -> Parsed:
        """Holds whitespace back until it is known whether the model opens a reasoning block."""
        if token == self.markers.opener:
            return self._open(last)
        if token is not None and not last and self.prompter.bytes_of(token).isspace():
            self.held.append(token)
            return None, "", []
        self.parse, spaces = self._in_content, ""
        for blank in self.held:
            spaces += self.parse(blank, False)[1]
            if self.text.stopped:
                return None, spaces, []
        _, content, calls = self.parse(token, last)
        return None, spaces + content, calls

    def _in_content(self, token: int | None, last: bool) -> Parsed:
        if token == self.markers.opener and self.markers.reopens:
            return self._open(last)
        return super().add(token, last)

    def _open(self, last: bool) -> Parsed:
        self.parse, self.held = self._in_reasoning, []
        self.reasoning.open(self.markers.label)
        return self.parse(self.markers.opener, last)

    def _in_reasoning(self, token: int | None, last: bool) -> Parsed:
        if (token,) == self.call_tokens:  # Mistral's calls have no closer, so their opener ends the block
            self.parse = self._in_content
            return self._release(last=True), *super().add(token, last)[1:]
        calls = self._take_drafts() if token is None else []
        if token is not None:
            self.reasoning_tokens += 1
            if token not in (self.markers.opener, self.markers.closer):
                self.held.append(token)
        if closes := token == self.markers.closer:
            self.parse, self.text.gap = self._in_content, "\n"
        elif not last and self._may_be_call():
            return "", "", []
        content = super().add(None, last)[1] if last else ""  # what was held back before a later block
        return self._release(last or closes), content, calls

    def _may_be_call(self) -> bool:
        """Whether the held tokens may yet count as a call, and so must not be sent as reasoning."""
        if not (self.calls and self.held and self.held[0] in self.call_tokens[:1]):
            return False
        if len(self.held) != CALL_HEAD_TOKENS or self.held[0] in self.held[1:]:
            return True
        return self.calls.begins_call(b"".join(map(self._call_bytes, self.held[1:])))

    def _take_drafts(self) -> list[ToolCallDelta]:
        """Moves the complete calls out of the held tokens. A mention of the opener stays reasoning."""
        if not (self.calls and self.held):
            return []
        opener, closer, *_ = self.call_tokens
        tokens, self.held, calls = self.held, [], list[ToolCallDelta]()
        starts = [n for n, token in enumerate(tokens) if token == opener]
        for start, stop in pairwise([*starts, len(tokens)]):
            end = next((n + 1 for n in range(start, stop) if tokens[n] == closer), stop)
            data = b"".join(map(self._call_bytes, tokens[start + 1 : end]))
            if (self.chat.parallel_calls or not calls) and (call := self.calls.parse_whole(data)):
                calls.append(call)
                self.reasoning_tokens -= end - start
                start = end
            self.held += tokens[start:stop]
        return calls

    def _release(self, last: bool) -> str:
        data = b"".join(self._text_bytes(token, may_stop=False) for token in self.held)
        self.held = []
        return self.reasoning.add(data, last)


def parser_for(
    chat: Chat, prompter: Prompter, arguments: Mapping[str, Arguments], reasoning: Reasoning | None
) -> OutputParser:
    if reasoning:
        return ReasoningParser(chat, prompter, arguments, reasoning)
    return OutputParser(chat, prompter, arguments)
