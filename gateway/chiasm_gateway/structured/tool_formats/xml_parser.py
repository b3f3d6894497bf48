"""Arguments written as <parameter=KEY> elements → a JSON object, piece by piece."""

import codecs
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

KEY_START, KEY_END = "<parameter=", ">\n"
VALUE_END = "\n</parameter>\n"
CALL_END = "</function>"
BRACKETS = {"[": "array", "{": "object"}
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
NUMBER_BEGUN = re.compile(r"[-+.0-9eE]*")


@dataclass(frozen=True)
class Value:
    """What a parameter's text may stand for. It is a string only if it is nothing else that is allowed."""

    kinds: frozenset[str]  # of string, number, array and object
    literals: Mapping[str, str]  # text → JSON, for booleans, null, and enums that mix types
    enforced: bool = True  # so text that begins as an array or an object is one

    def is_string(self, begun: str) -> bool:
        """Whether every text that begins so is a string."""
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
    """Holds text back until its type is known, and whatever may be the beginning of the closing tag."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.done = False
        self.tail = ""  # may be the closing tag
        self.held = ""
        self.in_string = self.in_json = False

    def read(self, character: str) -> str:
        self.tail += character
        if self.tail == VALUE_END:
            self.done = True
            return '"' if self.in_string else "" if self.in_json else self.value.as_json(self.held)
        safe = next(n for n in range(len(self.tail) + 1) if VALUE_END.startswith(self.tail[n:]))
        text, self.tail = self.tail[:safe], self.tail[safe:]
        if self.in_json or not text:
            return text
        if self.in_string:
            return quoted(text)[1:-1]
        self.held += text
        self.in_string, self.in_json = self.value.is_string(self.held), self.value.is_json(self.held)
        return quoted(self.held)[:-1] if self.in_string else self.held if self.in_json else ""


class XmlParser:
    def __init__(self, values: Mapping[str, Value], other: Value) -> None:
        """`other` is for the keys that are not in `values`."""
        self.values = values
        self.other = other
        self.done = False
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.tag = ""
        self.keys: set[str] = set()
        self.repeated = False  # no grammar can keep a key that the schema does not name from coming twice
        self.value: ValueParser | None = None

    def read(self, byte: int) -> str:
        return "".join(map(self._read, self.decoder.decode(bytes([byte]))))

    def _read(self, character: str) -> str:
        if self.value and not self.value.done:
            text = self.value.read(character)
            return "" if self.repeated else text
        self.tag += character
        if self.tag == CALL_END:
            self.done = True
            return "}"
        if not self.tag.endswith(KEY_END):
            return ""
        key, self.tag = self.tag.removeprefix(KEY_START).removesuffix(KEY_END), ""
        comma = ", " if self.keys else ""
        self.repeated = key in self.keys
        self.keys.add(key)
        self.value = ValueParser(self.values.get(key, self.other))
        return "" if self.repeated else f"{comma}{quoted(key)}: "
