"""Turns a schema's `pattern` and `format` into regular expressions that a whole string must match."""

import re

from llguidance import regex_to_lark

ANY = "(?s:.*)"
LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][48]|[2468]0|[13579][26])00"
DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = f"([0-9]{{4}}-({DAY})|({LEAP_YEAR})-02-29)"
CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{CLOCK})"
HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
MAILBOX = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
HEX = "[0-9a-fA-F]"
URI_TEXT = rf"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*"


def ipv6() -> str:
    group = f"{HEX}{{1,4}}"

    def groups(least: int, most: int) -> str:
        return f"({group}(:{group}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""

    return "|".join([groups(8, 8), *(f"{groups(n, n)}::{groups(0, 7 - n)}" for n in range(8))])


FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": f"P({DAYS}({HOURS})?|{HOURS}|[0-9]+W)",
    "email": rf"{MAILBOX}(\.{MAILBOX})*@{LABEL}(\.{LABEL})+",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": ipv6(),
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{URI_TEXT}(#{URI_TEXT})?",
}
ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)  # an escape, a class or a character
UNSUPPORTED_GROUP = re.compile(r"\(\?(<?[=!]|P=)")
WORD, NOT_WORD = "[0-9A-Z_a-z]", "[^0-9A-Z_a-z]"
SET = r"(?:\\[sS]|\[(?:\\.|[^\]\\])*+\]| )"
WORD_LIMIT = re.compile(
    rf"(?<!\\)\((?:\?:)?(?P<word>{SET}[+*])(?P<gap>{SET}[+*]?)\)(?P<count>\{{[\d,]+\}}|[+*])(?P=word)(?![?+{{])"
)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def branches(pattern: str) -> list[list[str]]:
    """Splits a pattern into its top-level alternatives, and each of them into atoms."""
    found: list[list[str]] = [[]]
    depth = 0
    for atom in ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            found.append([])
        else:
            found[-1].append(atom)
    return found


def searched(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, while a terminal matches the whole."""

    def whole(atoms: list[str]) -> str:
        atoms = atoms[1:] if atoms[:1] == ["^"] else [ANY, *atoms]
        return "".join(atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, ANY])

    return "|".join(map(whole, branches(pattern)))


def looks_around(pattern: str) -> bool:
    return bool(re.search(r"\(\?<?[=!]", pattern))


def without_look_around(pattern: str) -> str:
    """Drops look-around and back-references. The result matches at least what the pattern does."""
    kept, skipped = [], 0  # how deep within a group that is left out
    for found in ATOM.finditer(pattern):
        atom = found[0]
        if skipped:
            skipped += (atom == "(") - (atom == ")")
        elif group := UNSUPPORTED_GROUP.match(pattern, found.start()):
            kept.append(ANY if "P" in group[0] else "()")
            skipped = 1
        else:
            kept.append(ANY if re.fullmatch(r"\\[1-9]", atom) else atom)
    return "".join(kept)


def without_boundaries(atoms: list[str]) -> str:
    r"""Rewrites a `\b` at either end of a branch as a character class. Others are left to validation."""

    def beyond(neighbour: list[str], form: str) -> list[str]:
        is_mark = re.fullmatch(r"\\\W|[^\w()\[.*+?}]", "".join(neighbour))
        return [form.format(WORD, "") if is_mark else form.format(NOT_WORD, "?")]

    for start in ([], [".", "*"], ["^", ".", "*"]):
        if atoms[: len(start) + 1] == [*start, r"\b"]:
            atoms = atoms[len(start) + 1 :]
            atoms = beyond(atoms[:1], f"^(?:{''.join(start[-2:]) or ANY}{{}}){{}}") + atoms
    for end in ([], [".", "*"], [".", "*", "$"]):
        if atoms[-len(end) - 1 :] == [r"\b", *end]:
            atoms = atoms[: -len(end) - 1]
            atoms += beyond(atoms[-1:], f"(?:{{}}{''.join(end[:2]) or ANY}){{}}$")
    return "".join(atom for atom in atoms if atom not in (r"\b", r"\B"))


def enforceable_pattern(pattern: str) -> tuple[str, bool]:
    """Rewrites a portable pattern for llguidance. Also returns whether it was free of look-around."""
    plain = without_look_around(pattern)
    rewritten = "|".join(map(without_boundaries, branches(plain)))
    # (ab){n}a is a(ba){n}, and only the second is cheap enough to enforce beside a maxLength.
    return WORD_LIMIT.sub(r"\g<word>(?:\g<gap>\g<word>)\g<count>", rewritten), plain == pattern
