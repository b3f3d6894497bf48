"""OpenAI's built-in tools that the caller runs, described as functions.

The computer tools are not among them: each model has its own convention for screen coordinates, so a generic
description would make it click in the wrong place.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from chiasm_gateway.api.common.tools import INTEGER, STRING, object_schema

STRINGS = {"type": "array", "items": STRING}


@dataclass(frozen=True)
class Builtin:
    item_field: str  # the field of a call item that holds the function's arguments
    description: str
    parameters: dict[str, Any]
    constants: dict[str, Any] = field(default_factory=dict)  # what that field needs besides


BUILTINS = {
    "shell": Builtin(
        "action",
        "Runs shell commands in order, and returns the output and exit code of each.",
        object_schema("commands", commands=STRINGS, timeout_ms=INTEGER),
    ),
    "local_shell": Builtin(
        "action",
        'Runs a program with its arguments, such as ["bash", "-lc", "ls"], and returns its output.',
        object_schema("command", command=STRINGS, working_directory=STRING, timeout_ms=INTEGER),
        {"type": "exec", "env": {}},
    ),
    "apply_patch": Builtin(
        "operation",
        "Creates, updates or deletes one file. To create it, begin every line of `diff` with +. To update "
        "it, begin each hunk with the line @@, and then each line with a space (context), - (removed) or + "
        "(added). Write no file headers or line numbers. To delete it, leave `diff` empty.",
        object_schema(
            *("type", "path", "diff"),
            type=STRING | {"enum": ["create_file", "update_file", "delete_file"]},
            path=STRING,
            diff=STRING,
        ),
    ),
}


def as_function_item(item: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a built-in tool's call or output item as a function's. Other items stay as they are."""
    name, _, suffix = str(item.get("type")).partition("_call")
    if name not in BUILTINS:
        return item
    call_id = item.get("call_id") or item.get("id")
    if suffix == "_output":
        output = item.get("output") or item.get("status") or ""
        text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
        text = f"Error: {text}" if item.get("status") == "failed" else text
        return {"type": "function_call_output", "call_id": call_id, "output": text}
    builtin = BUILTINS[name]
    if not isinstance(given := item.get(builtin.item_field), dict):
        raise ValueError(f"a {name}_call needs the field {builtin.item_field}")
    known = {key: given[key] for key in builtin.parameters["properties"] if given.get(key) is not None}
    arguments = json.dumps(known, ensure_ascii=False)
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
