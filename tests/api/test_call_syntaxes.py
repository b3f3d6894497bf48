"""Qwen's JSON and XML tool-call formats, through a whole server."""

import json

import pytest
from openai import OpenAI

from tests.api.test_reasoning import markers
from tests.api.test_tools import (
    CALLS,
    TOOLS,
    ask,
    called,
    calls,
    check_images_in_results_are_seen,
    prompt,
    result,
    tool,
)
from tests.support.requests import noise, user
from tests.support.script import APART, scripted
from tests.support.thinking import xml_call

OFF = {"reasoning_effort": "none"}
JSON_CALLS = [
    f"<tool_call>\n{json.dumps({'name': n, 'arguments': a}, ensure_ascii=False)}\n</tool_call>"
    for n, a in CALLS
]
WRITTEN = {"json": JSON_CALLS, "no tools": JSON_CALLS, "xml": [xml_call(n, **a) for n, a in CALLS]}


@pytest.fixture
def client(gateway_with):
    return gateway_with("xml")


def arguments(client, schema, **values):
    """The parsed arguments of an XML call, or "overruled" if the grammar does not allow it as written."""
    with scripted(client, script := xml_call("f", **values)):
        choice = ask(client, tools=[tool("f", schema)], logprobs=True, max_tokens=len(script) + 9, **OFF)
    said = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
    return calls(choice)[0][1] if said == script.replace(APART, "").encode() else "overruled"


@pytest.mark.parametrize("name", WRITTEN)
def test_text_and_parallel_calls_are_equal_whole_and_streamed(gateway_with, name):
    client = gateway_with(name)
    script = "Sure." + "\n" * (name != "no tools") + "\n".join(WRITTEN[name])
    with scripted(client, script), OpenAI(base_url=f"{client.url}/v1", api_key="a") as openai:
        whole = ask(client, **OFF)
        with openai.chat.completions.stream(model="", messages=[user("Go.")], tools=TOOLS, **OFF) as stream:
            pieces = [e.arguments_delta for e in stream if e.type == "tool_calls.function.arguments.delta"]
            streamed = stream.get_final_completion().choices[0].model_dump()
    for choice in (whole, streamed):
        assert (choice["message"]["content"], calls(choice), choice["finish_reason"]) == (
            "Sure.",
            CALLS,
            "tool_calls",
        )
    assert {"東", "🦊"} <= set(pieces)


@pytest.mark.parametrize("name", WRITTEN)
def test_every_tool_choice_is_enforced(gateway_with, name):
    client, both = gateway_with(name), "\n".join(WRITTEN[name])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("ping")]}}
    with scripted(client, both):
        assert calls(ask(client, **OFF)) == calls(ask(client, tool_choice="required", **OFF)) == CALLS
        assert calls(ask(client, parallel_tool_calls=False, **OFF)) == CALLS[:1]
        assert calls(ask(client, tool_choice=tool("ping"), **OFF)) == CALLS[1:]
        assert calls(ask(client, tool_choice=allowed, parallel_tool_calls=False, **OFF)) == CALLS[1:]
        assert ask(client, tool_choice="none", ignore_eos=False, **OFF)["message"]["content"] == both
    with scripted(client, f"Write <tool{APART}_call>.\n"):
        assert ask(client, **OFF)["message"]["content"] == "Write <tool_call>.\n"


@pytest.mark.parametrize("name", ["json", "xml"])
def test_the_template_writes_tools_calls_and_results_with_their_images(gateway_with, name):
    client = gateway_with(name)
    history = user("Go."), called("look", json.dumps(CALLS[0][1])), result("Here:", noise(9, 9))
    text, _ = prompt(client, *history, tools=TOOLS)
    assert text.startswith('<s>Tools: [{"type": "function"')
    assert f"{WRITTEN[name][0]}<end_of_utterance>tool: <tool_response>Here:(<fake" in text
    assert ")</tool_response>" in text
    check_images_in_results_are_seen(client)


def test_a_template_without_tools_gets_the_plain_format_in_the_models_own_tokens(gateway_with):
    found = markers(gateway_with("no tools"), user("Go."), called(), result("Found."), tools=TOOLS)
    assert [word for word in found if "tool" in word] == ["<tool_call>", "</tool_call>"] * 2


def test_arguments_that_the_template_cannot_write_are_not_refused(client):
    assert '{"word": "cut' in prompt(client, user("Go."), called("look", '{"word": "cut'), result("No."))[0]


STRING, INTEGER, NULL = ({"type": kind} for kind in ("string", "integer", "null"))
POINT = {"type": "object", "properties": {"x": INTEGER}, "required": ["x"]}


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        (
            STRING,
            {text: text for text in ("", "1", "null", '"a"', '{"a": 1', " a\n\n\\n\t\n", "\n</parameter>x")},
        ),
        (STRING, {f"<th{APART}ink></function>": "<think></function>"}),
        (STRING | {"pattern": r"^\d+$|b"}, {"007": "007", "a\nbc": "a\nbc", "7a": "overruled"}),
        (
            STRING | {"minLength": 2, "maxLength": 9999},
            {"a\n": "a\n", "<a>\n<b>": "<a>\n<b>", "a": "overruled"},
        ),
        ({"type": ["string", "number"], "maxLength": 9999, "pattern": "a"}, {"1.5": 1.5, "b\na": "b\na"}),
        (STRING | {"format": "date"}, {"2024-02-29": "2024-02-29", "2023-02-29": "overruled"}),
        ({"enum": ["a b", "1", 2, None]}, {"a b": "a b", "1": "1", "2": 2, "None": None, "c": "overruled"}),
        ({"type": "number", "maximum": 5}, {"-1.5": -1.5, "6": "overruled"}),
        ({"type": "boolean"}, {"True": True, "false": False, "yes": "overruled"}),
        ({"anyOf": [STRING, NULL]}, {"None": None, "null": None, "nullify": "nullify", "1": "1"}),
        (
            {"type": ["string", "integer", "array"]},
            {"12": 12, "12 Elm St": "12 Elm St", "[1]": [1], "{": "{"},
        ),
        ({"type": "array", "items": {"$ref": "#/$defs/P"}}, {'[{"x": 1}]': [{"x": 1}], "[{}]": "overruled"}),
        ({"allOf": [{"$ref": "#/$defs/P"}]}, {'{\n  "x": 1\n}': {"x": 1}}),
        ({"$ref": "#"}, {'{"v": {}}': {"v": {}}}),
        ({}, {"1": 1, "a": "a", "[1]": [1], "[a](b)": "[a](b)", "[NaN]": "[NaN]", "True": True}),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_an_xml_value_is_typed_by_its_schema(client, schema, texts):
    parameters = {"properties": {"v": schema}, "$defs": {"P": POINT}}
    for text, value in texts.items():
        expected = value if value == "overruled" else {"v": value}
        assert json.dumps(arguments(client, parameters, v=text)) == json.dumps(expected), text


def test_none_is_a_string_where_the_template_writes_null(gateway_with):
    client, schema = gateway_with("xml, off by default"), {"properties": {"v": {"type": ["string", "null"]}}}
    assert [arguments(client, schema, v=text)["v"] for text in ("None", "null")] == ["None", None]


def test_xml_parameters_come_in_any_order_once_each_and_include_the_required_ones(client):
    schema = {"properties": {"a": INTEGER, "b": STRING, "c": INTEGER}, "required": ["b"]}
    assert arguments(client, schema, c=1, b=2, a=3) == {"c": 1, "b": "2", "a": 3}
    for values in ({"a": 1}, {"b": 1, "d": 1}, {"b": 1, f"b{APART}": 2}):
        assert arguments(client, schema, **values) == "overruled"


def test_unnamed_xml_parameters_need_additional_properties(client):
    schema = {"properties": {"a": STRING}, "additionalProperties": INTEGER}
    assert arguments(client, schema, x=1, a=2, y=3, **{f"x{APART}": 4}) == {"x": 1, "a": "2", "y": 3}
    assert arguments(client, schema, x="a") == "overruled"


def test_a_tool_with_hundreds_of_parameters_is_enforced(gateway_with):
    client = gateway_with("xml, names only")
    properties = {f"p{n}": INTEGER | {"minimum": n} for n in range(300)}
    schema = {"properties": properties, "required": ["p299"]}
    assert arguments(client, schema, p9=9, p299=299, p1=1, p200=200) == {
        "p9": 9,
        "p299": 299,
        "p1": 1,
        "p200": 200,
    }
    assert arguments(client, schema, p9=9) == "overruled"


DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(14)} | {"d14": STRING}


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        ({"properties": {"n": INTEGER, "s": STRING | {"not": {"const": ""}}}}, "not"),
        ({"properties": {"n": INTEGER, "s": STRING}, "patternProperties": {"^x": {}}}, "patternProperties"),
        (
            {"properties": {"n": INTEGER, "s": STRING, "d": {"$ref": "#/$defs/d0"}}, "$defs": DOUBLING},
            "too large",
        ),
        ({"properties": {"n": INTEGER, "s": STRING, "d": {"$ref": "#/properties/d"}}}, "cannot be enforced"),
        ({"properties": {"n": INTEGER, "s": STRING, "d": 3}}, "cannot be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_still_types_values_unless_it_is_strict(client, odd, why):
    assert arguments(client, odd, n=1, s=2) == {"n": 1, "s": "2"}
    error = client.post(user("Go."), tools=[tool("f", odd, strict=True)]).json()["error"]
    assert (error["param"], error["code"]) == ("tools[0].function.parameters", "invalid_schema")
    assert why in error["message"]
