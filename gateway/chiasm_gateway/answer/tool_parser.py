"""An answer's bytes → its text and its tool calls. A grammar has made sure that the calls are well formed."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from chiasm_gateway.structured.tool_formats.format import CONTROL, ArgumentParser, Arguments, ToolFormat


@dataclass
class ToolCallDelta:
    index: int
    id: str
    name: str
    arguments: str = ""  # more of them
    first: bool = False
    last: bool = False


class ToolParser:
    def __init__(self, syntax: ToolFormat, arguments: Mapping[str, Arguments], after_text: bool) -> None:
        """Unless calls may come `after_text`, an opener later on is part of the text."""
        self.syntax = syntax
        self.arguments = arguments  # by tool
        self.opener = syntax.marker or CONTROL
        self.after_text = after_text
        self.possible = True
        self.opened = False
        self.held = b""  # what may yet be the opener, or the gap before it
        self.head = b""  # what has come since the last arguments
        self.count = 0
        self.call = ("", "")  # id and name
        self.reader: ArgumentParser | None = None  # while arguments are coming

    def add(self, data: bytes, last: bool) -> tuple[bytes, list[ToolCallDelta]]:
        if self.opened:
            return b"", self.read(data)
        if not self.possible:
            return data, []
        text, opener, rest = (self.held + data).partition(self.opener)
        if opener and (self.after_text or not text.strip()):
            self.opened, self.held = True, b""
            return text.rstrip(self.syntax.gap), self.read(rest)
        text += opener + rest
        starts = range(max(0, len(text) - len(self.opener)), 0 if last else len(text))
        safe = next((start for start in starts if self.opener.startswith(text[start:])), len(text))
        self.possible = self.after_text or not text[:safe].strip()
        if not self.possible:
            return text, []
        if not last:
            safe = len(text[:safe].rstrip(self.syntax.gap))
        self.held = text[safe:]
        return text[:safe], []

    def read(self, data: bytes) -> list[ToolCallDelta]:
        """Takes bytes that are known to belong to calls."""
        pieces = [ToolCallDelta(self.count - 1, *self.call)] if self.reader else []
        for byte in data:
            if self.reader:
                pieces[-1].arguments += self.reader.read(byte)
                if self.reader.done:
                    pieces[-1].last, self.reader = True, None
                continue
            self.head += bytes([byte])
            if found := self.syntax.name.search(self.head):
                name = found[1].decode()
                self.head, self.call = b"", (f"call_{secrets.token_hex(12)}", name)
                self.reader = self.arguments[name].reader()
                pieces.append(ToolCallDelta(self.count, *self.call, "{", first=True))
                self.count += 1
        return [piece for piece in pieces if piece.arguments]
