"""Turns a JSON schema into the body of a Lark rule.

llguidance's `%json` does most of it, but it fixes the order of keys, reads every number as a float, and gets
some ranges wrong: it refuses 0.7 within [0.25, 0.75]. Where that matters, the numbers and the arrays and
objects around them get explicit rules. Their other values are still left to `%json`.
"""

import json
from fractions import Fraction
from typing import Any

from chiasm_gateway.structured.dialects import BOUNDS, Json, type_names
from chiasm_gateway.structured.flatten import Option, Unenforceable, constants, named_keys, type_of, types
from chiasm_gateway.structured.numbers import limits, number_terminal
from chiasm_gateway.structured.rules import EMPTY, JsonLikeRules, excluding
from chiasm_gateway.structured.schemas import rewrite, subschemas, without

EXACT_INTEGERS = 10**15  # llguidance's numbers are exact up to here
APPROXIMATE = "x-approximate"  # marks a schema whose numbers are left to llguidance regardless
STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'
KEY_KEYWORDS = {"patternProperties", "minProperties", "maxProperties"}  # only `%json` enforces these


def has_inexact_number(value: Any, floats: bool) -> bool:
    """Whether a JSON value holds a very large number or, with `floats`, any float."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(has_inexact_number(item, floats) for item in items)
    is_large = isinstance(value, int | float) and abs(value) > EXACT_INTEGERS
    return is_large or (floats and type(value) is float)


def needs_exact_numbers(schema: Json) -> bool:
    if APPROXIMATE in schema:
        return False
    given = [schema[key] for key in BOUNDS if key in schema]
    if has_inexact_number([schema.get("enum"), schema.get("const")], True) or has_inexact_number(
        given, False
    ):
        return True
    is_exclusive = "exclusiveMinimum" in schema or "exclusiveMaximum" in schema
    return "number" in type_names(schema) and (is_exclusive or any(bound % 1 for bound in given))


def approximated(schema: Json) -> Json:
    """Drops the numbers that `%json` cannot represent, so that it can take the schema."""
    if not needs_exact_numbers(schema):
        return schema
    large = [key for key in (*BOUNDS, "enum", "const") if has_inexact_number(schema.get(key), floats=False)]
    return without(schema, *large) | {APPROXIMATE: True}


def needs_rules(schema: Json, any_order: bool) -> bool:
    """Whether `%json` falls short anywhere in the schema."""
    parts = subschemas(schema)
    keys = {key for part in parts for key in named_keys([part])} if any_order else ()
    is_open = any(part.get("additionalProperties", False) is not False for part in parts)
    return len(keys) + is_open > 1 or any(map(needs_exact_numbers, parts))


class JsonRules(JsonLikeRules):
    def __init__(self, schema: Json, any_order: bool) -> None:
        super().__init__(schema)
        self.guidance = schema["x-guidance"]
        self.unordered = any_order

    def body(self) -> str:
        # The top level always gets explicit rules, since a %json there would allow leading whitespace.
        options = filter(types, self.flattener.options(self.root))
        if not (forms := [form for option in options for form in self._explicit(option) if form]):
            raise Unenforceable("no JSON can meet it")
        lines = [f"start: {' | '.join(forms)}", *(f"{name}: {body}" for name, body in self.rules.items())]
        if space := self.guidance.get("whitespace_pattern"):  # it must equal %json's for the two to mix
            lines += ['%llguidance {"ignore_once": true}', f"%ignore /{space}/"]
        return "\n".join(["%lark {", *lines, "}"])

    def forms(self, option: Option) -> list[str | None]:
        if not types(option):
            return []
        schema = self._standalone(option)
        return self._explicit(option) if needs_rules(schema, self.unordered) else [self._delegated(schema)]

    def key(self, key: str) -> str:
        return f'{self.scalar(key)} ":"'

    def other_key(self, keys: list[str]) -> str:
        return f'{self.add("KEY", excluding(STRING, [*map(self.scalar, keys)]))} ":"'

    def scalar(self, value: Any) -> str:
        if isinstance(value, float) and value.is_integer():
            return f'("{value!r}" | "{int(value)}")'
        return json.dumps(json.dumps(value, ensure_ascii=False))

    def _standalone(self, option: Option) -> Json:
        return self.flattener.standalone({"allOf": [True, *option]})

    def _delegated(self, schema: Json) -> str:
        return self.add("json", f"%json {json.dumps(schema | {'x-guidance': self.guidance})}")

    def _explicit(self, option: Option) -> list[str | None]:
        allowed, listed = types(option), constants(option)
        if listed is not None:
            return [self.literal(v) for v in listed if type_of(v) in allowed and is_in_range(v, option)]
        keywords = {key for part in option for key in part}
        forms: list[str | None] = []
        if "integer" in allowed and "multipleOf" not in keywords:
            integer = "number" not in allowed
            if terminal := number_terminal(*limits(option, integer), integer):
                forms.append(self.add("NUMBER", terminal))
            allowed -= {"integer", "number"}
        if "array" in allowed:
            forms.append(self.array(option))
            allowed.remove("array")
        if "object" in allowed and not keywords & KEY_KEYWORDS:
            forms.append(self.unordered_object(option) if self.unordered else self._ordered_object(option))
            allowed.remove("object")
        if allowed:
            rest = rewrite(self._standalone(option), approximated)
            forms.append(self._delegated(rest | {"type": sorted(allowed)}))
        return forms

    def _ordered_object(self, option: Option) -> str | None:
        """The named keys in the schema's order and then any others, as in `%json`."""
        keys, required = named_keys(option), {key for part in option for key in part.get("required", [])}
        first = later = EMPTY  # the remaining members, if none has been written yet and if one has
        if other := self.other_member(keys, option):
            first, later = f'({other} ("," {other})*)?', f'("," {other})*'
        for key in reversed(keys):
            member = self.member(key, option)
            if member and key in required:
                first, later = f"{member} {later}", f'"," {member} {later}'
            elif member:
                first, later = f"{member} {later} | {first}", f'("," {member})? {later}'
            elif key in required:
                return None
            first, later = self.add("members", first), self.add("members", later)
        return f'"{{" {first} "}}"'


def is_in_range(value: Any, option: Option) -> bool:
    if type(value) not in (int, float):
        return True
    least, most = limits(option, integer=False)
    exact = Fraction(repr(value))
    return (least is None or least <= exact) and (most is None or exact <= most)


def json_body(schema: Json, any_order: bool = False) -> str:
    """Takes a schema from `enforceable_part`. With `any_order`, objects' keys may come in any order."""
    if needs_rules(schema, any_order):
        try:
            return JsonRules(schema, any_order).body()
        except (Unenforceable, RecursionError):
            schema = rewrite(schema, approximated)
    return f"%json {json.dumps(schema)}"
