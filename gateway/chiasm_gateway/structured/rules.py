"""The Lark rule builders that the JSON, Gemma and XML grammars share."""

import json
from abc import ABC, abstractmethod
from typing import Any

from chiasm_core.protocol.keys import digest
from chiasm_gateway.structured.dialects import Json
from chiasm_gateway.structured.flatten import (
    Flattener,
    Option,
    bounds,
    keys_of,
    schema_of,
    without_annotations,
)
from chiasm_gateway.structured.schemas import without

EMPTY = '""'
TRACKED_KEYS = 64  # llguidance records which keys have appeared in the bits of one integer


def rule_name(prefix: str, body: str) -> str:
    """Names a rule by its body, so equal rules are compiled once. An upper-case prefix makes a terminal."""
    name = f"{prefix}_{digest(['rule', body])[:16]}"
    return name.upper() if prefix.isupper() else name


def excluding(terminal: str, literals: list[str]) -> str:
    return f"({terminal} & ~({' | '.join(literals)}))" if literals else terminal


class RuleBuilder:
    """Builds one schema's rules. Methods return a Lark expression, or None if the schema allows no value."""

    def __init__(self, schema: Json) -> None:
        self.root = without(schema, "x-guidance")
        self.flattener = Flattener(self.root)
        self.rules: dict[str, str] = {}

    def add(self, prefix: str, body: str, attributes: str = "") -> str:
        name = rule_name(prefix, body)
        if name + attributes not in self.rules:
            self.flattener.charge(len(body) // 8)
            self.rules[name + attributes] = body
        return name

    def any_order(self, members: list[str], required: int, other: str | None, comma: str = "") -> str:
        """Members in any order, of which the first `required` must appear and `other` may repeat.

        Only the first 64 are tracked. Later required ones come last, and later optional ones may repeat.
        """
        if not members:
            return f"({other} ({comma} {other})*)?" if other else EMPTY
        rest = rule_name("members", f"{required} {members} {other} {comma}")
        firsts, steps = [], []
        for n, member in enumerate([*members, *filter(None, [other])]):
            if n < min(len(members), TRACKED_KEYS):
                firsts.append(f"{member} {rest}::{hex(1 << n)}")
                steps.append(f"{comma} {member} {rest}::set_bit({n}) %if bit_clear({n})")
            elif n >= required:
                firsts.append(f"{member} {rest}::0")
                steps.append(f"{comma} {member} {rest}::_")
        end = " ".join(f"{comma} {member}" for member in members[TRACKED_KEYS:required]) or EMPTY
        steps.append(f"{end} %if is_ones([0:{min(required, TRACKED_KEYS)}])" if required else end)
        self.rules[f"{rest}::_"] = "\n  | ".join(steps)
        self.flattener.charge(len(self.rules[f"{rest}::_"]) // 8)
        return f"({' | '.join(firsts)}){'' if required else '?'}" if comma else f"{rest}::0"


class JsonLikeRules(RuleBuilder, ABC):
    """Rules for JSON's arrays and objects. A subclass says how keys and scalars are written."""

    comma = '","'

    def __init__(self, schema: Json) -> None:
        super().__init__(schema)
        self.salt = rule_name("schema", json.dumps(schema))  # a $ref means something else in another schema
        self.names: dict[str, str | None] = {}  # of the rules, by schema

    @abstractmethod
    def forms(self, option: Option) -> list[str | None]:
        """The alternative ways to write a value that meets the option."""

    @abstractmethod
    def key(self, key: str) -> str:
        """A key with its colon."""

    @abstractmethod
    def other_key(self, keys: list[str]) -> str:
        """Any key but these, with its colon."""

    @abstractmethod
    def scalar(self, value: Any) -> str: ...

    def value(self, schema: Any) -> str | None:
        text = json.dumps(without_annotations(schema))
        self.flattener.charge(len(text) // 4)
        if text not in self.names:
            name = self.names[text] = rule_name("value", self.salt + text)  # first, for recursive schemas
            if forms := [form for one in self.flattener.options(schema) for form in self.forms(one) if form]:
                self.rules[name] = " | ".join(dict.fromkeys(forms))
            else:
                self.names[text] = None
        return self.names[text]

    def literal(self, value: Any) -> str:
        comma = f" {self.comma} "
        if isinstance(value, list):
            return f'"[" {comma.join(map(self.literal, value))} "]"'
        if isinstance(value, dict):
            members = (f"{self.key(key)} {self.literal(item)}" for key, item in value.items())
            return f'"{{" {comma.join(members)} "}}"'
        return self.scalar(value)

    def array(self, option: Option) -> str | None:
        def item(index: int) -> str | None:
            schemas = [[*part.get("prefixItems", [])[index:], part.get("items", True)][0] for part in option]
            return self.value({"allOf": schemas})

        least, most = bounds(option, "Items")
        leading = max((len(part.get("prefixItems", [])) for part in option), default=0)
        items = [item(index) for index in range(max(leading, 1) + 1)]  # the last stands for all later items
        if None in items:
            most = items.index(None) if most is None else min(most, items.index(None))
        if most is not None and least > most:
            return None
        *firsts, rest = items
        body = ""
        if most is None or most > len(firsts):
            more = "" if most is None else most - len(firsts)
            body = f"({self.comma} {rest}){{{max(0, least - len(firsts))},{more}}}"
        for index, first in reversed(list(enumerate(firsts[:most]))):
            body = f"({self.comma if index else ''} {first} {body}){'' if index < least else '?'}"
        return f'"[" {body} "]"'

    def unordered_object(self, option: Option) -> str | None:
        keys, required, is_open = keys_of(option)
        members = {key: member for key in keys if (member := self.member(key, option))}
        if not required <= set(members):
            return None
        other = self.other_member(keys, option) if is_open else None
        return f'"{{" {self.any_order([*members.values()], len(required), other, self.comma)} "}}"'

    def member(self, key: str, option: Option) -> str | None:
        value = self.value(schema_of(key, option))
        return value and f"{self.key(key)} {value}"

    def other_member(self, keys: list[str], option: Option) -> str | None:
        value = self.value(schema_of(None, option))
        return value and f"{self.other_key(keys)} {value}"
