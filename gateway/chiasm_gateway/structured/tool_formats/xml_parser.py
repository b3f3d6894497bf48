"""Translates arguments written as <parameter=KEY> elements into a JSON object while they stream."""

import codecs
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from chiasm_gateway.structured.tool_formats.format import CLOSER, CONTROL

# Models do leave out a value's closing tag, or the newlines around it. Any of these ends a value.
NEXT_TAGS = ("<parameter=", "</function>")
INLINE_ENDS = tuple(f"</parameter>{after}" for after in ("\n", " \n", *NEXT_TAGS))
LINE_ENDS = tuple(f"\n{tag}" for tag in (*INLINE_ENDS, *NEXT_TAGS))
ENDS = {*INLINE_ENDS, *LINE_ENDS}
END_PREFIXES = {end[:length] for end in ENDS for length in range(len(end) + 1)}
BRACKETS = {"[": "array", "{": "object"}
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
NUMBER_BEGUN = re.compile(r"[-+.0-9eE]*")


@dataclass(frozen=True)
class ValueType:
    """The types that a parameter's text may have. It is read as a string only if no other type fits."""

    kinds: frozenset[str]  # among string, number, array and object
    literals: Mapping[str, str]  # text → JSON, for booleans, null, and enums that mix types
    enforced: bool = True  # the grammar ensures that text which begins as an array or an object is one

    def is_string(self, begun: str) -> bool:
        """Whether every text that starts with `begun` is a string."""
        if "string" not in self.kinds or BRACKETS.get(begun[0]) in self.kinds:
            return False
        if "number" in self.kinds and NUMBER_BEGUN.fullmatch(begun):
            return False
        return not any(literal.startswith(begun) for literal in self.literals)

    def is_json(self, begun: str) -> bool:
        return self.enforced and BRACKETS.get(begun[0]) in self.kinds

    def as_json(self, text: str) -> str:
        if text in self.literals:
            return self.literals[text]
        if "number" in self.kinds and re.fullmatch(NUMBER, text):
            return text
        if BRACKETS.get(text[:1]) in self.kinds:
            try:
                json.dumps(json.loads(text), allow_nan=False)
                return text
            except (ValueError, RecursionError):
                pass
        return quoted(text)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ValueParser:
    """Reads one value. Holds text back until its type is known, and while it may be the value's end."""

    def __init__(self, value_type: ValueType) -> None:
        self.type = value_type
        self.done = False
        self.tail = "\n"  # the possible beginning of an end; at first, the newline after the key
        self.skip = 1  # that newline is not part of the value
        self.held = ""
        self.in_string = self.in_json = False
        self.in_quotes = self.escaped = False  # within JSON, where a tag in a string is only text

    def read(self, character: str) -> str:
        tail = self.tail + character
        if self.in_json and (self.in_quotes or character == '"'):
            self.in_quotes ^= character == '"' and not self.escaped
            self.tail, self.escaped = "", character == "\\" and not self.escaped
            return tail
        safe = next(n for n in range(len(tail) + 1) if tail[n:] in END_PREFIXES)
        text, self.tail = tail[self.skip : safe], tail[safe:]
        self.skip = 0 if safe else self.skip
        if self.tail in ENDS:
            self.done = True
            return '"' if self.in_string else "" if self.in_json else self.type.as_json(self.held)
        if self.in_json or not text:
            return text
        if self.in_string:
            return quoted(text)[1:-1]
        self.held += text
        self.in_string, self.in_json = self.type.is_string(self.held), self.type.is_json(self.held)
        return quoted(self.held)[:-1] if self.in_string else self.held if self.in_json else ""


class XmlParser:
    def __init__(self, types: Mapping[str, ValueType], other: ValueType) -> None:
        """`other` is the type of the keys that are not in `types`."""
        self.types = types
        self.other = other
        self.done = False
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.tag = ""  # the text since the last value
        self.keys: set[str] = set()
        self.repeated = False  # a grammar cannot keep an unnamed key from appearing twice; the first counts
        self.value: ValueParser | None = None

    def read(self, byte: int) -> str:
        return "".join(map(self._read, CLOSER if byte == CONTROL[0] else self.decoder.decode(bytes([byte]))))

    def _read(self, character: str) -> str:
        if self.value and not self.value.done:
            text = self.value.read(character)
            return "" if self.repeated else text
        self.tag += character
        if self.tag.endswith(CLOSER):
            self.done = True
            return "}"
        self.tag = self.tag.lstrip("\n").removesuffix("</function>")
        # A key ends at ">", unless it goes on to spell a longer one of the schema's keys.
        begun = self.tag.rpartition("<parameter=")[2]
        if begun[-2:-1] != ">" or any(f"{key}>".startswith(begun) for key in self.types):
            return ""
        key, self.tag = begun[:-2], ""
        opening = f"{', ' if self.keys else ''}{quoted(key)}: "
        self.repeated = key in self.keys
        self.keys.add(key)
        self.value = ValueParser(self.types.get(key, self.other))
        return ("" if self.repeated else opening) + ("" if character == "\n" else self._read(character))
