"""A model's ordinary slips neither lose nor invent an argument or a call, in any tool-call format."""

import json
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from chiasm_core.protocol.messages import SamplingParams
from chiasm_gateway.answer.parsers import parser_for
from chiasm_gateway.answer.tool_parser import ToolParser
from chiasm_gateway.conversation import Chat, Schema, Tool
from chiasm_gateway.structured.grammar import CompiledSchemas, build_grammar, lark_grammar
from chiasm_gateway.structured.reasoning import Reasoning, ReasoningMarkers
from chiasm_gateway.structured.tool_formats.format import CONTROL
from chiasm_gateway.structured.tool_formats.gemma_format import gemma_format
from chiasm_gateway.structured.tool_formats.json_format import json_format, mistral_format, plain_format
from chiasm_gateway.structured.tool_formats.xml_format import xml_format
from tests.api.test_call_properties import compiled, joined
from tests.support import tiny

SPECIAL = ["</s>", "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
SPECIAL += ["<|tool_call>", "<tool_call|>", '<|"|>']
TOKENIZER = tiny.byte_tokenizer(SPECIAL, eos_token="</s>")
ADDED = TOKENIZER.get_added_vocab()
VOCABULARY = from_tokenizer(TOKENIZER)
TEXTS = ["x", "a b", "12", "<p>東</p>", "a\n\nb\n", '{"a": 1,', "<parameters>\n</function >", " \\ 🦊"]
PAIR = {"type": "object", "properties": {"y": {"type": "integer"}, "x": {"type": "string"}}}
PARAMETERS = {  # each one's schema, and its possible values
    "path": ({"type": "string"}, ["", *TEXTS]),
    "name": ({"type": "string", "minLength": 1, "maxLength": 5000}, TEXTS),
    "note": ({"type": "string", "maxLength": 500}, ["", *TEXTS]),
    "id": ({"type": "string", "pattern": "^[a-z]+$"}, ["abc"]),
    "mode": ({"enum": ["r", "rw"]}, ["r", "rw"]),
    "offset": ({"type": "integer", "minimum": 0}, [0, 12]),
    "limit": ({"type": ["number", "string", "null"]}, [0.5, "all", None]),
    "force": ({"type": "boolean"}, [True, False]),
    "points": ({"type": "array", "items": PAIR}, [[], [{"x": "a", "y": 1}, {"y": 2, "x": ""}]]),
}


def write_xml(rng, name, arguments):
    elements = []
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        start = "\n" if not text or rng.random() < 0.8 else ""
        ends = ["\n</parameter>\n", "\n</parameter>", "\n</parameter> \n", "\n</parameter>\n\n", "\n"]
        ends += [] if text.endswith("\n") else ["</parameter>\n", "</parameter>"]
        elements.append(f"<parameter={key}>{start}{text}{rng.choice(ends + [''] * (not text))}")
    return f"<tool_call>\n<function={name}>\n{''.join(elements)}</function>\n</tool_call>"


def dumps(rng, value):
    style = rng.choice([{}, {"separators": (",", ":")}, {"indent": 2}])
    return json.dumps(value, ensure_ascii=False, **style)


def write_object(rng, name, arguments):
    return f'{{"name": "{name}", "arguments": {dumps(rng, arguments)}}}'


def write_json(rng, name, arguments):
    newline = rng.choice(["\n", ""])
    return f"<tool_call>{newline}{write_object(rng, name, arguments)}{newline}</tool_call>"


def write_gemma(rng, name, arguments):
    space = rng.choice(["", " "])

    def write(value):
        if isinstance(value, dict):
            return "{" + f",{space}".join(f"{key}:{space}{write(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + f",{space}".join(map(write, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    return f"<|tool_call>call:{name}{write(arguments)}<tool_call|>"


def each(write):
    return lambda rng, calls: "".join(write(rng, *call) for call in calls)


FORMATS = {
    "xml": (xml_format(ADDED, pythonic=False), each(write_xml)),
    "json": (json_format(ADDED), each(write_json)),
    "plain": (plain_format({}), each(write_json)),
    "gemma": (gemma_format(ADDED), each(write_gemma)),
    "mistral": (mistral_format(ADDED), each(lambda rng, f, a: f"[TOOL_CALLS]{f}[ARGS]{dumps(rng, a)}")),
    "mistral's list": (
        mistral_format({"[TOOL_CALLS]": ADDED["[TOOL_CALLS]"]}),
        lambda rng, calls: f"[TOOL_CALLS][{', '.join(write_object(rng, *call) for call in calls)}]",
    ),
}


def bytes_of(token):
    return VOCABULARY.decode_bytes([token])


def encode(name, text):
    """The plain format's tags are text."""
    pieces = text.replace("tool_call>", "tool\0_call>").split("\0") if name == "plain" else [text]
    return [token for piece in pieces for token in TOKENIZER.encode(piece, add_special_tokens=False)]


def accepts(grammar, tokens):
    """Computes a mask for each token, as a decoder does, since that is where llguidance meets its limits."""
    matcher = LLMatcher(VOCABULARY, grammar, log_level=0)
    for token in tokens:
        allowed = matcher.compute_logit_bias()[token]
        assert not matcher.get_error()
        if not allowed:
            return False
        matcher.consume_token(token)
    return matcher.is_accepting()


def random_call(rng):
    keys = rng.sample([*PARAMETERS], rng.randrange(5))
    return rng.choice(["read", "read.all"]), {key: rng.choice(PARAMETERS[key][1]) for key in keys}


@pytest.mark.parametrize("name", FORMATS)
def test_calls_with_slips_pass_the_grammar_and_are_parsed_as_the_model_meant_them(name):
    tool_format, write = FORMATS[name]
    prompter = SimpleNamespace(
        tool_format=tool_format, bytes_of=bytes_of, is_special=VOCABULARY.is_special_token
    )
    reasoning = Reasoning(ReasoningMarkers(ADDED["<think>"], ADDED["</think>"]), begun=True)
    for seed in range(40):
        rng = random.Random(f"{name} {seed}")
        calls = [random_call(rng) for _ in range(rng.randint(1, 2))]
        named = [*PARAMETERS][: rng.choice([9, 9, 5])]  # the others are additional properties
        schema = {"type": "object", "properties": {key: PARAMETERS[key][0] for key in named}}
        schema |= {"additionalProperties": len(named) < 9}
        schema |= {"required": [key for key in named if all(key in call[1] for call in calls)][:1]}
        arguments = dict.fromkeys(["read", "read.all"], compiled(tool_format, schema))
        tools = [Tool(function, "", Schema(schema, "")) for function in arguments]
        chat = Chat([], SamplingParams(1), tools=tools, must_call=seed % 3 == 0)

        thoughts = ["Hm.</think>", *(["Hm."] if tool_format.tokens else [])]
        if len(tool_format.tokens) > 1:
            draft, opener = write(rng, calls), TOKENIZER.decode(tool_format.tokens[:1])
            thoughts += [f"{draft} Yes.</think>", f"Use {opener} now.</think>", f"Use {opener} now."]
            thoughts += [] if chat.must_call else [f"{draft[:30]}</think>"]
        text = write(rng, calls)
        tokens = encode(name, (thought := rng.choice(thoughts)) + text)
        grammar = build_grammar(chat, tool_format, CompiledSchemas("", arguments), reasoning)
        assert accepts(grammar, tokens), thought + text

        parser = parser_for(chat, prompter, arguments, reasoning)
        parsed = [parser.add(token, token is None) for token in [*tokens, None]]
        found = joined([delta for _, _, deltas in parsed for delta in deltas])
        assert [(function, json.loads(values)) for function, values in found] == calls, thought + text
        assert not any(content for _, content, _ in parsed)

        # The same calls must come out wherever the tokens are cut, and if they are not cut at all.
        data = b"".join(CONTROL if prompter.is_special(t) else bytes_of(t) for t in encode(name, text))
        cuts = [0, *sorted(rng.choices(range(len(data)), k=rng.choice([0, 20]))), len(data)]
        parser = ToolParser(tool_format, arguments, after_text=True)
        assert joined([d for a, b in pairwise(cuts) for d in parser.add(data[a:b], False)[1]]) == found


@pytest.mark.parametrize(
    ("strict", "text", "allowed"),
    [
        (False, '{"c": 1, "a": 2}', True),
        (False, '{"c": 1}', False),
        (False, '{"a": 1, "c": 1, "a": 1}', False),
        (False, '{"a": 1, "d": 1}', False),
        (True, '{"c": 1, "a": 2}', False),
        (True, '{"a": 2, "c": 1}', True),
    ],
)
def test_json_keys_come_once_each_in_any_order_unless_the_tool_is_strict(strict, text, allowed):
    schema = {"type": "object", "properties": {key: {"type": "integer"} for key in "abc"}, "required": ["a"]}
    arguments = compiled(json_format(ADDED), schema, strict)
    assert accepts(lark_grammar(arguments.start, arguments.rules), encode("json", text)) == allowed


@pytest.mark.parametrize(
    "keywords", [{"minLength": 200}, {"minLength": 100, "maxLength": 9999, "pattern": "a"}]
)
def test_a_long_bounded_xml_string_stays_within_llguidances_limits(keywords):
    schema = {"type": "object", "properties": {"v": {"type": "string"} | keywords}}
    arguments = compiled(xml_format(ADDED, pythonic=False), schema)
    grammar = lark_grammar(arguments.start, arguments.rules)
    assert accepts(grammar, encode("xml", f"<parameter=v>\n{'a b ' * 60}</parameter>\n"))
    assert not accepts(grammar, encode("xml", "<parameter=v>\na\n</parameter>\n"))


@pytest.mark.parametrize(("count", "keys"), [(1, ["other", "p0"]), (300, ["p299", "other", "p0", "p70"])])
def test_json_keys_come_in_any_order_in_narrow_and_wide_open_objects(count, keys):
    properties = {f"p{n}": {"type": "integer"} for n in range(count)}
    schema = {"type": "object", "properties": properties, "additionalProperties": True}
    arguments = compiled(json_format(ADDED), schema)
    text = json.dumps(dict.fromkeys(keys, 1))
    assert accepts(lark_grammar(arguments.start, arguments.rules), encode("json", text))
