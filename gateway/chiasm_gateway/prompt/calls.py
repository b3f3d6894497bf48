"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

CONTROL = b"\xff"  # stands for a control token in an answer's bytes: no UTF-8 holds it
CALL_ID = "/[a-zA-Z0-9]{9}/"


@dataclass(frozen=True)
class CallFormat:
    """Calls are: opener, head, arguments, tail, (between, head, arguments, tail)*, closer. All in Lark."""

    opener: str
    head: Callable[[str], str]  # of the function's name
    tail: str
    between: str
    closer: str
    name: re.Pattern[bytes]  # finds the name in all that comes before a call's arguments
    marker: bytes = b""  # the opener as text, unless it is a control token


def json_head(name: str) -> str:
    return json.dumps(f'{{"name": "{name}", "arguments":') + ' " "?'


JSON_NAME = re.compile(rb'"name": "([^"]+)", "arguments":\s*\Z')
PLAIN = CallFormat(
    opener='"<tool_call>"',
    head=lambda name: rf'"\n"? {json_head(name)}',
    tail=r'"}" "\n"? "</tool_call>"',
    between=r'"\n"? "<tool_call>"',
    closer="",
    name=JSON_NAME,
    marker=b"<tool_call>",
)


def mistral_format(calls: int, arguments: int | None, call_id: int | None) -> CallFormat:
    """From the ids of [TOOL_CALLS] and, in the versions that write them, [ARGS] and [CALL_ID]."""
    if arguments is None:
        tail = rf'(", \"id\": \"" {CALL_ID} "\"")? "}}"'
        return CallFormat(f'<[{calls}]> " "? "["', json_head, tail, '", "', '"]"', JSON_NAME)
    before_arguments = (f"(<[{call_id}]> {CALL_ID})? " if call_id is not None else "") + f"<[{arguments}]>"
    name = re.compile(rb"([\w.-]+)(?:\xff\w{9})?\xff\s*\Z")
    return CallFormat(f"<[{calls}]>", lambda n: f'"{n}" {before_arguments}', "", f"<[{calls}]>", "", name)
