"""Reads the answers' JSON schema from --json-schema or a request, and lists its fields for CSV columns."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chiasm.client import Json
from chiasm_core.errors import SetupError

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
COMBINING = ("anyOf", "oneOf", "allOf")
# Keywords that make an object a schema, with the kind of value that each takes.
KEYWORDS: dict[str, type] = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("enum", "prefixItems", *COMBINING), list),
    **dict.fromkeys(("$ref", "$schema"), str),
    **dict.fromkeys(("const", "additionalProperties"), object),
}
MAX_DEPTH = 8  # levels of properties, anyOf and $ref that are flattened into columns


def is_schema(value: Json) -> bool:
    """Tell a schema from an example answer, which as a schema would have unknown keys and allow anything."""
    kinds = value.get("type")
    if any(str(kind).lower() in TYPES for kind in (kinds if isinstance(kinds, list) else [kinds or ""])):
        return True
    fields = value.get("properties")
    if isinstance(fields, dict) and not all(isinstance(field, dict | bool) for field in fields.values()):
        return False
    return not value or any(isinstance(value[name], KEYWORDS[name]) for name in value.keys() & KEYWORDS)


def read_schema(path: Path) -> Json:
    """Read a schema file. The schema may be bare, or wrapped as in OpenAI's `response_format`."""
    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"--json-schema: cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SetupError(f"--json-schema: {path} is not UTF-8. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        rest = f" at {error.doc[error.pos :][:20]!r}" if isinstance(error, json.JSONDecodeError) else ""
        raise SetupError(f"--json-schema: {path} is not JSON{rest}: {error}.") from None
    for wrapper in ("response_format", "json_schema", "schema"):
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    if not isinstance(schema, dict):
        raise SetupError(f'--json-schema: {path} must hold one object, such as {{"type": "object"}}.')
    if not is_schema(schema):
        name = next(iter(schema))
        wanted = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
        raise SetupError(
            f"--json-schema: {path} looks like an example of an answer and not like a schema, so it would "
            "allow any answer. A schema names each field and its type: "
            f"{json.dumps(wanted, ensure_ascii=False)}."
        )
    return schema


def lookup(value: Any, *names: str) -> Any:
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def request_schema(body: Json) -> Json | None:
    wrapper = lookup(body, "response_format", "json_schema") or lookup(body, "text", "format")
    schema = lookup(wrapper, "schema")
    return schema if isinstance(schema, dict) else None


def field_paths(root: Json | None) -> list[tuple[str, ...]]:
    """The path of each leaf field. Nested objects are flattened, and an array is one field."""

    def paths_in(schema: Any, followed: tuple[str, ...], depth: int) -> Iterator[tuple[str, ...]]:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            yield from paths_in(lookup(root, *reference.split("/")[1:]), (*followed, reference), depth + 1)
        for keyword in COMBINING:
            for option in schema[keyword] if isinstance(schema.get(keyword), list) else []:
                yield from paths_in(option, followed, depth + 1)
        if isinstance(properties := schema.get("properties"), dict):
            for name, inner in properties.items():
                yield from [(name, *rest) for rest in paths_in(inner, followed, depth + 1)] or [(name,)]

    return list(dict.fromkeys(paths_in(root, ("#",), 0)))
