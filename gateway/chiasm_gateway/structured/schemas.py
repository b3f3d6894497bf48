"""Reduces a normalised JSON schema to the part that llguidance can enforce during decoding."""

from collections.abc import Callable
from typing import Any

from chiasm_gateway.structured.dialects import BOUNDS, Json
from chiasm_gateway.structured.patterns import FORMATS, enforceable_pattern, looks_around

SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs")
COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}
NEVER_ENFORCED = {"uniqueItems", "not", "if", "then", "else", "propertyNames"} | {
    *("contains", "minContains", "maxContains", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
KEY_RULES = {"type", "pattern", "format", "minLength", "maxLength", *BOUNDS}
# Formats with our own regex: llguidance's allow a 29 February in any year, and a 60th second anywhere.
OWN_FORMATS = ("date", "time", "date-time")
# Larger limits are only validated: they stand for a machine type's range, and llguidance unrolls them.
MAX_ENFORCED = {"maxItems": 2000, "maxLength": 10**6, "maxProperties": 10**4}
GUIDANCE = {
    "whitespace_pattern": r"[ ]|\n[ \t]{0,24}",  # enough to indent, and too little to loop in
    "coerce_one_of": True,
}


def rewrite(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to every subschema, bottom up, and never to a property's name or a constant."""
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: rewrite(schema[key], change) for key in SCHEMA_KEYWORDS if key in schema}
    for key in SCHEMA_MAP_KEYWORDS:
        if isinstance(schema.get(key), dict):
            inner[key] = {name: rewrite(value, change) for name, value in schema[key].items()}
    return change(schema | inner)


def subschemas(schema: Json) -> list[Json]:
    """The schema and every schema within it."""
    found: list[Json] = []

    def visit(part: Json) -> Json:
        found.append(part)
        return part

    rewrite(schema, visit)
    return found


def without(schema: Json, *keywords: str) -> Json:
    return {key: value for key, value in schema.items() if key not in keywords}


def followed(schema: Any, root: Json) -> Any:
    """Replaces a top-level `$ref` with its target."""
    if isinstance(schema, dict) and "$ref" in schema:
        target = root["$defs"][schema["$ref"].rpartition("/")[2]]
        if isinstance(target, dict):
            return without(schema, "$ref") | target
    return schema


def fewer_options(schema: Json) -> Json:
    """Drops unenforceable union options, which pydantic's Decimal and zod's optional produce."""
    if options := schema.get("anyOf"):
        plain = [o for o in options if not (isinstance(o, dict) and looks_around(o.get("pattern", "")))]
        schema = schema | {"anyOf": plain or options}
    if schema.get("not") in ({}, True):
        return without(schema, "not") | {"allOf": [False]}
    return schema


def key_pattern(names: Json) -> str:
    """A regular expression for one of the keywords in a `propertyNames`."""
    if names.get("type") in ("integer", "number"):
        return "^-?(0|[1-9][0-9]*)$"
    if "pattern" in names:
        return str(names["pattern"])
    if "format" in names:
        return f"^({FORMATS[names['format']]})$"
    return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"


def explicit_keys(schema: Json, root: Json) -> Json:
    """Rewrites `propertyNames` as properties or a pattern, for the forms that zod and pydantic write."""
    names, plain = followed(schema.get("propertyNames", True), root), without(schema, "propertyNames")
    if names is True or names in ({}, {"type": "string"}):
        return plain
    if names is False:
        return schema
    named: Json = schema.get("properties", {})
    value = schema.get("additionalProperties", True)
    options: list[Any] = names["anyOf"] if set(names) - {"type"} == {"anyOf"} else [names]
    is_list = all(isinstance(o, dict) and set(o) - {"type"} in ({"enum"}, {"const"}) for o in options)
    if is_list and "patternProperties" not in schema:
        keys = [str(key) for option in options for key in option.get("enum", [option.get("const")])]
        return plain | {"properties": {k: named.get(k, value) for k in keys}, "additionalProperties": False}
    if named or not KEY_RULES.issuperset(names):  # a pattern would apply to the named keys too
        return schema
    by_pattern = schema.get("patternProperties") or {key_pattern(names): value}
    return plain | {"patternProperties": by_pattern, "additionalProperties": False}


def conditional_keys(schema: Json) -> Json:
    """Adds the keys that only a condition requires to `properties`, so a closed object can meet it."""
    if "properties" not in schema or {"additionalProperties", "patternProperties"} & set(schema):
        return schema
    branches = [schema.get("then"), schema.get("else"), *schema.get("dependentSchemas", {}).values()]
    keys = [key for needed in schema.get("dependentRequired", {}).values() for key in needed]
    for branch in (branch for branch in branches if isinstance(branch, dict)):
        keys += [*branch.get("properties", ()), *branch.get("required", ())]
    return schema | {
        "properties": schema["properties"] | {k: True for k in keys if k not in schema["properties"]}
    }


def closed(schema: Json) -> Json:
    """Forbids unnamed properties by default, since a small model that may invent them never stops."""
    named = schema.get("properties")
    if not named or {"minProperties", "patternProperties"} & set(schema):
        return schema
    return (
        schema if set(schema.get("required", [])) - set(named) else {"additionalProperties": False} | schema
    )


def enforceable_part(schema: Json) -> tuple[Json, set[str]]:
    """Returns the schema to decode with, and the keywords that are left to validation."""
    unenforced: set[str] = set()
    merges = False  # if objects are merged, closing each of them would make the schema unsatisfiable

    def enforced_pattern(pattern: str) -> str:
        reduced, is_exact = enforceable_pattern(pattern)
        unenforced.update([] if is_exact else ["a pattern with look-around or a back-reference"])
        return reduced

    def visit(part: Json) -> Json:
        nonlocal merges
        merges |= ("properties" in part and bool(COMBINING & set(part))) or len(part.get("allOf", [])) > 1
        part = conditional_keys(explicit_keys(part, schema))
        unenforced.update(NEVER_ENFORCED & set(part))
        part = without(
            part, *NEVER_ENFORCED, *(key for key, limit in MAX_ENFORCED.items() if part.get(key, 0) > limit)
        )
        if "pattern" in part:
            part["pattern"] = enforced_pattern(part["pattern"])
        elif part.get("format") in OWN_FORMATS and not {"enum", "const"} & set(part):
            part["pattern"] = f"^({FORMATS[part.pop('format')]})$"
        if by_pattern := part.get("patternProperties"):
            part["patternProperties"] = {enforced_pattern(key): value for key, value in by_pattern.items()}
        return part

    if set(schema) == {"$ref", "$defs", "type"}:  # llguidance cannot add a type to a recursive $ref
        schema = followed(schema, schema) | {"type": schema["type"]}
    reduced = rewrite(rewrite(schema, fewer_options), visit)
    return (reduced if merges else rewrite(reduced, closed)) | {"x-guidance": GUIDANCE}, unenforced


def as_object(parameters: Json) -> Json:
    """A function's arguments are an object, whether or not its schema says so."""
    if not parameters.get("properties") and set(parameters) <= {"type", "properties", "required", "title"}:
        parameters = parameters | {"additionalProperties": bool(parameters.get("required"))}
    return parameters | {"type": "object"}
