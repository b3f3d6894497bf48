"""Tool calls whose arguments are JSON: in <tool_call> tags, or after Mistral's [TOOL_CALLS]."""

import codecs
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from chiasm_gateway.structured.dialects import Json
from chiasm_gateway.structured.flatten import named_keys
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.relaxing import open_keys
from chiasm_gateway.structured.rules import rule_name
from chiasm_gateway.structured.schemas import GUIDANCE, rewrite
from chiasm_gateway.structured.tool_formats.format import Arguments, ToolFormat, enforcer, tagged_format

QUOTE, BACKSLASH, OPEN, CLOSE = b'"\\{}'
CALL_ID = "/[a-zA-Z0-9]{9}/"
JSON_NAME = re.compile(rb'\{\s*"name":\s*"([\w.-]+)",\s*"arguments":\s*\{')
BARE_NAME = re.compile(rb"([\w.-]+)(?:\xff\w{9})?\xff\s*\{\Z")


class JsonParser:
    """Passes the arguments on as they are, and finds their end."""

    def __init__(self) -> None:
        self.done = False
        self.depth = 1  # of braces
        self.in_string = self.escaped = False
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, byte: int) -> str:
        if self.escaped:
            self.escaped = False
        elif self.in_string:
            self.escaped, self.in_string = byte == BACKSLASH, byte != QUOTE
        else:
            self.in_string = byte == QUOTE
            self.depth += (byte == OPEN) - (byte == CLOSE)
            self.done = not self.depth
        return self.decoder.decode(bytes([byte]))


@enforcer
def enforce(schema: Json, strict: bool) -> Arguments:
    """A strict tool's keys come in the schema's order, as in OpenAI's API. Another's come in any order."""
    if not strict:
        schema = rewrite(schema, lambda part: open_keys(part) if len(named_keys([part])) > 1 else part)
    body = json_body(schema, any_order=not strict)
    name = rule_name("json", body)
    return Arguments(name, {name: body}, JsonParser)


def any_object(_: str) -> Arguments:
    return enforce(json.dumps({"type": "object", "x-guidance": GUIDANCE}), True)


def json_head(name: str) -> str:
    return json.dumps(f'{{"name": "{name}", "arguments":') + ' " "?'


def json_format(added: Mapping[str, int]) -> ToolFormat:
    return tagged_format(added, json_head, '"}"', JSON_NAME, enforce, any_object)


def plain_format(added: Mapping[str, int]) -> ToolFormat:
    """The format for a model whose chat template does not support tools."""
    return replace(json_format(added), native=False, gap=b"")


def mistral_format(added: Mapping[str, int]) -> ToolFormat:
    """Older versions write a JSON list of calls. Those with [ARGS] write each name and then its arguments."""
    if "[TOOL_CALLS]" not in added:
        return plain_format(added)
    opener = f"<[{added['[TOOL_CALLS]']}]>"
    make = partial(ToolFormat, enforce=enforce, fallback=any_object, tokens=(added["[TOOL_CALLS]"],))
    if "[ARGS]" not in added:
        tail = rf'(", \"id\": \"" {CALL_ID} "\"")? "}}"'
        return make(f'{opener} " "? "["', json_head, tail, '", "', '"]"', JSON_NAME)
    call_id = f"(<[{added['[CALL_ID]']}]> {CALL_ID})?" if "[CALL_ID]" in added else ""
    return make(opener, lambda name: f'"{name}" {call_id} <[{added["[ARGS]"]}]>', "", opener, "", BARE_NAME)
