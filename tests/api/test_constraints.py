"""Choices, regular expressions and grammars: which texts the request's grammar accepts."""

import asyncio
import itertools
import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import SamplingParams
from chiasm_core.settings import Api
from chiasm_gateway.conversation import BarePrompt, Chat, Constraint, Schema, Tool
from chiasm_gateway.structured import compile_job as job
from chiasm_gateway.structured.grammar import CompiledSchemas, GrammarCompiler, build_grammar
from chiasm_gateway.structured.reasoning import Reasoning, ReasoningMarkers
from chiasm_gateway.structured.tool_formats.json_format import plain_format

BYTES, TOOL_FORMAT = LLTokenizer("byte"), plain_format({})
OPENER, CLOSER = 257, 258
JSON = r"""
# A value, as a recursive grammar
root   ::= value
value  ::= ("[" ws (value ("," ws value)*)? "]" | "\"" [^"\\\x00-\x1F]* "\"" | number) ws
number ::= "-"? ([0-9] | [1-9] [0-9]{0,15})
ws     ::= | " " | "\n" [ \t]{0, 20}
"""
SUM = """
?start: sum
sum: NUMBER ("+" NUMBER)*  // such as 1 + 2
%import common.NUMBER
%ignore " "
"""


def chat_with(kind, value, **fields):
    return Chat([], SamplingParams(max_tokens=9), constraint=Constraint(kind, value, "field"), **fields)


def accepting(kind, value, thought=None, **fields):
    body, begins_blank = json.loads(job.constraint(json.dumps([kind, value]).encode()))
    shape = CompiledSchemas(constraint=body, begins_blank=begins_blank)
    start = LLMatcher(
        BYTES, build_grammar(chat_with(kind, value, **fields), TOOL_FORMAT, shape, thought), log_level=0
    )
    assert not start.get_error()

    def accepts(*parts):
        matcher = start.deep_copy()
        tokens = [token for part in parts for token in (part.encode() if isinstance(part, str) else [part])]
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        (
            "choice",
            ["a", "ab", '"/\\\n', "🦊 東京", "a.*", ""],
            ["a", "ab", '"/\\\n', "🦊 東京", ""],
            ["b", "aa"],
        ),
        ("regex", r"\d{3}-[A-C]", ["123-A"], ["123-D", "123-Ax", "١٢٣-A"]),
        ("regex", r"^(yes|no)$", ["yes", "no"], ["yesno", ""]),
        ("regex", "a/b\n.+?", ["a/b\nxy"], ["a/b\n"]),
        ("grammar", 'root ::= "left" | "right"', ["left", "right"], ["lef"]),
        ("grammar", '\ufeffroot ::= word "s"\r\nword ::= [a-z]+ # any\r\n', ["cats", "sss"], ["cat"]),
        ("grammar", r'root ::= "\u00e9\[" [&&~\]/-] . "\U0001F98A"', ["é[&\n🦊", "é[-a🦊"], ["é[aa🦊"]),
        ("grammar", 'root ::= a A start\n | "z"\na ::= "1"\nA ::= "2"\nstart ::= "("', ["12(", "z"], ["11("]),
        ("grammar", 'root ::= "a"{2}{1,2} b\nb ::= "b"+? |\nc ::= "c"', ["aa", "aaaabb"], ["aaa", "aac"]),
        ("grammar", JSON, ['[1, ["a b", -20],\n []]', "7"], ["[1,]", "[[]"]),
        ("grammar", SUM, ["1 + 2.5", "3"], ["1 +"]),
        ("grammar", 'greeting: "hi " name\nname: /[A-Z]/', ["hi A"], ["A"]),
    ],
    ids=lambda value: value if value in ("choice", "regex", "grammar") else "",
)
def test_a_constraint_accepts_exactly_its_language(kind, value, good, bad):
    accepts = accepting(kind, value, bare=BarePrompt("Go."))
    assert [text for text in good + bad if accepts(text)] == good


def test_gbnf_without_recursion_means_what_the_same_regular_expression_means():
    rng = random.Random(0)

    def random_rule(depth):
        if not depth:
            return rng.choice(
                [('"a"', "a"), ('"ab"', "(ab)"), ("[ab]", "[ab]"), ("[^a]", "[^a]"), ('""', "()")]
            )
        (a, x), (b, y) = random_rule(depth - 1), random_rule(rng.randrange(depth))
        joint, repeat = rng.choice(["", "|"]), rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}", "{2,}"])
        return f"({a} {joint} {b}){repeat}", f"({x}{joint}{y}){repeat}"

    texts = ["".join(letters) for n in range(5) for letters in itertools.product("ab", repeat=n)]
    for _ in range(40):
        (a, x), (b, y) = random_rule(2), random_rule(1)
        accepts = accepting("grammar", f"root ::= first {b}\nfirst ::= {a}", bare=BarePrompt("Go."))
        assert [*filter(accepts, texts)] == [text for text in texts if re.fullmatch(x + y, text)], (a, b)


def test_stripping_the_leading_space_never_removes_one_that_the_constraint_needs():
    plain, spaced = accepting("choice", ["a"]), accepting("choice", [" a"])
    assert [*filter(plain, ["a", " a", "  a"])] == ["a", " a"]
    assert [*filter(spaced, ["a", " a", "  a"])] == ["  a"]
    assert [*filter(accepting("grammar", SUM), ["1", " 1", "  1"])] == ["1", " 1"]


@pytest.mark.parametrize(
    ("kind", "value"), [("choice", ["1"]), ("grammar", JSON), ("grammar", SUM)], ids="abc"
)
def test_a_constraint_is_enforced_only_after_reasoning(kind, value):
    begun = accepting(kind, value, Reasoning(ReasoningMarkers(OPENER, CLOSER), begun=True))
    assert begun("Hm.", CLOSER, "\n\n1") and not begun("Hm.", CLOSER, "\n\nx") and not begun("1")
    optional = accepting(kind, value, Reasoning(ReasoningMarkers(OPENER, CLOSER), begun=False))
    assert optional("1") and optional(OPENER, "Hm.", CLOSER, "1") and not optional("Hm.")


@pytest.fixture(scope="module")
def grammars():
    return GrammarCompiler(Api(model="none", max_schema_bytes=10_000), TOOL_FORMAT)


@pytest.mark.parametrize(
    ("kind", "value", "why"),
    [
        ("choice", [], "at least one"),
        ("choice", ["x" * 10_000], "--max-schema-bytes"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(?=a)b", "look-around"),
        ("grammar", 'answer ::= "a"', "root is not defined"),
        ("grammar", "root ::= absent", "absent is not defined"),
        ("grammar", 'root ::= a\na ::= "b', "not closed (line 2)"),
        ("grammar", 'root ::= ("a"\nb ::= "b"', "root lacks a )"),
        ("grammar", r"root ::= [\d]", r"no escape \d"),
        ("grammar", 'root ::= "a"' + "?" * 5000, "too deeply nested"),
        ("grammar", "start: absent", "absent"),
        ("grammar", 'start: "a"\n}\nreply: %lark {\nstart: "b"', "2(1)"),
        ("grammar", "yes or no", "neither GBNF"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_constraint_is_refused_with_its_cause(grammars, kind, value, why):
    with pytest.raises(RequestError, match=re.escape(why)) as refusal:
        asyncio.run(grammars.compile(chat_with(kind, value)))
    assert (refusal.value.param, refusal.value.code) == ("field", "invalid_grammar")


def test_a_constraint_is_refused_beside_tools(grammars):
    with pytest.raises(RequestError, match="cannot be combined with tools"):
        asyncio.run(grammars.compile(chat_with("choice", ["a"], tools=[Tool("f", "", Schema({}, "tools"))])))
