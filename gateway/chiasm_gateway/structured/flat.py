"""A schema taken apart, for a syntax that writes each parameter on its own and not as JSON."""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from chiasm_gateway.structured.dialects import MALFORMED, TYPES, Json
from chiasm_gateway.structured.patterns import FORMATS, searched
from chiasm_gateway.structured.schemas import COMBINING, rewrite
from chiasm_gateway.structured.tool_formats.format import Arguments, Unenforceable

Option = list[Json]  # schemas that all hold, none of which has a $ref or a union at its top

TYPE_OF = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
NOTES = {"$schema", "$id", "$defs", "definitions", "title", "description", "default", "examples"}
GROWTH, ALLOWANCE = 8, 2**15  # a schema may become so many times its size, and so many characters more
VISIT = 8  # what looking at a schema costs, in characters
KEPT, KEPT_SIZE = 1024, 8192  # how many schemas' rules are kept, and the largest of them
UNHELD = ("patternProperties", "minProperties", "maxProperties", "const", "enum")


def without_notes(schema: Any) -> Any:
    return rewrite(schema, lambda part: {key: value for key, value in part.items() if key not in NOTES})


def type_of(value: Any) -> str:
    return TYPE_OF.get(type(value), "null")


def constants(option: Option) -> list[Any] | None:
    """The values that `enum` and `const` leave, or None if there is neither."""
    lists = [part["enum"] for part in option if "enum" in part]
    lists += [[part["const"]] for part in option if "const" in part]
    if not lists:
        return None
    others = [set(map(repr, values)) for values in lists[1:]]  # to Python, 1 equals True
    return [value for value in lists[0] if all(repr(value) in values for values in others)]


def types(option: Option) -> set[str]:
    allowed = set(TYPES)
    for part in option:
        named = part.get("type", TYPES)
        named = {named} if isinstance(named, str) else set(named)
        allowed &= named | ({"integer"} if "number" in named else set())
    if (values := constants(option)) is not None:
        allowed &= set(map(type_of, values))
    return allowed


def bounds(option: Option, what: str) -> tuple[int, int | None]:
    """The least and the most Length or Items."""
    least = max((int(part.get(f"min{what}", 0)) for part in option), default=0)
    return least, min((int(part[f"max{what}"]) for part in option if f"max{what}" in part), default=None)


def patterns_of(option: Option) -> list[str]:
    """Those that a whole string must match."""
    patterns = [searched(part["pattern"]) for part in option if "pattern" in part]
    return patterns + [FORMATS[part["format"]] for part in option if part.get("format") in FORMATS]


def named(option: Option) -> list[str]:
    keys = [key for keyword in ("properties", "required") for part in option for key in part.get(keyword, [])]
    return list(dict.fromkeys(keys))


def schema_of(key: str | None, option: Option) -> Any:
    return {"allOf": [p.get("properties", {}).get(key, p.get("additionalProperties", True)) for p in option]}


def keys_of(option: Option) -> tuple[list[str], set[str], bool]:
    """An object's named keys, required ones first; the required ones; and whether it takes others."""
    if unheld := [keyword for keyword in UNHELD if any(keyword in part for part in option)]:
        raise Unenforceable(f"this model's call syntax cannot hold parameters to {unheld[0]}")
    required = {key for part in option for key in part.get("required", [])}
    keys = sorted(named(option), key=lambda key: key not in required)
    is_open = not keys or any(part.get("additionalProperties", False) is not False for part in option)
    return keys, required, is_open


def array_body(option: Option, rule_for: Callable[[Any], str | None]) -> str | None:
    """In Lark, or None if no array meets the option. `rule_for` gives a schema's rule, if it has one."""

    def item(index: int) -> str | None:
        schemas = [[*part.get("prefixItems", [])[index:], part.get("items", True)][0] for part in option]
        return rule_for({"allOf": schemas})

    least, most = bounds(option, "Items")
    leading = max((len(part.get("prefixItems", [])) for part in option), default=0)
    items = [item(index) for index in range(max(leading, 1) + 1)]  # the last stands for all the rest
    if None in items:
        most = items.index(None) if most is None else min(most, items.index(None))
    if most is not None and least > most:
        return None
    *firsts, rest = items
    body = ""
    if most is None or most > len(firsts):
        more = "" if most is None else most - len(firsts)
        body = f'("," {rest}){{{max(0, least - len(firsts))},{more}}}'
    for index, first in reversed(list(enumerate(firsts[:most]))):
        comma = '"," ' if index else ""
        body = f"({comma}{first} {body}){'' if index < least else '?'}"
    return f'"[" {body} "]"'


def remembered(build: Callable[[str], Arguments]) -> Callable[[str], Arguments]:
    """`build`, for schemas that may be malformed, and that agents send again each turn."""

    def checked(schema: str) -> Arguments:
        try:
            return build(schema)
        except MALFORMED as error:
            raise Unenforceable("this model's call syntax cannot follow its $refs and unions") from error

    recall = lru_cache(KEPT)(checked)
    return lambda schema: recall(schema) if len(schema) <= KEPT_SIZE else checked(schema)


def weight(option: Option) -> int:
    """The work of reading it: its keywords, and their names and constants."""
    return sum(
        len(value) if isinstance(value, list | dict) else 1 for part in option for value in part.values()
    )


class Flattener:
    """Follows one schema's references. These can multiply its size, so all work draws on a budget."""

    def __init__(self, root: Json, size: int) -> None:
        self.root = root
        self.budget = GROWTH * size + ALLOWANCE

    def spend(self, characters: int) -> None:
        self.budget -= characters
        if self.budget < 0:
            raise Unenforceable("its $refs and unions make it too large for this model's call syntax")

    def options(self, schema: Any) -> list[Option]:
        """A value meets the schema if it meets any one of these."""
        self.spend(VISIT)
        if isinstance(schema, bool):
            return [[]] if schema else []
        own = {key: value for key, value in schema.items() if key not in COMBINING and key not in NOTES}
        factors = [[[own] if own else []], *map(self.options, schema.get("allOf", []))]
        if "$ref" in schema:
            factors.append(self.options(self._target(schema["$ref"])))
        for union in (schema[key] for key in ("anyOf", "oneOf") if key in schema):
            factors.append([option for part in union for option in self.options(part)])
        longest = sum(max(map(weight, factor), default=0) for factor in factors)
        self.spend(math.prod(map(len, factors)) * (longest + len(factors)))
        return [[part for option in choice for part in option] for choice in itertools.product(*factors)]

    def standalone(self, schema: Json) -> Json:
        """The schema with its own copies of the definitions that it uses, and of no others."""
        names: dict[str, str] = {}
        waiting: list[str] = []

        def rename(part: Json) -> Json:
            self.spend(VISIT)
            if (reference := part.get("$ref")) is None:
                return part
            if reference not in names:
                names[reference] = f"d{len(names)}"
                waiting.append(reference)
            return part | {"$ref": f"#/$defs/{names[reference]}"}

        renamed: Json = rewrite(without_notes(schema), rename)
        definitions = {}
        while waiting:
            reference = waiting.pop()
            definitions[names[reference]] = rewrite(without_notes(self._target(reference)), rename)
        return renamed | {"$defs": definitions}

    def _target(self, reference: str) -> Any:
        return resolve_pointer(self.root, reference)


def resolve_pointer(root: Json, reference: str) -> Any:
    document, *steps = unquote(reference).split("/")
    if document != "#":
        raise LookupError(reference)
    target: Any = root
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target
