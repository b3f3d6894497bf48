"""Arguments in Gemma 4's syntax → JSON, a byte at a time."""

import codecs
import json

from chiasm_gateway.structured.tool_formats.format import CONTROL


class GemmaParser:
    """Quotes the keys and escapes the strings. The rest is JSON already."""

    def __init__(self) -> None:
        self.done = False
        self.brackets = ["{"]  # those that are open
        self.in_string = self.in_key = False
        self.before_key = True
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, byte: int) -> str:
        if byte == CONTROL[0]:  # within arguments, the quote is the only special token
            self.in_string = not self.in_string
            return '"'
        text = self.decoder.decode(bytes([byte]))
        opening = ""
        if self.before_key and text != "}":
            self.in_key, opening = True, '"'
        self.before_key = False
        if self.in_key and text == ":":
            self.in_key = False
            return '":'
        if self.in_key or self.in_string:
            return opening + json.dumps(text, ensure_ascii=False)[1:-1]
        return self._structure(text)

    def _structure(self, character: str) -> str:
        if character in ("{", "["):
            self.brackets.append(character)
        elif character in ("}", "]"):
            self.brackets.pop()
        self.done = not self.brackets
        self.before_key = character in ("{", ",") and self.brackets[-1] == "{"
        return character
