"""Calls whose arguments are JSON: in <tool_call> tags, or after Mistral's [TOOL_CALLS]."""

import codecs
import json
import re
from collections.abc import Mapping
from dataclasses import replace

from chiasm_gateway.structured.flat import remembered
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.schemas import enforceable
from chiasm_gateway.structured.tool_formats.format import Arguments, ToolFormat, rule_name, tagged

QUOTE, BACKSLASH, OPEN, CLOSE = b'"\\{}'
CALL_ID = "/[a-zA-Z0-9]{9}/"
JSON_NAME = re.compile(rb'\{\s*"name":\s*"([\w.-]+)",\s*"arguments":\s*\{')
BARE_NAME = re.compile(rb"([\w.-]+)(?:\xff\w{9})?\xff\s*\{\Z")
ANY_OBJECT = enforceable({"type": "object"})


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


@remembered
def held_to(schema: str) -> Arguments:
    name = rule_name("json", schema)
    return Arguments(name, {name: json_body(json.loads(schema))}, JsonParser)


def any_object(_: str) -> Arguments:
    return held_to(ANY_OBJECT)


def json_head(name: str) -> str:
    return json.dumps(f'{{"name": "{name}", "arguments":') + ' " "?'


def json_format(added: Mapping[str, int]) -> ToolFormat:
    return tagged(added, lambda name: rf'"\n"? {json_head(name)}', '"}"', JSON_NAME, held_to, any_object)


def plain_format(added: Mapping[str, int]) -> ToolFormat:
    """For a model whose template has no place for tools."""
    return replace(json_format(added), native=False, gap=b"")


def mistral_format(calls: int, arguments: int | None, call_id: int | None) -> ToolFormat:
    """From the ids of [TOOL_CALLS] and, in the versions that write them, [ARGS] and [CALL_ID]."""
    opener = f"<[{calls}]>"
    if arguments is None:
        tail = rf'(", \"id\": \"" {CALL_ID} "\"")? "}}"'
        return ToolFormat(
            f'{opener} " "? "["',
            json_head,
            tail,
            '", "',
            '"]"',
            JSON_NAME,
            held_to,
            any_object,
            tokens=(calls,),
        )
    after_name = (f"(<[{call_id}]> {CALL_ID})? " if call_id is not None else "") + f"<[{arguments}]>"
    return ToolFormat(
        opener,
        lambda n: f'"{n}" {after_name}',
        "",
        opener,
        "",
        BARE_NAME,
        held_to,
        any_object,
        tokens=(calls,),
    )
