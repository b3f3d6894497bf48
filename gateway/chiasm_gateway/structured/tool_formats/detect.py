"""Which syntax a model writes, known by how its template writes a call of `f` with {"flag": true}."""

import re
from collections.abc import Callable, Mapping

from chiasm_gateway.structured.tool_formats.format import ToolFormat
from chiasm_gateway.structured.tool_formats.gemma_format import gemma_format
from chiasm_gateway.structured.tool_formats.json_format import json_format, mistral_format, plain_format
from chiasm_gateway.structured.tool_formats.xml_format import xml_format

Added = Mapping[str, int]  # the ids of the tokenizer's added tokens


def mistral(added: Added, example: str) -> ToolFormat:
    ids = {word: token for word, token in added.items() if word in example}
    if "[TOOL_CALLS]" not in ids:
        return plain_format(added)
    return mistral_format(ids["[TOOL_CALLS]"], ids.get("[ARGS]"), ids.get("[CALL_ID]"))


SYNTAXES: dict[str, Callable[[Added, str], ToolFormat]] = {
    r"\[TOOL_CALLS\]": mistral,
    r'<tool_call>\n?\{"name": "f", "arguments":': lambda added, _: json_format(added),
    r"<tool_call>\n<function=f>\n<parameter=flag>\n": xml_format,
    r"<\|tool_call>call:f\{flag:true\}<tool_call\|>": gemma_format,
}


def detect_tool_format(added: Added, example: str) -> ToolFormat:
    for sign, syntax in SYNTAXES.items():
        if re.search(sign, example):
            return syntax(added, example)
    return plain_format(added)
