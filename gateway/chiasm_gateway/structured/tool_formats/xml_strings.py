"""A schema's rules for a string → a Lark terminal for that string written bare, with no quotes or escapes.

The terminal is followed by the closing tag, lazily. So that the grammar and the reader agree on where a value
ends, no string that it matches may hold that tag, unless what comes before the tag matches too.
"""

import json
import re

from chiasm_gateway.structured.flat import Option, bounds, constants, patterns_of
from chiasm_gateway.structured.patterns import ANY, regex
from chiasm_gateway.structured.tool_formats.xml_parser import BRACKETS, NUMBER, VALUE_END

CLOSED = rf"{ANY}{VALUE_END.rstrip()}(\n{ANY})?"
LONG_COUNT = re.compile(r"\{(\d*,)?\d{3}")


def bare_string(option: Option, kinds: frozenset[str]) -> str | None:
    """None if there is no such string. `kinds` are all that the value may be.

    The lexer never goes back, so a string may not begin as a value that is read as JSON does.
    """
    least, most = bounds(option, "Length")
    if most is not None and least > most:
        return None
    patterns = patterns_of(option)
    terms = [*map(regex, patterns)]
    brackets = "".join(rf"\{bracket}" for bracket, kind in BRACKETS.items() if kind in kinds)
    barred = [CLOSED, *([f"[{brackets}]{ANY}"] if brackets else [])]

    if (values := constants(option)) is not None:
        words = [word for word in values if isinstance(word, str) and len(word) >= least]
        words = [json.dumps(word) for word in words if most is None or len(word) <= most]
        if not words:
            return None
        terms.append(f"({' | '.join(words)})")
    elif least or most is not None or any(map(LONG_COUNT.search, patterns)):
        firsts = brackets + (r"\-0-9" if "number" in kinds else "")
        return " & ".join([*terms, regex(counted(least, most, firsts, guard_all=bool(patterns)))])
    elif "number" in kinds:
        barred.append(rf"{NUMBER}(\n{ANY})?")
    return " & ".join([*(terms or [regex(ANY)]), *(f"~{regex(pattern)}" for pattern in barred)])


def counted(least: int, most: int | None, firsts: str, guard_all: bool) -> str:
    """From `least` to `most` characters, of which the first is not among `firsts`.

    llguidance runs out of fuel, in the middle of an answer, on a long count that is intersected with a
    negation. So the closing tag is kept out otherwise: a stretch has either no newline or no "<". That
    stretch is the first `least` characters, or with `guard_all` the whole string.
    """

    def rest(characters: str, after: int) -> str:
        return f"{characters}{{0,{'' if most is None else most - after}}}"

    if most == 0:
        return "()"
    head = max(least, 1)
    unbroken, untagged = (f"[^{barred}{firsts}][^{barred}]{{{head - 1}}}" for barred in (r"\n", "<"))
    if guard_all:
        options = [unbroken + rest(r"[^\n]", head), untagged + rest("[^<]", head)]
    else:
        more = "" if most == head else f"([^<]{rest('(?s:.)', head + 1)})?"
        options = [unbroken + rest("(?s:.)", head), untagged + more]
    return f"({'|'.join(options)}){'' if least else '?'}"
