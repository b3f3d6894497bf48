"""Every output that a tool grammar allows is parsed into arguments that meet the tool's schema."""

import json
import random
import re
from datetime import date, datetime, time
from ipaddress import IPv4Address, IPv6Address
from itertools import pairwise
from uuid import UUID

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from chiasm_core.protocol.messages import SamplingParams
from chiasm_core.settings import Api
from chiasm_gateway.answer.parsers import parser_for
from chiasm_gateway.answer.tool_parser import ToolParser
from chiasm_gateway.conversation import Chat, Schema, Tool
from chiasm_gateway.serving.model import load_model
from chiasm_gateway.structured.dialects import normalised
from chiasm_gateway.structured.grammar import CompiledSchemas, build_grammar
from chiasm_gateway.structured.patterns import FORMATS
from chiasm_gateway.structured.reasoning import Reasoning
from chiasm_gateway.structured.schemas import as_object, enforceable_part
from chiasm_gateway.structured.tool_formats.format import CONTROL
from tests.support.script import tokens_of
from tests.support.thinking import TEMPLATES

SEEDS = 60
KEYS = ["a", "ab", "a b", 'q"', "東", "x>y", "type", "$ref", "<think>"]
CONSTANTS = [
    "",
    "a",
    "a\nb",
    "1",
    "null",
    "None",
    "True",
    "[",
    "{a",
    1,
    -2.5,
    True,
    False,
    None,
    [1],
    {"a": 1},
]
ENDINGS = [*["\n</parameter>\n"] * 4, "</function>", "</tool_call>", "</think>", '"', "]", "}", "x>\n"]
ENDINGS += [f"<parameter={key}>\n" for key in KEYS]
PHRASES = [
    *ENDINGS,
    "</parameter>\n",
    "\n<parameter=",
    "\n</function>",
    "\n</parameter>",
    "<tool_call>",
    "null",
    "None",
    "True",
    "12",
    "-0.5",
    "🦊",
    *"\n\\[{ ",
]


def compiled(tool_format, schema, strict=False):
    return tool_format.enforce(json.dumps(enforceable_part(normalised(schema))[0]), strict)


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    leaves = [
        {"type": "string"},
        {"type": "string", "minLength": rng.randrange(3), "maxLength": rng.randrange(3, 20)},
        {"type": "string", "minLength": rng.randrange(30)},
        {"type": "string", "pattern": "[x<]", "maxLength": rng.randrange(20, 40)},
        {"type": "string", "pattern": rng.choice([r"^[a-c/]{2}\d$", "^a$|^[|(]b", "x"])},
        {"type": "string", "format": rng.choice(["date", "ipv4", "uuid"])},
        {"type": "integer", "minimum": rng.randrange(-9, 20), "maximum": 99},
        {"type": "number", "minimum": 0, "maximum": 10},
        {"type": rng.sample(["string", "integer", "boolean", "null"], rng.randrange(1, 4))},
        {"enum": rng.sample(CONSTANTS, rng.randrange(1, 6))},
        {"const": rng.choice(CONSTANTS)},
        {"$ref": rng.choice(["#/$defs/Node", "#/$defs/Word"])},
        {},
    ]
    if not depth or rng.random() < 0.5:
        return rng.choice(leaves)
    return rng.choice(
        [
            {"type": "array", "items": inner(), "maxItems": 2},
            {"anyOf": [inner(), inner()]},
            {"anyOf": [inner(), {"type": "string"}]},
            random_object(rng, depth - 1),
        ]
    )


def random_object(rng, depth):
    keys = rng.sample(KEYS, rng.randrange(1, 5))
    others = {"additionalProperties": random_schema(rng, 0)} if rng.random() < 0.15 else {}
    properties = {key: random_schema(rng, depth) for key in keys}
    return {"type": "object", "properties": properties, "required": keys[rng.randrange(3) :]} | others


def random_tool(rng, name):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    schema = random_object(rng, 2) | {"$defs": {"Node": node, "Word": {"type": "string", "maxLength": 3}}}
    if rng.random() < 0.2:
        schema["anyOf"] = [{"required": [key]} for key in schema["properties"]]
    return Tool(name, "", Schema(schema, ""))


@pytest.fixture(scope="module")
def vocabulary(thinking_model):
    return from_tokenizer(AutoTokenizer.from_pretrained(thinking_model))


def sample(rng, vocabulary, grammar, phrases):
    """Samples random tokens and awkward phrases that the grammar allows. Returns None if it never ends."""
    matcher, tokens, wanted = LLMatcher(vocabulary, grammar, log_level=0), [], []
    while len(tokens) < 1500:
        assert not matcher.get_error()
        if matcher.is_stopped() or (matcher.is_accepting() and rng.random() < 0.3):
            return tokens
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        allowed = [token for token in allowed if token != vocabulary.eos_token]
        assert allowed, (matcher.get_error(), vocabulary.decode_bytes(tokens))
        if not (wanted and wanted[0] in allowed):
            wanted = rng.choice(phrases if len(tokens) < 250 else phrases[: len(ENDINGS)])
        token, *wanted = wanted if wanted[0] in allowed and rng.random() < 0.98 else [rng.choice(allowed)]
        matcher.consume_token(token)
        tokens.append(token)
    return None


def joined(pieces):
    texts = {}
    for piece in pieces:
        texts[piece.index, piece.name] = texts.get((piece.index, piece.name), "") + piece.arguments
    assert sum(piece.first for piece in pieces) == sum(piece.last for piece in pieces) == len(texts)
    return [(name, text) for (_, name), text in texts.items()]


def no_key_twice(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@pytest.mark.parametrize("template", ["xml", "xml, off by default", "json, may think"])
def test_every_output_that_the_grammar_allows_parses_as_valid_tool_calls(
    thinking_model, vocabulary, template
):
    prompter = load_model(Api(model=str(thinking_model), chat_template=TEMPLATES[template])).prompter
    syntax, phrases, ended = prompter.tool_format, [tokens_of(prompter, phrase) for phrase in PHRASES], 0
    for seed in range(SEEDS):
        rng = random.Random(f"{template} {seed}")
        tools = {name: random_tool(rng, name) for name in ("f", "f.g")}
        chat = Chat(
            [], SamplingParams(1), tools=[*tools.values()], must_call=True, parallel_calls=seed % 4 == 0
        )
        held = {
            n: compiled(syntax, as_object(t.parameters.value), strict=seed % 3 == 0) for n, t in tools.items()
        }
        thought = rng.choice(
            [None, Reasoning(prompter.reasoning_markers, True), Reasoning(prompter.reasoning_markers, False)]
        )
        tokens = sample(
            rng, vocabulary, build_grammar(chat, syntax, CompiledSchemas("", held), thought), phrases
        )
        if tokens is None:
            continue
        ended += 1

        reader = parser_for(chat, prompter, held, thought)
        calls = joined([piece for token in [*tokens, None] for piece in reader.add(token, token is None)[2]])
        assert calls
        for name, text in calls:
            arguments = json.loads(text, object_pairs_hook=no_key_twice if "xml" in template else None)
            checker = jsonschema.FormatChecker()
            jsonschema.Draft202012Validator(tools[name].parameters.value, format_checker=checker).validate(
                arguments
            )

        if not thought:
            data = b"".join(CONTROL if t in syntax.tokens else prompter.bytes_of(t) for t in tokens)
            cuts = [0, *sorted(rng.choices(range(len(data)), k=rng.randrange(20))), len(data)]
            parser = ToolParser(syntax, held, after_text=True)
            pieces = [p for a, b in pairwise(cuts) for p in parser.add(data[a:b], False)[1]]
            assert joined(pieces) == calls
    assert ended > 0.75 * SEEDS  # a random walk may add parameters or calls for ever


@pytest.mark.parametrize(
    ("name", "parse"),
    [
        ("date", date.fromisoformat),
        ("time", time.fromisoformat),
        ("date-time", datetime.fromisoformat),
        ("ipv4", IPv4Address),
        ("ipv6", IPv6Address),
        ("uuid", UUID),
    ],
)
def test_strings_sampled_from_a_format_regex_parse_in_python(vocabulary, name, parse):
    rng, phrases = (
        random.Random(name),
        [vocabulary.tokenize_str(text) for text in ("02-29", "::", "31", "9")],
    )
    for _ in range(100):
        parse(vocabulary.decode_str(sample(rng, vocabulary, f"start: /{FORMATS[name]}/", phrases)))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("duration", ["P1Y2M3DT4H5M6S", "PT5M", "P2W"], ["P", "PT", "P1S"]),
        ("email", ["a.b+c@d-e.org"], ["a@", ".a@b.c", "a b@c.d"]),
        ("hostname", ["a", "a-1.b"], ["-a", "a..b"]),
        ("uri", ["https://a.b/c?d=%20#e", "urn:a"], ["a/b", "a:b c", "a:%"]),
        ("ipv6", ["::", "::1", "1::", "1:2:3:4:5:6:7:8"], ["1:2", "1::2::3"]),
    ],
)
def test_a_format_regex_accepts_valid_strings_and_rejects_invalid_ones(name, good, bad):
    assert [text for text in good + bad if re.fullmatch(FORMATS[name], text)] == good
