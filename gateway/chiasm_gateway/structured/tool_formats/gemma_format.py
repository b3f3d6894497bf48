"""Gemma 4's tool calls: `call:NAME{…}`, like JSON with bare keys and strings quoted by a special token."""

import codecs
import json
import re
from collections.abc import Mapping
from typing import Any

from chiasm_gateway.structured.dialects import Json
from chiasm_gateway.structured.flatten import (
    Option,
    Unenforceable,
    bounds,
    constants,
    patterns_of,
    type_of,
    types,
)
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.patterns import regex
from chiasm_gateway.structured.rules import JsonLikeRules, excluding
from chiasm_gateway.structured.tool_formats.format import CONTROL, Arguments, ToolFormat, enforcer

KEY = r"[^:}\s][^:]*"  # the keys that the parser can read back


class GemmaRules(JsonLikeRules):
    comma = "/, ?/"

    def __init__(self, schema: Json, quote: int) -> None:
        super().__init__(schema)
        self.quote = f"<[{quote}]>"

    def arguments(self) -> Arguments:
        if not (start := self.value(self.root)):
            raise Unenforceable("no call can meet it")
        return Arguments(start, self.rules, GemmaParser)

    def forms(self, option: Option) -> list[str | None]:
        allowed, listed = types(option), constants(option)
        forms = [self._string(option, listed)] if "string" in allowed else []
        if numbers := sorted(allowed & {"integer", "number"}):
            schema = self.flattener.standalone({"allOf": [*option, {"type": numbers}]})
            forms.append(
                self.add("number", json_body(schema | {"x-guidance": {"whitespace_flexible": False}}))
            )
        if listed is None:
            forms += [self.array(option)] if "array" in allowed else []
            forms += [self.unordered_object(option)] if "object" in allowed else []
        literals = [None, True, False] if listed is None else listed
        others = allowed - {"string", "integer", "number"}
        return forms + [self.literal(value) for value in literals if type_of(value) in others]

    def key(self, key: str) -> str:
        if not re.fullmatch(KEY, key):
            raise Unenforceable(f"this model's tool-call format cannot write the key {key[:100]!r}")
        return json.dumps(f"{key}:") + ' " "?'

    def other_key(self, keys: list[str]) -> str:
        return self.add("KEY", excluding(regex(KEY), [*map(json.dumps, keys)]) + ' ":"') + ' " "?'

    def scalar(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.quote} {json.dumps(value) if value else ''} {self.quote}"
        return json.dumps(json.dumps(value))

    def _string(self, option: Option, listed: list[Any] | None) -> str | None:
        least, most = bounds(option, "Length")
        if most is not None and least > most:
            return None
        terms = [regex(pattern) for pattern in patterns_of(option)]
        if least or most is not None or not terms:
            terms.append(regex(f"(?s:.){{{least},{'' if most is None else most}}}"))
        if listed is not None:
            terms.append(f"({' | '.join(json.dumps(word) for word in listed if isinstance(word, str))})")
        return f"{self.quote} {self.add('STRING', ' & '.join(terms))} {self.quote}"


class GemmaParser:
    """Quotes the keys and escapes the strings. The rest is JSON already."""

    def __init__(self) -> None:
        self.done = False
        self.brackets = ["{"]  # the open ones
        self.in_string = self.in_key = False
        self.before_key = True
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, byte: int) -> str:
        if byte == CONTROL[0]:  # the quote is the only special token within arguments
            self.in_string = not self.in_string
            return '"'
        text = self.decoder.decode(bytes([byte]))
        if self.before_key and text.isspace():
            return ""
        opening = '"' if self.before_key and text != "}" else ""
        self.in_key, self.before_key = self.in_key or bool(opening), False
        if self.in_key and text == ":":
            self.in_key = False
            return '":'
        if self.in_key or self.in_string:
            return opening + json.dumps(text, ensure_ascii=False)[1:-1]
        if text in ("{", "["):
            self.brackets.append(text)
        elif text in ("}", "]"):
            self.brackets.pop()
        self.done = not self.brackets
        self.before_key = text in ("{", ",") and self.brackets[-1] == "{"
        return text


def gemma_format(added: Mapping[str, int]) -> ToolFormat:
    opener, closer, quote = tokens = added["<|tool_call>"], added["<tool_call|>"], added['<|"|>']
    any_object = GemmaRules({"type": "object"}, quote).arguments()
    return ToolFormat(
        opener=f"<[{opener}]>",
        head=lambda name: json.dumps(f"call:{name}"),
        tail=f"<[{closer}]>",
        between=f"<[{opener}]>",
        closer="",
        name=re.compile(rb"call:([\w.-]+)\{"),
        enforce=enforcer(lambda schema, _: GemmaRules(schema, quote).arguments()),
        fallback=lambda _: any_object,
        tokens=tokens,
    )
