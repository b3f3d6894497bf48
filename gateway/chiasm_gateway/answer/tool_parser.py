"""Splits an answer's bytes into text and tool calls. A grammar has made sure that calls are well formed."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace

from chiasm_gateway.structured.tool_formats.format import CONTROL, ArgumentParser, Arguments, ToolFormat


@dataclass
class ToolCallDelta:
    index: int
    id: str
    name: str
    arguments: str = ""  # the next piece of their JSON
    first: bool = False
    last: bool = False


class ToolParser:
    def __init__(self, tool_format: ToolFormat, arguments: Mapping[str, Arguments], after_text: bool) -> None:
        """`arguments` is by tool name. Unless calls may come `after_text`, a later opener is only text."""
        self.format = tool_format
        self.arguments = arguments
        self.opener = tool_format.marker or CONTROL
        self.after_text = after_text
        self.may_open = True
        self.opened = False
        self.held = b""  # text that may turn out to be the opener, or the newlines before it
        self.head = b""  # the bytes since the last call's arguments, which will name the next function
        self.count = 0
        self.call = ToolCallDelta(0, "", "")
        self.parser: ArgumentParser | None = None  # set while a call's arguments are being generated

    def add(self, data: bytes, last: bool) -> tuple[bytes, list[ToolCallDelta]]:
        """Returns the text that may be sent now, and what `data` adds to the calls."""
        if self.opened:
            return b"", self._parse_calls(data)
        if not self.may_open:
            return data, []
        text, opener, rest = (self.held + data).partition(self.opener)
        if opener and (self.after_text or not text.strip()):
            self.opened, self.held = True, b""
            return text.rstrip(self.format.gap), self._parse_calls(rest)
        text += opener + rest
        starts = range(max(0, len(text) - len(self.opener)), 0 if last else len(text))
        safe = next((start for start in starts if self.opener.startswith(text[start:])), len(text))
        self.may_open = self.after_text or not text[:safe].strip()
        if not self.may_open:
            return text, []
        if not last:
            safe = len(text[:safe].rstrip(self.format.gap))
        self.held = text[safe:]
        return text[:safe], []

    def begins_call(self, data: bytes) -> bool:
        """Whether the bytes after an opener begin by naming one of the tools."""
        head = self.format.name.match(data.lstrip())
        return bool(head and head[1].decode() in self.arguments)

    def parse_whole(self, data: bytes) -> ToolCallDelta | None:
        """Parses the bytes after an opener that no grammar constrained. Returns None if they are no call."""
        if not self.begins_call(data):
            return None
        parser = ToolParser(self.format, self.arguments, after_text=False)
        arguments = ""
        for byte in data + CONTROL:  # the model may have left the closer out
            arguments += "".join(delta.arguments for delta in parser._parse_calls(bytes([byte])))
            if parser.count and not parser.parser:
                break
        try:
            json.loads(arguments)
        except (ValueError, RecursionError):
            return None
        self.count += 1
        return replace(parser.call, index=self.count - 1, arguments=arguments, first=True, last=True)

    def _parse_calls(self, data: bytes) -> list[ToolCallDelta]:
        deltas = [ToolCallDelta(self.call.index, self.call.id, self.call.name)] if self.parser else []
        for byte in data:
            if self.parser:
                deltas[-1].arguments += self.parser.read(byte)
                if self.parser.done:
                    deltas[-1].last, self.parser = True, None
                continue
            self.head += bytes([byte])
            if found := self.format.name.search(self.head):
                name, self.head = found[1].decode(), b""
                self.call = ToolCallDelta(self.count, f"call_{secrets.token_hex(12)}", name)
                self.parser = self.arguments[name].parser()
                deltas.append(replace(self.call, arguments="{", first=True))
                self.count += 1
        return [delta for delta in deltas if delta.arguments]
