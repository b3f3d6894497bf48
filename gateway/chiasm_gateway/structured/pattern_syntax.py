"""Translates a JavaScript or Python regular expression into one that Rust's and PyPI's `regex` read alike."""

import re

HEX = "[0-9a-fA-F]"
ESCAPE = (
    rf"\\u[dD][89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}}|\\[ux]\{{{HEX}+\}}|\\x{HEX}{{2}}|\\u{HEX}{{4}}"
    rf"|\\U{HEX}{{8}}|\\0[0-7]{{0,2}}|\\c[A-Za-z]|\\[pP](?:\{{[^{{}}]*\}}|[A-Z])|\\."
)
POSIX = r"\[:\^?[a-z]+:\]"
# To Python a class may begin with a bare ], and to JavaScript [] and [^] are whole classes.
CLASS = rf"\[(?P<negated>\^?+)(?P<members>(?:\](?=\[\]|[^\[\]]*+\]))?(?:{POSIX}|\\.|[^\]\\])*+)\]"
TOKEN = re.compile(
    rf"""{CLASS}
    |(?P<kept>\(\?(?:P?<\w+>|P=\w+|<?[=!]|[a-zA-Z-]*:?)|\\[1-9bB]|[()|*+?.^$\[])
    |\\k<(?P<reference>\w+)>
    |(?P<count>\{{(?:\d+(?:,\d*)?|,\d+)\}})
    |{ESCAPE}|.""",
    re.DOTALL | re.VERBOSE,
)
MEMBER = f"{POSIX}|{ESCAPE}|."
RANGE = re.compile(f"({MEMBER})(?:-({MEMBER}))?", re.DOTALL)
SETS = {
    r"\d": "0-9",
    r"\w": "0-9A-Z_a-z",
    r"\D": r"\x00-\x2f\x3a-\U0010ffff",
    r"\W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\U0010ffff",
}
ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
CONTROLS = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}


def is_set(member: str) -> bool:
    return member in SETS or member[:2] in (r"\s", r"\S", r"\p", r"\P", "[:")


def code_of(written: str) -> int:
    if len(written) <= 2 and written != r"\0":
        return ord(CONTROLS.get(written[1], written[1]) if written[1:] else written)
    if written[1] == "0":
        return int(written[1:], 8)
    if written[1] == "c":
        return ord(written[2]) % 32
    if written.count("\\") == 2:  # a pair of surrogates
        return ord(bytes.fromhex(written.replace("\\u", "")).decode("utf-16-be"))
    return int(written[2:].strip("{}"), 16)


def literal(written: str) -> str:
    code = code_of(written)
    if code < 128 and chr(code).isprintable():
        return "\\" * (chr(code) in r"\.+*?()|[]{}^$&~-") + chr(code)
    return f"\\x{code:02x}" if code < 128 else f"\\U{code:08x}"


def members(written: str) -> str:
    """Translates the text between a character class's brackets."""

    def one(member: str) -> str:
        return SETS.get(member, member) if is_set(member) else literal(member)

    parts = []
    for first, last in RANGE.findall(written):
        dash = r"\-" if is_set(first) or is_set(last) else "-"
        parts.append(one(first) + (dash + one(last) if last else ""))
    return "".join(parts)


def portable(pattern: str) -> str:
    """Makes `\\d` and `\\w` ASCII, and escapes braces that are not counts and brackets within a class."""

    def translate(token: re.Match[str]) -> str:
        text = token[0]
        if token["members"]:
            return f"[{token['negated']}{members(token['members'])}]"
        if token["members"] == "":
            return r"[\s\S]" if token["negated"] else r"[^\s\S]"
        if token["kept"] or text == "\\":
            return text
        if token["reference"]:
            return f"(?P={token['reference']})"
        if token["count"]:
            return text.replace("{,", "{0,")
        if text in SETS:
            return f"[{'^' * text.isupper()}{SETS[text.lower()]}]"
        return ANCHORS.get(text) or (text if is_set(text) else literal(text))

    return TOKEN.sub(translate, pattern)
