"""Relaxations of a schema that llguidance cannot compile whole. Validation checks what they drop."""

from collections.abc import Callable

from chiasm_gateway.structured.dialects import Json
from chiasm_gateway.structured.schemas import COMBINING, without


def no_property_counts(schema: Json) -> Json:
    return without(schema, "minProperties", "maxProperties")


def no_key_patterns(schema: Json) -> Json:
    if "patternProperties" not in schema:
        return schema
    return without(schema, "patternProperties") | {"additionalProperties": not schema.get("properties")}


def one_key_pattern(schema: Json) -> Json:
    """llguidance refuses patterns that overlap. Allowing only the first one's keys is nearly always valid."""
    if len(by_pattern := schema.get("patternProperties", {})) < 2:
        return schema
    first = next(iter(by_pattern))
    return schema | {"patternProperties": {first: by_pattern[first]}, "additionalProperties": False}


def open_keys(schema: Json) -> Json:
    """Drops the keywords on keys that a grammar with keys in any order cannot enforce."""
    others = {"additionalProperties": True} if "patternProperties" in schema else {}
    return without(no_property_counts(schema), "patternProperties") | others


def no_multiples(schema: Json) -> Json:
    return without(schema, "multipleOf")


def no_long_counts(schema: Json) -> Json:
    return without(schema, *(key for key in ("maxItems", "maxLength") if schema.get(key, 0) > 100))


def bare_references(schema: Json) -> Json:
    """llguidance cannot merge anything with a `$ref` that is recursive."""
    if "$ref" not in schema or "$defs" in schema:
        return schema
    return {"$ref": schema["$ref"]}


def nothing_merged(schema: Json) -> Json:
    """Keeps only the first of the schemas that a value must meet at once."""
    if not COMBINING & set(schema):
        return schema
    if "properties" in schema:
        return without(schema, *COMBINING)
    first = next(key for key in schema if key in COMBINING)
    kept = {first: schema[first][:1] if first == "allOf" else schema[first]}
    return kept | {key: schema[key] for key in ("$defs", "x-guidance") if key in schema}


# Ordered by how much they give up, least first.
RELAXATIONS: list[Callable[[Json], Json]] = [
    no_property_counts,
    one_key_pattern,
    no_key_patterns,
    no_multiples,
    no_long_counts,
    bare_references,
    nothing_merged,
]
