"""A schema → the body of a Lark rule for its JSON.

That is mostly llguidance's `%json`. But it reads every number as a float, and its ranges are wrong at bounds
that are exclusive, fractional or large. So such numbers, and the arrays and objects that lead to them, are
written out here, and everything beside them is still left to `%json`.
"""

import json
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from chiasm_gateway.structured.dialects import BOUNDS, Json, type_names
from chiasm_gateway.structured.flat import (
    Flattener,
    Option,
    array_body,
    constants,
    named,
    schema_of,
    type_of,
    types,
)
from chiasm_gateway.structured.numbers import limits, number_terminal
from chiasm_gateway.structured.schemas import rewrite
from chiasm_gateway.structured.tool_formats.format import Unenforceable, rule_name

EXACT_INTEGERS = 10**15  # llguidance is right up to here
APPROXIMATE = "x-approximate"  # marks a schema whose numbers are left to llguidance all the same
STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'
NOTHING = '""'
NOT_WRITTEN = {"patternProperties", "minProperties", "maxProperties"}


def holds_number(value: Any, floats: bool) -> bool:
    """A large one, or with `floats` any that is written as a float."""
    if isinstance(value, list | dict):
        return any(holds_number(x, floats) for x in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and (
        abs(value) > EXACT_INTEGERS or (floats and type(value) is float)
    )


def needs_care(schema: Json) -> bool:
    if APPROXIMATE in schema:
        return False
    given = [schema[key] for key in BOUNDS if key in schema]
    if holds_number([schema.get("enum"), schema.get("const")], floats=True) or holds_number(given, False):
        return True
    is_open = "exclusiveMinimum" in schema or "exclusiveMaximum" in schema
    return "number" in type_names(schema) and (is_open or any(bound % 1 for bound in given))


def approximated(schema: Json) -> Json:
    """What llguidance can hold of it."""
    if not needs_care(schema):
        return schema
    large = [key for key in (*BOUNDS, "enum", "const") if holds_number(schema.get(key), floats=False)]
    return {key: value for key, value in schema.items() if key not in large} | {APPROXIMATE: True}


class Values:
    """Builds one schema's rules. A method returns a rule's body or name, or None if no value is allowed."""

    def __init__(self, root: Json) -> None:
        self.options = root["x-guidance"]
        self.root = {key: value for key, value in root.items() if key != "x-guidance"}
        self.flat = Flattener(self.root, len(json.dumps(root)))
        self.rules: dict[str, str] = {}
        self.known: dict[str, str | None] = {}  # by schema

    def body(self) -> str:
        # The top is always written out, since a %json there would let white space come first.
        if not (forms := self._alternatives(self.root, self._written)):
            raise Unenforceable("no JSON can meet it")
        lines = [f"start: {' | '.join(forms)}", *(f"{name}: {body}" for name, body in self.rules.items())]
        if space := self.options.get("whitespace_pattern"):  # as in %json, or the two would not mix
            lines += ['%llguidance {"ignore_once": true}', f"%ignore /{space}/"]
        return "\n".join(["%lark {", *lines, "}"])

    def _value(self, schema: Any) -> str | None:
        text = json.dumps(schema)
        self.flat.spend(len(text) // 4)
        if text not in self.known:
            name = self.known[text] = f"value_{len(self.known)}"  # first, since it may hold itself
            if forms := self._alternatives(schema, self._forms):
                self.rules[name] = " | ".join(forms)
            else:
                self.known[text] = None
        return self.known[text]

    def _alternatives(self, schema: Any, forms_of: Callable[[Option], list[str | None]]) -> list[str]:
        options = filter(types, self.flat.options(schema))
        return [form for option in options for form in forms_of(option) if form]

    def _forms(self, option: Option) -> list[str | None]:
        whole = self._whole(option)
        return self._written(option) if has_care(whole) else [self._left(whole)]

    def _whole(self, option: Option) -> Json:
        return self.flat.standalone({"allOf": [True, *option]})

    def _written(self, option: Option) -> list[str | None]:
        allowed, listed = types(option), constants(option)
        if listed is not None:
            return [
                literal(value) for value in listed if type_of(value) in allowed and is_within(value, option)
            ]
        keywords = {key for part in option for key in part}
        forms, written = [], set()
        if "integer" in allowed and "multipleOf" not in keywords:
            forms.append(self._number(option, integer="number" not in allowed))
            written |= {"integer", "number"}
        if "array" in allowed:
            forms.append(array_body(option, self._value))
            written.add("array")
        if "object" in allowed and not keywords & NOT_WRITTEN:
            forms.append(self._object(option))
            written.add("object")
        if rest := sorted(allowed - written):
            forms.append(self._left(rewrite(self._whole(option), approximated) | {"type": rest}))
        return forms

    def _left(self, schema: Json) -> str:
        body = f"%json {json.dumps(schema | {'x-guidance': self.options})}"
        if (name := rule_name("json", body)) not in self.rules:
            self.flat.spend(len(body) // 4)
            self.rules[name] = body
        return name

    def _number(self, option: Option, integer: bool) -> str | None:
        body = number_terminal(*limits(option, integer), integer)
        return self._terminal(body) if body else None

    def _terminal(self, body: str) -> str:
        if (name := rule_name("T", body)) not in self.rules:
            self.flat.spend(len(body) // 8)
            self.rules[name] = body
        return name

    def _object(self, option: Option) -> str | None:
        """As `%json` has it: the named keys in their order, and then any others."""
        keys, required = named(option), {key for part in option for key in part.get("required", [])}
        first = later = ""  # the members from here on, where none has come yet and where one has
        if value := self._value(schema_of(None, option)):
            unnamed = f" & ~({' | '.join(map(literal, keys))})" if keys else ""
            other = f'{self._terminal(STRING + unnamed)} ":" {value}'
            first, later = f'({other} ("," {other})*)?', f'("," {other})*'
        for key in reversed(keys):
            if not (value := self._value(schema_of(key, option))):
                if key in required:
                    return None
                continue
            member = f'{literal(key)} ":" {value}'
            if key in required:
                first, later = f"{member} {later}", f'"," {member} {later}'
            else:
                first, later = f"{member} {later} | {first or NOTHING}", f'("," {member})? {later}'
            first, later = self._members(first), self._members(later)
        return f'"{{" {first} "}}"'

    def _members(self, body: str) -> str:
        self.rules[name := f"members_{len(self.rules)}"] = body
        return name


def is_within(value: Any, option: Option) -> bool:
    if type(value) not in (int, float):
        return True
    least, most = limits(option, integer=False)
    exact = Fraction(repr(value))
    return (least is None or least <= exact) and (most is None or exact <= most)


def literal(value: Any) -> str:
    if isinstance(value, list):
        return '"[" ' + ' "," '.join(map(literal, value)) + ' "]"'
    if isinstance(value, dict):
        members = (f'{literal(key)} ":" {literal(item)}' for key, item in value.items())
        return '"{" ' + ' "," '.join(members) + ' "}"'
    if isinstance(value, float) and value.is_integer():
        return f'("{value!r}" | "{int(value)}")'
    return json.dumps(json.dumps(value, ensure_ascii=False))


def has_care(schema: Json) -> bool:
    """Whether it or any schema within it needs care."""
    found = []

    def visit(part: Json) -> Json:
        found.append(needs_care(part))
        return part

    rewrite(schema, visit)
    return any(found)


def json_body(schema: Json) -> str:
    """`schema` is one that can be held, with its `x-guidance`."""
    if has_care(schema):
        try:
            return Values(schema).body()
        except (Unenforceable, RecursionError):
            schema = rewrite(schema, approximated)
    return f"%json {json.dumps(schema)}"
