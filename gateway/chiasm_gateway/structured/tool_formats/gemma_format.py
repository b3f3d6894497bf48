"""Gemma 4's calls: call:NAME{…}, like JSON but with bare keys, and strings between two special tokens."""

import json
import re
from collections.abc import Mapping
from typing import Any

from chiasm_gateway.structured.flat import (
    Flattener,
    Option,
    array_body,
    bounds,
    constants,
    keys_of,
    patterns_of,
    remembered,
    schema_of,
    type_of,
    types,
    without_notes,
)
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.patterns import regex
from chiasm_gateway.structured.tool_formats.format import Arguments, ToolFormat, Unenforceable, rule_name
from chiasm_gateway.structured.tool_formats.gemma_parser import GemmaParser

OPENER, CLOSER, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
NAME = re.compile(rb"call:([\w.-]+)\{")
KEY = r"[^:}][^:]*"  # that can be read back
MOST_KEYS = 64  # llguidance remembers which keys have come in the bits of one integer
NOTHING = '""'


class Values:
    """Builds one tool's rules. A method returns a rule's body or name, or None if no value is allowed."""

    def __init__(self, schema: str, quote: int) -> None:
        self.root = json.loads(schema)
        self.root.pop("x-guidance", None)
        self.flat = Flattener(self.root, len(schema))
        self.quote = f"<[{quote}]>"
        self.salt = rule_name("tool", schema)  # a $ref means something else in another tool
        self.rules: dict[str, str] = {}
        self.known: dict[str, str | None] = {}  # by schema

    def arguments(self) -> Arguments:
        if not (start := self._value(self.root)):
            raise Unenforceable("no call can meet it")
        return Arguments(start, self.rules, GemmaParser)

    def _value(self, schema: Any) -> str | None:
        text = json.dumps(without_notes(schema))
        self.flat.spend(len(text))
        if text not in self.known:
            name = self.known[text] = rule_name("value", self.salt + text)  # first, since it may hold itself
            bodies = [body for option in self.flat.options(schema) for body in self._forms(option) if body]
            if bodies:
                self._add(name, " | ".join(dict.fromkeys(bodies)))
            else:
                self.known[text] = None
        return self.known[text]

    def _forms(self, option: Option) -> list[str | None]:
        """One for each type that the option allows."""
        allowed, listed = types(option), constants(option)
        forms: list[str | None] = []
        if "string" in allowed:
            forms.append(self._string(option, listed))
        if numbers := sorted(allowed & {"integer", "number"}):
            schema = self.flat.standalone({"allOf": [*option, {"type": numbers}]})
            body = json_body(schema | {"x-guidance": {"whitespace_flexible": False}})
            forms.append(self._add(rule_name("number", body), body))
        if listed is None:
            forms += [array_body(option, self._value)] if "array" in allowed else []
            forms += [self._object(option)] if "object" in allowed else []
        literals = [None, True, False] if listed is None else listed
        kinds = allowed - {"string", "integer", "number"}
        return forms + [self._literal(value) for value in literals if type_of(value) in kinds]

    def _string(self, option: Option, listed: list[Any] | None) -> str | None:
        least, most = bounds(option, "Length")
        if most is not None and least > most:
            return None
        terms = [regex(pattern) for pattern in patterns_of(option)]
        if least or most is not None or not terms:
            terms.append(regex(f"(?s:.){{{least},{'' if most is None else most}}}"))
        if listed is not None:
            terms.append(f"({' | '.join(json.dumps(word) for word in listed if isinstance(word, str))})")
        body = " & ".join(terms)
        return f"{self.quote} {self._add(rule_name('STRING', body), body)} {self.quote}"

    def _object(self, option: Option) -> str | None:
        """Keys come in any order, each at most once, and the required ones surely."""
        keys, required, is_open = keys_of(option)
        members = []
        for key in keys:
            if value := self._value(schema_of(key, option)):
                members.append(f"{written_key(key)} {value}")
            elif key in required:
                return None
        if len(members) > MOST_KEYS:
            raise Unenforceable(f"this model's call syntax cannot hold an object of over {MOST_KEYS} keys")
        other = self._other_member(keys, option) if is_open else None
        rest = rule_name("members", f"{len(required)} {members} {other}")
        firsts = [f"{member} {rest}::{hex(1 << n)}" for n, member in enumerate(members)]
        steps = [f'"," {member} {rest}::set_bit({n}) %if bit_clear({n})' for n, member in enumerate(members)]
        if other:
            firsts.append(f"{other} {rest}::0")
            steps.append(f'"," {other} {rest}::_')
        if not members:
            return f'"{{" ({other} ("," {other})*)? "}}"' if other else '"{" "}"'
        end = f"{NOTHING} %if is_ones([0:{len(required)}])" if required else NOTHING
        self._add(f"{rest}::_", "\n  | ".join([*steps, end]))
        return f'"{{" ({" | ".join(firsts)}){"" if required else "?"} "}}"'

    def _other_member(self, keys: list[str], option: Option) -> str | None:
        if not (value := self._value(schema_of(None, option))):
            return None
        unnamed = f" & ~({' | '.join(map(json.dumps, keys))})" if keys else ""
        body = f'({regex(KEY)}{unnamed}) ":"'
        return f"{self._add(rule_name('KEY', body), body)} {value}"

    def _literal(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.quote} {json.dumps(value) if value else ''} {self.quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._literal, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{written_key(key)} {self._literal(item)}" for key, item in value.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return json.dumps(json.dumps(value))

    def _add(self, name: str, body: str) -> str:
        if name not in self.rules:
            self.flat.spend(len(body) // 4)
            self.rules[name] = body
        return name


def written_key(key: str) -> str:
    if not re.fullmatch(KEY, key):
        raise Unenforceable(f"this model's call syntax cannot write the key {key[:100]!r}")
    return json.dumps(f"{key}:")


def gemma_format(added: Mapping[str, int], example: str) -> ToolFormat:
    opener, closer, quote = added[OPENER], added[CLOSER], added[QUOTE]
    any_object = Values('{"type": "object"}', quote).arguments()
    return ToolFormat(
        opener=f"<[{opener}]>",
        head=lambda name: json.dumps(f"call:{name}"),
        tail=f"<[{closer}]>",
        between=f"<[{opener}]>",
        closer="",
        name=NAME,
        held_to=remembered(lambda schema: Values(schema, quote).arguments()),
        guided_by=lambda _: any_object,
        tokens=(opener, closer, quote),
    )
