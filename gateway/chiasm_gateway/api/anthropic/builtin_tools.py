"""Anthropic's built-in tools that the caller runs, described as functions.

The computer and browser tools are not among them: each model has its own convention for screen coordinates,
so a generic description would make it click in the wrong place.
"""

from typing import Any

from chiasm_gateway.api.common.tools import INTEGER, STRING, object_schema

Builtin = tuple[str, dict[str, Any]]  # a description and an input schema

# The beginnings of the types of tool that Anthropic runs itself.
HOSTED = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")
COMMANDS = {
    "view": "shows the file or folder at `path`, or only the lines from `view_range[0]` to `view_range[1]`",
    "create": "writes `file_text` to `path`",
    "str_replace": "replaces `old_str`, which must occur exactly once in `path`, with `new_str`",
    "insert": "adds `{inserted}` to `path` after line `insert_line`, where 0 is the top",
    "undo_edit": "reverts the last change to `path`",
    "delete": "removes the file or folder at `path`",
    "rename": "moves `old_path` to `new_path`",
}


def editor(purpose: str, inserted: str, *more_commands: str) -> Builtin:
    """A tool that edits files. Its versions differ in their commands and in the field for inserted text."""
    commands = ["view", "create", "str_replace", "insert", *more_commands]
    lines = [f"`{name}` {COMMANDS[name].format(inserted=inserted)}." for name in commands]
    renames = "rename" in commands
    strings = ["path", "file_text", "old_str", "new_str", inserted, *(["old_path", "new_path"] * renames)]
    schema = object_schema(
        *(["command"] if renames else ["command", "path"]),
        command=STRING | {"enum": commands},
        **dict.fromkeys(strings, STRING),
        insert_line=INTEGER,
        view_range={"type": "array", "items": INTEGER},
    )
    return "\n".join([purpose, *lines]), schema


BASH = (
    "Runs `command` in a bash session that keeps its state between calls. `restart` begins a new session.",
    object_schema(command=STRING, restart={"type": "boolean"}),
)
EDITS = "Views and edits text files."
REMEMBERS = "Keeps notes in files under /memories, which outlast this conversation. View that folder first."
BUILTINS: dict[str, Builtin] = {
    "bash_20241022": BASH,
    "bash_20250124": BASH,
    "text_editor_20241022": editor(EDITS, "new_str", "undo_edit"),
    "text_editor_20250124": editor(EDITS, "new_str", "undo_edit"),
    "text_editor_20250429": editor(EDITS, "new_str"),
    "text_editor_20250728": editor(EDITS, "insert_text"),
    "memory_20250818": editor(REMEMBERS, "insert_text", "delete", "rename"),
}
