"""Normalises a JSON schema of any draft to draft 2020-12, with only the keywords that restrict a value.

Every `$ref` of the result leads into its own `$defs`, so nothing that reads it has anything to fetch.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import regex
from jsonschema_specifications import REGISTRY as METASCHEMAS
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from chiasm_gateway.structured.pattern_syntax import portable
from chiasm_gateway.structured.patterns import FORMATS, looks_around

if TYPE_CHECKING:
    from referencing._core import Resolver

Json = dict[str, Any]

TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties")]
ONE_SCHEMA = {"items", "contains", "unevaluatedItems", "not", "if", "then", "else"} | {
    "additionalProperties",
    "propertyNames",
    "unevaluatedProperties",
}
LISTS = {"prefixItems", "allOf", "anyOf", "oneOf"}
MAPS = {"properties", "patternProperties", "dependentSchemas"}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
IN_PLACE = {*REFERENCES, "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
APPLY_ONLY_TO = {
    ("string",): {"minLength", "maxLength", "pattern", "format"},
    ("integer", "number"): {*BOUNDS, "multipleOf"},
    ("array",): {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    ("object",): {*MAPS, "required", "additionalProperties", "minProperties", "maxProperties"},
}
# What reading a schema raises if a keyword's value is not of its type, or a $ref leads to itself.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


class BadSchema(Exception):
    """The schema is invalid. The message says what to change."""


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def type_names(schema: Json) -> Any:
    named = schema.get("type", [*TYPES])
    return [named] if isinstance(named, str) else named


# Each keyword that holds no schema: what its value must be, in words and as a test.
VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(BOUNDS, ("a number", is_number)),
    **dict.fromkeys(COUNTS, ("a count", lambda value: is_number(value) and value >= 0 and value % 1 == 0)),
    "multipleOf": ("a number above 0", lambda value: is_number(value) and value > 0),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "pattern": ("a string", lambda value: isinstance(value, str)),
    "required": ("a list of names", is_names),
    "dependentRequired": (
        "an object of lists of names",
        lambda value: isinstance(value, dict) and all(map(is_names, value.values())),
    ),
}


def upgraded(schema: Json) -> Json:
    """Rewrites the keywords of earlier drafts as draft 2020-12 spells them."""
    schema = {key: value for key, value in schema.items() if value is not None or key == "const"}
    for bound in ("Minimum", "Maximum"):
        flag = f"exclusive{bound}"
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound.lower() in schema:
            schema[flag] = schema.pop(bound.lower())
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    if isinstance(needs := schema.get("dependencies"), dict):
        for name, need in needs.items():
            keyword = "dependentRequired" if isinstance(need, list | str) else "dependentSchemas"
            schema[keyword] = schema.get(keyword, {}) | {name: [need] if isinstance(need, str) else need}
    if isinstance(schema.get("required"), bool):  # draft 3's flag, which the parent object reads
        del schema["required"]
    if isinstance(named := schema.get("properties"), dict):
        marked = [
            key for key, part in named.items() if isinstance(part, dict) and part.get("required") is True
        ]
        schema |= {"required": marked} if marked and "required" not in schema else {}
    if "unevaluatedProperties" in schema and not IN_PLACE & set(schema):
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    return schema


def restricting(schema: Json, path: str) -> Json:
    """Drops the keywords that do not restrict a value of the schema's type."""
    if not (is_names(names := type_names(schema)) and TYPES.issuperset(names)):
        raise BadSchema(f"{path}/type must be among {', '.join(sorted(TYPES))}")
    idle = {key for kinds, keys in APPLY_ONLY_TO.items() if not set(kinds) & set(names) for key in keys}
    if schema.get("uniqueItems") is False:
        idle.add("uniqueItems")
    if not (isinstance(form := schema.get("format"), str) and form in FORMATS):
        idle.add("format")  # the standard makes an unknown format an annotation
    elif looks_around(str(schema.get("pattern"))):
        idle.add("pattern")  # zod repeats the format as a pattern
    return {key: value for key, value in schema.items() if key not in idle}


def checked_pattern(pattern: str, path: str) -> str:
    try:
        regex.compile(pattern := portable(pattern))
    except regex.error as error:
        raise BadSchema(f"{path} is not a regular expression: {error.msg}") from None
    return pattern


class Normaliser:
    """Normalises one schema and everything that it refers to."""

    def __init__(self, root: Json) -> None:
        self.draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
        registry = METASCHEMAS.with_resource("", self.draft.create_resource(root))
        with suppress(*MALFORMED):  # in a part that may never be read
            registry = registry.crawl()
        self.top = registry.resolver()
        self.names: dict[int, str] = {}  # by the identity of what a $ref leads to
        self.waiting: list[tuple[str, Any, Resolver[Any], str]] = []
        self.result = self._schema(root, self._within(root, self.top), "#")
        definitions = {}
        while self.waiting:
            name, schema, resolver, path = self.waiting.pop()
            definitions[name] = self._schema(schema, resolver, path)
        if definitions:
            self.result["$defs"] = definitions

    def _within(self, schema: Any, resolver: "Resolver[Any]") -> "Resolver[Any]":
        """An `$id` changes what the references within it mean."""
        with suppress(*MALFORMED):
            return resolver.in_subresource(self.draft.create_resource(schema))
        return resolver

    def _schema(self, schema: Any, resolver: "Resolver[Any]", path: str) -> Any:
        def inner(part: Any, step: object) -> Any:
            return self._schema(part, self._within(part, resolver), f"{path}/{step}")

        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise BadSchema(f"{path} must be a schema")
        result: Json = {}
        for key, value in restricting(upgraded(schema), path).items():
            if key in VALUES and not VALUES[key][1](value):
                raise BadSchema(f"{path}/{key} must be {VALUES[key][0]}")
            if key in LISTS | MAPS and not isinstance(value, list if key in LISTS else dict):
                raise BadSchema(
                    f"{path}/{key} must be {'a list' if key in LISTS else 'an object'} of schemas"
                )
            if key in REFERENCES:
                result["$ref"] = f"#/$defs/{self._name(str(value), resolver)}"
            elif key in ONE_SCHEMA:
                result[key] = inner(value, key)
            elif key in LISTS:
                result[key] = [inner(part, f"{key}/{n}") for n, part in enumerate(value)]
            elif key in MAPS:
                result[key] = {name: inner(part, f"{key}/{name}") for name, part in value.items()}
            elif key in VALUES or key in ("type", "const", "format"):
                result[key] = int(value) if key in COUNTS else value
        if "pattern" in result:
            result["pattern"] = checked_pattern(result["pattern"], f"{path}/pattern")
        if by_pattern := result.get("patternProperties"):
            where = f"a key of {path}/patternProperties"
            result["patternProperties"] = {checked_pattern(p, where): part for p, part in by_pattern.items()}
        return result

    def _name(self, reference: str, resolver: "Resolver[Any]") -> str:
        # Many schemas give a subschema an $id, and still mean the root by #.
        for start in (resolver, self.top):
            with suppress(Unresolvable, *MALFORMED):
                found = start.lookup(reference)
                break
        else:
            raise BadSchema(f"its $ref {reference[:200]} leads nowhere within it, and nothing is fetched")
        if (identity := id(found.contents)) not in self.names:
            self.names[identity] = f"d{len(self.names)}"
            self.waiting.append((self.names[identity], found.contents, found.resolver, reference))
        return self.names[identity]


def normalised(schema: Json) -> Json:
    try:
        result: Json = Normaliser(schema).result
    except RecursionError:
        raise BadSchema("it is too deeply nested") from None
    except MALFORMED:
        raise BadSchema("it is not a valid JSON schema") from None
    return result
