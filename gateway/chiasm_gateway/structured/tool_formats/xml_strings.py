"""Turns a schema's string keywords into a Lark terminal for the string without quotes or escapes.

The grammar ends a value at the first closing tag whose preceding text matches the terminal, and the parser at
the first closing tag. To keep the two in agreement, the terminal excludes strings that contain such a tag.
"""

import json
import re

from chiasm_gateway.structured.flatten import Option, bounds, constants, patterns_of
from chiasm_gateway.structured.patterns import ANY, regex
from chiasm_gateway.structured.tool_formats.xml_parser import BRACKETS, NEXT_TAGS, NUMBER

CONTAINS_END = rf"{ANY}(</parameter> ?(\n{ANY})?|(</parameter>|\n)(<parameter=|</function>){ANY})"
LONG_COUNT = re.compile(r"\{(\d*,)?\d{3}")


def unquoted_string(option: Option, kinds: frozenset[str]) -> str | None:
    """Returns None if no string meets the option. `kinds` are all the types that the value may have.

    llguidance's lexer never backtracks, so a string may not begin like one of the value's other types.
    """
    least, most = bounds(option, "Length")
    if most is not None and least > most:
        return None
    patterns = patterns_of(option)
    terms = [*map(regex, patterns)]
    if least or patterns:  # the parser would read such a start as an empty value
        terms.append(regex(not_starting_with([*NEXT_TAGS, "</parameter>"])))
    brackets = "".join(rf"\{bracket}" for bracket, kind in BRACKETS.items() if kind in kinds)
    barred = [CONTAINS_END, *([f"[{brackets}]{ANY}"] if brackets else [])]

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
        barred.append(rf"{NUMBER}([\n<]{ANY})?")
    return " & ".join([*(terms or [regex(ANY)]), *(f"~{regex(pattern)}" for pattern in barred)])


def not_starting_with(tags: list[str]) -> str:
    """A regex for the strings that start with none of the tags. A negation would be too costly."""
    firsts = "".join(sorted({tag[0] for tag in tags}))
    rests = {first: [tag[1:] for tag in tags if tag[0] == first] for first in firsts}
    longer = [first + not_starting_with(rest) for first, rest in rests.items() if all(rest)]
    return f"({'|'.join([f'[^{firsts}]{ANY}', *longer])})?"


def counted(least: int, most: int | None, firsts: str, guard_all: bool) -> str:
    """A regex for `least` to `most` characters, of which the first is not in the class `firsts`.

    llguidance runs out of fuel, in the middle of an answer, on a long count that is intersected with a
    negation. So closing tags are excluded by allowing either no newline or no "<" in the first `least`
    characters or, with `guard_all`, in the whole string.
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
