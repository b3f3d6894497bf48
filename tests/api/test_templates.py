"""How conversations are fitted to the habits of published chat templates, without a server."""

import json

import pytest

from chiasm_core.protocol.messages import SamplingParams
from chiasm_gateway.answer.parsers import parser_for
from chiasm_gateway.conversation import Call, Chat, Message, Schema, Tool
from chiasm_gateway.prompt.template import Template
from chiasm_gateway.prompt.tool_schemas import with_plain_types
from chiasm_gateway.structured.reasoning import reasoning_after
from tests.support import tiny, tiny_pixtral
from tests.support.script import prompter_of, tokens_of

# Like Gemma 4's: results come before a message's text, and a parameter shows only its plain type.
TEXT_LAST = """
{%- for t in tools or [] %}{{ t.function.description }}
{%- for key, p in t.function.parameters.get('properties', {}).items() %}{{ key }}:{{ p.type }}{% endfor %}
{%- endfor %}
{%- for m in messages if m.role != 'tool' %}
{%- if m.tool_calls %}[call][{{ messages[messages.index(m) + 1].content }}]{% endif %}
{{- m.content }}{{ '[end]' if m.content and not (loop.nextitem and loop.nextitem.role == m.role) }}
{%- endfor %}"""
STRINGS = "{% for m in messages %}{{ m.role }}:{{ m.content + ';' }}{% endfor %}"
FIRST_PART = "{% for m in messages %}{{ m.role }}:{{ m.content[0].text }};{% endfor %}"
ALL_PARTS = "{% for m in messages %}{{ m.role }}:{{ m.content | join('+', attribute='text') }};{% endfor %}"
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


def render(source, *messages, tools=()):
    return Template(source, {}, "<image>").render(messages, tools, {})[0]


@pytest.mark.parametrize(("source", "system"), [(STRINGS, "A\nB"), (FIRST_PART, "A\nB"), (ALL_PARTS, "A+B")])
def test_text_parts_are_joined_by_a_newline_unless_the_template_takes_parts(source, system):
    assert render(source, Message("system", ["A", "B"]), Message("user", ["C"])) == f"system:{system};user:C;"


def test_the_model_speaks_next_after_its_text_its_call_and_the_result():
    history = Message("assistant", ["Wait."], [Call("1", "f", "{}")]), Message("tool", ["Rain."], call_id="1")
    assert render(TEXT_LAST, Message("user", ["Q"]), *history) == "Q[end]Wait.[call][Rain.]"


def test_a_template_that_shows_only_plain_types_is_given_them():
    tool = Tool("f", "", Schema({"properties": {"a": {"$ref": "#/$defs/P"}}, "$defs": {"P": POINT}}, ""))
    assert render(TEXT_LAST, Message("user", ["Q"]), tools=[tool]) == "a:objectQ[end]"


def tagged(name):
    return {
        "type": "object",
        "properties": {"kind": {"const": name}, name: POINT},
        "required": ["kind", name],
    }


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        (POINT, POINT),
        ({"$ref": "#/$defs/P", "description": "d"}, POINT | {"description": "d"}),
        ({"anyOf": [{"allOf": [{"$ref": "#/$defs/P"}]}, {"type": "null"}]}, POINT | {"nullable": True}),
        ({"type": ["string", "null"]}, {"type": "string", "nullable": True}),
        ({"type": ["string", "integer"]}, {"type": "string or integer"}),
        ({"type": "array", "items": {"$ref": "#/$defs/P"}}, {"type": "array", "items": POINT}),
        ({"$ref": "#"}, {"type": "object", "properties": {}}),
        (
            {"oneOf": [tagged("a"), tagged("b")]},
            {
                "type": "object",
                "properties": {"kind": {"type": "string", "enum": ["a", "b"]}, "a": POINT, "b": POINT},
                "required": ["kind"],
            },
        ),
        (
            {"anyOf": [{"type": "string"}, POINT], "description": "d"},
            {
                "type": "string or object",
                "description": f"d One of: {json.dumps([{'type': 'string'}, POINT])}",
            },
        ),
    ],
)
def test_references_and_unions_become_plain_types_with_their_fields(schema, shown):
    assert with_plain_types({"properties": {"v": schema}, "$defs": {"P": POINT}})["properties"]["v"] == shown


def mistral_with_template(folder):
    tiny_pixtral.pixtral(folder)
    controls = [*tiny_pixtral.CONTROLS.values(), "[THINK]", "[/THINK]"]
    tiny.byte_tokenizer(controls, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    template = (
        "<s>{% for m in messages %}{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
        "{% endfor %}{% endfor %}"
    )
    tiny_pixtral.write(folder, "chat_template.json", {"chat_template": template})


def mistral_with_tekken(folder):
    tiny_pixtral.mistral(folder, merge=2)
    tekken = json.loads((folder / "tekken.json").read_text())
    words = (
        "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
        "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [ARGS] [THINK] [/THINK] [SYSTEM_PROMPT] "
        "[/SYSTEM_PROMPT] [TOOL_CONTENT] [CALL_ID] [PREFIX] [MIDDLE] [SUFFIX]"
    )
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": word, "is_control": True} for rank, word in enumerate(words.split())
    ]
    tekken["vocab"].pop()
    tekken["config"] |= {"version": "v13", "default_num_special_tokens": 24, "default_vocab_size": 280}
    tiny_pixtral.write(folder, "tekken.json", tekken)


@pytest.mark.parametrize("make", [mistral_with_template, mistral_with_tekken])
def test_mistrals_reasoning_is_parsed_and_written_back(tmp_path, make):
    make(tmp_path)
    prompter, block = prompter_of(str(tmp_path)), "[THINK]Hm.[/THINK]"
    messages = [Message("system", [f"Do so:{block}"]), Message("user", [block])]
    prompt = prompter.encode([*messages, Message("assistant", ["Yes."], reasoning="So."), messages[1]], 999)
    assert "[THINK]So.[/THINK]Yes." in prompter.detokenize(prompt)
    assert prompt.count(prompter.reasoning_markers.opener) == 2  # a user's is text

    reasoning = reasoning_after(prompter.reasoning_markers, prompt, prompter.bytes_of)
    parser = parser_for(Chat([], SamplingParams(9)), prompter, {}, reasoning)
    parsed = [parser.add(token, False) for token in tokens_of(prompter, f"{block}Yes.")]
    assert ["".join(part[n] or "" for part in parsed) for n in (0, 1)] == ["Hm.", "Yes."]
