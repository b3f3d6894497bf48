"""Detects a model's tool-call format from how its chat template writes a call of `f` with {"flag": true}."""

import re
from collections.abc import Callable, Mapping

from chiasm_gateway.structured.tool_formats.format import ToolFormat
from chiasm_gateway.structured.tool_formats.gemma_format import gemma_format
from chiasm_gateway.structured.tool_formats.json_format import json_format, mistral_format, plain_format
from chiasm_gateway.structured.tool_formats.xml_format import xml_format

# A pattern in the rendered example, and the format's constructor.
FORMATS: dict[str, Callable[[Mapping[str, int]], ToolFormat]] = {
    r"\[TOOL_CALLS\]": mistral_format,
    r'<tool_call>\n?\{"name": "f", "arguments":': json_format,
    r"<tool_call>\n<function=f>\n<parameter=flag>\nTrue": lambda added: xml_format(added, pythonic=True),
    r"<tool_call>\n<function=f>\n<parameter=flag>\n": lambda added: xml_format(added, pythonic=False),
    r"<\|tool_call>call:f\{flag:true\}<tool_call\|>": gemma_format,
}


def detect_tool_format(added: Mapping[str, int], example: str) -> ToolFormat:
    """`added` has the ids of the tokenizer's added tokens."""
    make = next((make for pattern, make in FORMATS.items() if re.search(pattern, example)), plain_format)
    if make is mistral_format:  # its tokenizers also have the tokens of versions that the model does not use
        added = {word: token for word, token in added.items() if word in example}
    return make(added)
