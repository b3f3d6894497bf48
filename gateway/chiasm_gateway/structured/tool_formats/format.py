"""What a call syntax provides."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from chiasm_core.protocol.keys import digest

CONTROL = b"\xff"  # stands for a marker's token in an answer's bytes: no UTF-8 holds it
OPENER, CLOSER = "<tool_call>", "</tool_call>"


class Unenforceable(Exception):
    """The syntax cannot be held to this schema. The message says why."""


class ArgumentParser(Protocol):
    """One call's arguments, as the model writes them → a JSON object, from after its opening brace."""

    done: bool

    def read(self, byte: int) -> str: ...


@dataclass(frozen=True)
class Arguments:
    """How one tool's arguments are written and read."""

    start: str  # in Lark
    rules: dict[str, str]  # by name; a name stands for the same rule in every tool
    reader: Callable[[], ArgumentParser]


@dataclass(frozen=True)
class ToolFormat:
    """Calls are: opener, head, arguments, tail, (between, head, arguments, tail)*, closer. All in Lark."""

    opener: str
    head: Callable[[str], str]  # of the function's name
    tail: str
    between: str
    closer: str
    name: re.Pattern[bytes]  # finds the name in what has come before the arguments, once they begin
    held_to: Callable[[str], Arguments]  # a schema, or else it raises Unenforceable
    guided_by: Callable[[str], Arguments]  # a schema that cannot be enforced
    marker: bytes = b""  # the opener as text, unless it is a token
    tokens: tuple[int, ...] = ()  # special ones: the opener, then any closer, then any others
    gap: bytes = b""  # the characters that the template puts between text and a call
    native: bool = True  # the model's own template writes tools, calls and results


def rule_name(prefix: str, body: str) -> str:
    """Equal rules get one name, and so are compiled once."""
    name = f"{prefix}_{digest(['rule', body])[:16]}"
    return name.upper() if prefix.isupper() else name


def tagged(
    added: Mapping[str, int],
    head: Callable[[str], str],
    tail: str,
    name: re.Pattern[bytes],
    held_to: Callable[[str], Arguments],
    guided_by: Callable[[str], Arguments],
) -> ToolFormat:
    """Each call between <tool_call> and </tool_call>, which may be among the tokenizer's `added` tokens."""
    tokens = (added[OPENER], added[CLOSER]) if OPENER in added and CLOSER in added else ()
    # To llguidance an added token is not the text that it spells, so it is named by its id.
    opener, closer = [f"<[{token}]>" for token in tokens] or map(json.dumps, (OPENER, CLOSER))
    return ToolFormat(
        opener=opener,
        head=head,
        tail=rf'{tail} "\n"? {closer}',
        between=rf'"\n"? {opener}',
        closer="",
        name=name,
        held_to=held_to,
        guided_by=guided_by,
        marker=b"" if tokens else OPENER.encode(),
        tokens=tokens,
        gap=b"\n",
    )
