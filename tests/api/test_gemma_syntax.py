"""Gemma 4's reasoning channel and tool calls, whose markers are special tokens."""

import json
import random
from itertools import product

import jsonschema
import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.protocol.messages import SamplingParams
from chiasm_decoder.runner.sampling.grammar import read_tokenizer
from chiasm_gateway.answer.parsers import parser_for
from chiasm_gateway.conversation import Chat, Message
from chiasm_gateway.structured.grammar import CompiledSchemas, build_grammar, lark_grammar
from chiasm_gateway.structured.reasoning import Reasoning
from chiasm_gateway.structured.schemas import as_object
from tests.api.test_call_properties import ENDINGS, KEYS, compiled, joined, random_tool, sample
from tests.support.requests import user
from tests.support.script import prompter_of, scripted, tokens_of
from tests.support.stack import served
from tests.support.tiny_gemma4 import gemma4

TEMPLATE = """
{%- macro value(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ '{' }}
{%- for key, item in x | dictsort %}{{ key }}:{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}
{%- else %}{{ x | tojson }}{% endif %}{% endmacro %}
{{- bos_token }}{{ '<|think|>' if enable_thinking }}
{%- for tool in tools or [] %}<|tool>{{ tool.function | tojson }}<tool|>{% endfor %}
{%- for m in messages %}
{%- set said %}{% if m.content is string %}{{ m.content }}{% else %}
{%- for p in m.content %}{{ '<|image|>' if p.type == 'image' else p.text }}{{ ' ' if m.role == 'system' }}
{%- endfor %}{% endif %}{% endset %}
{%- if m.role == 'tool' %}<|tool_response>{{ said }}<tool_response|>{% else %}<|turn>{{ m.role ~ '\n' }}
{%- if m.reasoning_content %}<|channel>thought{{ '\n' ~ m.reasoning_content }}<channel|>{% endif %}
{%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}
{{- value(c.function.arguments) }}<tool_call|>
{%- endfor %}{{ said }}{{ '<turn|>' if not m.tool_calls }}{% endif %}{% endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model
{{ '<|channel>thought\n<channel|>' if not enable_thinking }}
{%- elif add_generation_prompt and enable_thinking %}<|channel>thought{{ '\n' }}{% endif %}"""
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1}, "maxItems": 3},
        "at": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "boolean"}], "items": False},
        "units": {"type": "object", "properties": {"heat": {"enum": ["C", "F", None]}}},
    },
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather.get", "parameters": SCHEMA}}]
CALL = (
    '<|tool_call>call:weather.get{units:{heat:null},city:<|"|>東京, "x"}\n\\<|"|>,days:[1,2],at:[0.5,true]}'
    "<tool_call|>"
)
ARGUMENTS = {"units": {"heat": None}, "city": '東京, "x"}\n\\', "days": [1, 2], "at": [0.5, True]}
THOUGHT = "<|channel>thought\nIt may rain.\n<channel|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = gemma4(tmp_path_factory.mktemp("gemma"), "dense")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with served(folder) as client:
        yield client


def ask(client, script, *earlier, **fields):
    with scripted(client, script):
        reply = client.chat(user("Weather?"), *earlier, ignore_eos=False, max_tokens=300, **fields)
    message = reply["choices"][0]["message"]
    calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (THOUGHT + "Take a hat.", {}, ("It may rain.", "Take a hat.", [])),
        ("<|channel>thought\nthoughts<channel|>Yes.", {}, ("thoughts", "Yes.", [])),
        (
            THOUGHT + "One moment." + CALL + CALL,
            {"tools": TOOLS},
            ("It may rain.", "One moment.", [ARGUMENTS] * 2),
        ),
        (THOUGHT + CALL, {"tools": TOOLS, "tool_choice": "required"}, ("It may rain.", None, [ARGUMENTS])),
        ("<|channel>thought\nHm." + CALL, {"tools": TOOLS}, ("Hm.", None, [ARGUMENTS])),
        (THOUGHT + "A" + THOUGHT + "B", {}, ("It may rain.\n\nIt may rain.", "AB", [])),
        (THOUGHT * 2 + CALL, {"tools": TOOLS}, ("It may rain.\n\nIt may rain.", None, [ARGUMENTS])),
        (
            THOUGHT + '{"a": 1}',
            {"response_format": {"type": "json_object"}},
            ("It may rain.", '{"a": 1}', []),
        ),
    ],
    ids=[
        "text",
        "label",
        "calls",
        "a forced call",
        "an unclosed block",
        "two blocks",
        "two and a call",
        "a schema",
    ],
)
def test_reasoning_is_separated_from_content_and_calls(client, script, fields, expected):
    assert ask(client, script, reasoning_effort="high", **fields) == expected


def test_a_system_message_is_written_as_transformers_writes_a_string(folder):
    turns = [("system", "Be brief."), ("user", "Weather?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)
    found = prompter_of(str(folder)).encode([Message(role, [text]) for role, text in turns], 4096)
    assert found == expected["input_ids"]


def test_reasoning_is_parsed_even_if_thinking_is_off(client):
    for fields in ({}, {"tools": TOOLS}):
        assert ask(client, THOUGHT + "Yes.", **fields) == ("It may rain.", "Yes.", [])
    assert ask(client, CALL, tools=TOOLS) == (None, None, [ARGUMENTS])


def test_the_prompt_opens_reasoning_after_a_tool_result(client, folder):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "weather.get", "arguments": '{"city": "<|\\"|>"}'},
    }
    earlier = [
        {"role": "assistant", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain."},
    ]
    found = ask(client, "thought\nWet.<channel|>Rain.", *earlier, tools=TOOLS, reasoning_effort="high")
    assert found == ("thought\nWet.", "Rain.", [])
    sequence, prompter = client.stack.sequences[-1], prompter_of(str(folder))
    prompt = sequence.tokens[: sequence.prompt_length]
    assert b"Ask.<channel|><|tool_call>call:weather.get{city:" in b"".join(map(prompter.bytes_of, prompt))
    assert prompt.count(tokens_of(prompter, '<|"|>')[0]) == 2  # the typed one is text


def test_every_output_that_the_grammar_allows_parses_as_valid_tool_calls(folder):
    prompter, vocabulary = prompter_of(str(folder)), read_tokenizer(Checkpoint.open(str(folder)))
    endings = ['<|"|>', "}", "]", "x:", "<tool_call|>", "<channel|>", "1", *(f",{key}:" for key in KEYS)]
    endings += ['<|"|>', "}"] * len(ENDINGS)
    words = [*endings[: len(ENDINGS)], "null", "-0.5", "🦊", "<|tool_call>", *'\n\\[{ ",:']
    syntax, phrases, ended = prompter.tool_format, [tokens_of(prompter, word) for word in words], 0
    for seed in range(100):
        rng = random.Random(seed)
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
        if (
            tokens := sample(
                rng, vocabulary, build_grammar(chat, syntax, CompiledSchemas("", held), thought), phrases
            )
        ) is None:
            continue
        ended += 1
        reader = parser_for(chat, prompter, held, thought)
        calls = joined([piece for token in [*tokens, None] for piece in reader.add(token, token is None)[2]])
        assert calls
        for name, text in calls:
            checker = jsonschema.FormatChecker()
            validator = jsonschema.Draft202012Validator(tools[name].parameters.value, format_checker=checker)
            validator.validate(json.loads(text))
    assert ended > 60  # a random walk may add keys or calls for ever


def test_an_array_has_just_the_lengths_that_its_schema_allows(folder):
    prompter, vocabulary = prompter_of(str(folder)), read_tokenizer(Checkpoint.open(str(folder)))
    number = {"type": "integer"}
    for leading, rest, least, most in product(range(3), [number, False], range(4), [0, 1, 2, 3, None]):
        array = {"type": "array", "prefixItems": [number] * leading, "items": rest, "minItems": least}
        schema = {"type": "object", "properties": {"a": array | ({} if most is None else {"maxItems": most})}}
        held = compiled(prompter.tool_format, schema)
        for length in range(5):
            tokens = tokens_of(prompter, f"{{a:[{','.join('1' * length)}]}}")
            matcher = LLMatcher(vocabulary, lark_grammar(held.start, held.rules), log_level=0)
            expected = jsonschema.Draft202012Validator(schema).is_valid({"a": [1] * length})
            assert not matcher.get_error() and matcher.consume_tokens(tokens) == expected
