"""The description of a tool-call format, and helpers for writing one."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from chiasm_gateway.structured.dialects import MALFORMED, Json
from chiasm_gateway.structured.flatten import Unenforceable
from chiasm_gateway.structured.relaxing import open_keys
from chiasm_gateway.structured.schemas import rewrite

CONTROL = b"\xff"  # stands for a special token among an answer's bytes; UTF-8 never contains it
OPENER, CLOSER = "<tool_call>", "</tool_call>"
CACHED_SCHEMAS, LARGEST_CACHED = 1024, 8192


class ArgumentParser(Protocol):
    """Translates one call's arguments into a JSON object, from after its opening brace, a byte at a time."""

    done: bool

    def read(self, byte: int) -> str: ...


@dataclass(frozen=True)
class Arguments:
    """The grammar and the parser for one tool's arguments."""

    start: str  # a Lark expression
    rules: dict[str, str]  # bodies by name; a name means the same rule in every tool
    parser: Callable[[], ArgumentParser]


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as `opener head arguments tail (between head arguments tail)* closer`, in Lark."""

    opener: str
    head: Callable[[str], str]  # takes the function's name
    tail: str
    between: str
    closer: str
    name: re.Pattern[bytes]  # matches a head, up to where the arguments' parser starts, and captures the name
    enforce: Callable[[str, bool], Arguments]  # takes a schema and `strict`; may raise Unenforceable
    fallback: Callable[[str], Arguments]  # allows any arguments, for a schema that cannot be enforced
    marker: bytes = b""  # the opener's text, unless it is a token
    tokens: tuple[int, ...] = ()  # the ids of the opener, then of any closer, then of other special tokens
    gap: bytes = b""  # the characters that the template puts between text and a call
    native: bool = True  # the model's own template writes tools, calls and results


def enforcer(build: Callable[[Json, bool], Arguments]) -> Callable[[str, bool], Arguments]:
    """Makes a `ToolFormat.enforce`. It caches, since agents send the same tools with every turn."""

    def enforce(schema: str, strict: bool) -> Arguments:
        try:
            try:
                return build(json.loads(schema), strict)
            except Unenforceable:
                if strict:
                    raise
                return build(rewrite(json.loads(schema), open_keys), strict)
        except MALFORMED as error:
            raise Unenforceable("this model's tool-call format cannot follow its $refs and unions") from error

    cached = lru_cache(CACHED_SCHEMAS)(enforce)
    return lambda schema, strict: (cached if len(schema) <= LARGEST_CACHED else enforce)(schema, strict)


def tagged_format(
    added: Mapping[str, int],
    head: Callable[[str], str],
    tail: str,
    name: re.Pattern[bytes],
    enforce: Callable[[str, bool], Arguments],
    fallback: Callable[[str], Arguments],
) -> ToolFormat:
    """A format with each call between <tool_call> and </tool_call>, which may be `added` tokens or text."""
    tokens = (added[OPENER], added[CLOSER]) if OPENER in added and CLOSER in added else ()
    # llguidance does not match an added token by its text, so the grammar names its id.
    opener, closer = [f"<[{token}]>" for token in tokens] or map(json.dumps, (OPENER, CLOSER))
    return ToolFormat(
        opener=opener,
        head=lambda function: rf'"\n"? {head(function)}',
        tail=rf'{tail} "\n"? {closer}',
        between=rf'"\n"? {opener}',
        closer="",
        name=name,
        enforce=enforce,
        fallback=fallback,
        marker=b"" if tokens else OPENER.encode(),
        tokens=tokens,
        gap=b"\n",
    )
