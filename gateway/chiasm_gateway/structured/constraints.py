"""Translates a list of choices, a regular expression or a user's grammar into llguidance's Lark."""

import re

from llguidance import gbnf_to_lark as gbnf

from chiasm_gateway.sandbox import JobRefused
from chiasm_gateway.structured.pattern_syntax import portable
from chiasm_gateway.structured.patterns import regex

LARK_RULE = re.compile(r"^[ \t]*[?!]?(_?[a-z][\w-]*)[ \t]*(?:\[[^\]\n]*\])?[ \t]*:", re.MULTILINE)
GBNF_START = re.compile(r"(\s|#[^\r\n]*+)*+[\w-]+\s*::=")
GBNF_TOKEN = re.compile(
    r"""\#[^\r\n]* | (?P<name>[\w-]+)(?P<head>\s*::=)?
    | (?P<atom>"(?:\\.|[^"\\])*+" | \[(?:\\.|[^\]\\])*+\] | \.)
    | (?P<repeat>[*+?] | \{\s*\d+\s*(?:,\s*\d*\s*)?\}) | (?P<other>\S)""",
    re.DOTALL | re.VERBOSE,
)
CHARACTER = r"(?s:\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.)"
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
STRAY = {'"': "a string is not closed", "[": "a class is not closed", "<": "tokens cannot be named"}


def as_lark(kind: str, value: str | list[str]) -> str:
    if not isinstance(value, str):
        if not value:
            raise JobRefused("it needs at least one string")
        literals = (f"/({''.join(map(escaped, choice))})/" for choice in value)
        return f"start: CHOICE\nCHOICE: {' | '.join(literals)}"
    if kind == "regex":
        return f"start: {regex(portable(value) or '()')}"
    value = value.removeprefix("\ufeff")
    if GBNF_START.match(value):
        try:
            return gbnf_as_lark(value)
        except RecursionError:
            raise JobRefused("it is too deeply nested") from None
    if not (rules := LARK_RULE.findall(value)):
        raise JobRefused('it is neither GBNF (root ::= "a") nor Lark (start: "a")')
    return value if "start" in rules else f"{value}\nstart: {rules[0]}"


def escaped(character: str) -> str:
    """Spells a character, or one of GBNF's escapes, for a regular expression."""
    if len(character) == 2 and character[1].isalnum() and character[1] not in ESCAPES:
        raise JobRefused(f"GBNF has no escape {character}")
    if len(character) == 2:
        character = ESCAPES.get(character[1], character[1])
    return f"\\x{{{int(character[2:], 16) if character[2:] else ord(character):x}}}"


def atom_regex(atom: str) -> str:
    """The regular expression for a GBNF string, class or dot."""
    if atom[0] != "[":
        return "(?s:.)" if atom == "." else f"({''.join(map(escaped, re.findall(CHARACTER, atom[1:-1])))})"
    ranges = re.findall(f"({CHARACTER})(?:-({CHARACTER}))?", atom[1:-1].removeprefix("^"))
    members = ("-".join(map(escaped, filter(None, ends))) for ends in ranges)
    return f"[{'^' * (atom[1] == '^')}{''.join(members)}]"


def simplified_gbnf(grammar: str) -> tuple[str, list[str]]:
    """Rewrites GBNF into the subset that llguidance reads as llama.cpp does.

    llguidance misreads `\\u` escapes, `.`, names that differ only in case, a line that begins with `|`, and
    two repetitions in a row. So rules are numbered, and each atom becomes `[N]`, an index into `regexes`.
    """
    numbers, defined, regexes = {"root": 0}, list[str](), list[str]()
    groups: list[list[str]] = [["root ::= (r0"]]  # the items of the grammar, then of each open parenthesis
    for token in GBNF_TOKEN.finditer(grammar):
        text, items = token[0], groups[-1]
        if token["head"] and len(groups) > 1:
            break
        if name := token["name"]:
            number = numbers.setdefault(name, len(numbers))
            items.append(f")\nr{number} ::= (" if token["head"] else f"r{number}")
            defined += [name] if token["head"] else []
        elif token["atom"]:
            items.append(f"[{len(regexes)}]")
            regexes.append(atom_regex(text))
        elif token["repeat"] and items and items[-1][-1] not in "(|":
            items[-1] = f"({items[-1]}){text}"
        elif text == "(":
            groups.append([])
        elif text == ")" and len(groups) > 1:
            groups[-2].append(f"({' '.join(items)})")
            groups.pop()
        elif text == "|":
            items.append(text)
        elif text[0] != "#":
            line = grammar.count("\n", 0, token.start()) + 1
            raise JobRefused(f"{STRAY.get(text, f'{text} is not expected')} (line {line})")
    if len(groups) > 1:
        raise JobRefused(f"the rule {defined[-1][:100]} lacks a )")
    if missing := set(numbers).difference(defined):
        raise JobRefused(f"the rule {min(missing)[:100]} is not defined")
    return " ".join([*groups[0], ")"]), regexes


def gbnf_as_lark(grammar: str) -> str:
    """Rules without recursion become single terminals, which match exactly as regular expressions do."""
    simplified, regexes = simplified_gbnf(grammar)
    rules = gbnf.GrammarParser().parse(simplified)
    gbnf.resolve(rules)
    lines: list[str] = []

    def extract_terminals(node: gbnf.ASTNode, in_terminal: bool) -> None:
        """Repeating single characters in the parser exceeds llguidance's limits on a real vocabulary."""
        extracts = isinstance(node, gbnf.RepetitionNode) and not in_terminal and node.is_terminal()
        for child in node.children():
            extract_terminals(child, in_terminal or extracts)
        if isinstance(node, gbnf.RepetitionNode):
            node.node = gbnf.RuleRefNode(f"({node.node.top_str()})")  # exactly one pair of parentheses
            if extracts:
                lines.append(f"G{len(lines)}: {node}")
                node.node, node.min_times, node.max_times = gbnf.RuleRefNode(f"G{len(lines) - 1}"), 1, 1

    for rule in rules.values():
        extract_terminals(rule, rule.rule_is_terminal)
        lines.append(str(rule))
    return re.sub(r"/\[(\d+)\]/", lambda atom: f"/{regexes[int(atom[1])]}/", "\n".join(lines))
