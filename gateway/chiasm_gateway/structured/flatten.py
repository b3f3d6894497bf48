"""Flattens a schema's references and unions into a list of options, for grammars that are built by hand."""

import itertools
import json
import math
from typing import Any
from urllib.parse import unquote

from chiasm_gateway.structured.dialects import TYPES, Json
from chiasm_gateway.structured.patterns import FORMATS, searched
from chiasm_gateway.structured.schemas import COMBINING, rewrite, without

Option = list[Json]  # schemas that a value must all meet; none has a $ref or a union at its top level

TYPE_OF = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
ANNOTATIONS = {"$schema", "$id", "$defs", "definitions", "title", "description", "default", "examples"}
GROWTH, ALLOWANCE = 8, 2**15  # flattening may cost this many times a schema's size, plus this much
VISIT = 8  # the cost of visiting a subschema, in characters
UNSUPPORTED = ("patternProperties", "minProperties", "maxProperties", "const", "enum")


class Unenforceable(Exception):
    """No grammar can be built for this schema. The message says why."""


def without_annotations(schema: Any) -> Any:
    return rewrite(schema, lambda part: without(part, *ANNOTATIONS))


def type_of(value: Any) -> str:
    return TYPE_OF.get(type(value), "null")


def constants(option: Option) -> list[Any] | None:
    """The values that `enum` and `const` allow, or None if there is neither."""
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
    """The minimum and the maximum of `what`, which is "Length" or "Items"."""
    least = max((int(part.get(f"min{what}", 0)) for part in option), default=0)
    return least, min((int(part[f"max{what}"]) for part in option if f"max{what}" in part), default=None)


def patterns_of(option: Option) -> list[str]:
    """The regular expressions that a whole string must match."""
    patterns = [searched(part["pattern"]) for part in option if "pattern" in part]
    return patterns + [FORMATS[part["format"]] for part in option if part.get("format") in FORMATS]


def named_keys(option: Option) -> list[str]:
    keys = [key for keyword in ("properties", "required") for part in option for key in part.get(keyword, [])]
    return list(dict.fromkeys(keys))


def schema_of(key: str | None, option: Option) -> Any:
    """The schema of an object's key, or with None that of the keys it does not name."""
    return {"allOf": [p.get("properties", {}).get(key, p.get("additionalProperties", True)) for p in option]}


def keys_of(option: Option) -> tuple[list[str], set[str], bool]:
    """An object's named keys, required ones first; the required ones; and whether it takes others."""
    if unsupported := [keyword for keyword in UNSUPPORTED if any(keyword in part for part in option)]:
        raise Unenforceable(f"this model's tool-call format cannot enforce {unsupported[0]}")
    required = {key for part in option for key in part.get("required", [])}
    keys = sorted(named_keys(option), key=lambda key: key not in required)
    is_open = not keys or any(part.get("additionalProperties", False) is not False for part in option)
    return keys, required, is_open


def weight(option: Option) -> int:
    """The cost of reading an option: the number of its keywords, property names and constants."""
    return sum(
        len(value) if isinstance(value, list | dict) else 1 for part in option for value in part.values()
    )


class Flattener:
    """Follows one schema's references. These can multiply its size, so all work is charged to a budget."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self.budget = GROWTH * len(json.dumps(root)) + ALLOWANCE

    def charge(self, characters: int) -> None:
        self.budget -= characters
        if self.budget < 0:
            raise Unenforceable("its $refs and unions make it too large for this model's tool-call format")

    def options(self, schema: Any) -> list[Option]:
        """The schema's options. A value meets the schema if it meets any one of them."""
        self.charge(VISIT)
        if isinstance(schema, bool):
            return [[]] if schema else []
        own = without(schema, *COMBINING, *ANNOTATIONS)
        factors = [[[own] if own else []], *map(self.options, schema.get("allOf", []))]
        if "$ref" in schema:
            factors.append(self.options(resolve_pointer(self.root, schema["$ref"])))
        for union in (schema[key] for key in ("anyOf", "oneOf") if key in schema):
            factors.append([option for part in union for option in self.options(part)])
        longest = sum(max(map(weight, factor), default=0) for factor in factors)
        self.charge(math.prod(map(len, factors)) * (longest + len(factors)))
        return [[part for option in choice for part in option] for choice in itertools.product(*factors)]

    def standalone(self, schema: Json) -> Json:
        """Copies into the schema exactly the definitions that it uses."""
        names: dict[str, str] = {}
        waiting: list[str] = []

        def rename(part: Json) -> Json:
            self.charge(VISIT)
            if (reference := part.get("$ref")) is None:
                return part
            if reference not in names:
                names[reference] = f"d{len(names)}"
                waiting.append(reference)
            return part | {"$ref": f"#/$defs/{names[reference]}"}

        renamed: Json = rewrite(without_annotations(schema), rename)
        definitions = {}
        while waiting:
            reference = waiting.pop()
            definitions[names[reference]] = rewrite(
                without_annotations(resolve_pointer(self.root, reference)), rename
            )
        return renamed | {"$defs": definitions}


def resolve_pointer(root: Json, reference: str) -> Any:
    document, *steps = unquote(reference).split("/")
    if document != "#":
        raise LookupError(reference)
    target: Any = root
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target
