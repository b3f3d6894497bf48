"""Rewrites a tool's schema for a chat template, such as Gemma 4's, that shows only a single plain `type`.

This changes only what the model reads. Its calls are still held to the original schema.
"""

import json
from typing import Any

from chiasm_gateway.structured.dialects import MALFORMED, Json
from chiasm_gateway.structured.flatten import resolve_pointer, type_of
from chiasm_gateway.structured.schemas import COMBINING, without

ALTERNATIVES = "One of: "  # begins the description of options that cannot be merged
MAX_INLINED = 1000  # references in one schema, since nested ones multiply


def with_plain_types(root: Json) -> Json:
    """Inlines `$ref` and `allOf`, and merges the alternatives of `anyOf`, `oneOf` and lists of types."""
    inlined = 0

    def plain(schema: Any, within: tuple[str, ...]) -> Json:
        nonlocal inlined
        if not isinstance(schema, dict):
            return {}
        own = without(schema, *COMBINING)
        if "properties" in own:
            own["properties"] = {key: plain(part, within) for key, part in own["properties"].items()}
        if isinstance(own.get("items"), dict):
            own["items"] = plain(own["items"], within)
        if "const" in own:
            own["enum"] = [own["const"]]
        if own.get("enum") and "type" not in own:
            own["type"] = [*dict.fromkeys(map(type_of, own["enum"]))]
        if isinstance(own.get("type"), list):
            own = without(own, "type") | union([{"type": name} for name in own["type"]])

        parts = [plain(part, within) for part in schema.get("allOf", [])]
        if options := schema.get("anyOf") or schema.get("oneOf"):
            parts.append(union([plain(option, within) for option in options]))
        if reference := schema.get("$ref"):
            inlined += 1
            target = resolve_pointer(root, reference)
            if reference in within or inlined > MAX_INLINED:
                target = {"type": target.get("type", "object"), "properties": {}}
            parts.append(plain(target, (*within, reference)))
        for part in parts:
            both: Json = {}
            if "description" in own and part.get("description", "").startswith(ALTERNATIVES):
                both["description"] = f"{own['description']} {part['description']}"
            if "properties" in part and "properties" in own:
                both["properties"] = part["properties"] | own["properties"]
                both["required"] = [*dict.fromkeys(part.get("required", []) + own.get("required", []))]
            own = part | own | both
        return own

    try:
        return plain(root, ("#",))
    except MALFORMED:
        return root


def union(options: list[Json]) -> Json:
    """One schema that shows the fields of all the options."""
    values = [option for option in options if option.get("type") != "null"] or options
    result: Json = {"nullable": True} if len(values) < len(options) else {}
    if all(option == values[0] for option in values):
        return values[0] | result
    types = [*dict.fromkeys(option["type"] for option in values if "type" in option)]
    result |= {"type": " or ".join(types)} if types else {}
    if types == ["object"]:
        fields = [option.get("properties", {}) for option in values]
        keys = [*dict.fromkeys(key for named in fields for key in named)]
        result["properties"] = {key: union([named[key] for named in fields if key in named]) for key in keys}
        result["required"] = [key for key in keys if all(key in one.get("required", []) for one in values)]
    elif types == ["string"] and all("enum" in option for option in values):
        result["enum"] = [word for option in values for word in option["enum"]]
    elif types and any({"properties", "items", "enum"} & set(option) for option in values):
        result["description"] = ALTERNATIVES + json.dumps(values, ensure_ascii=False)
    return result
