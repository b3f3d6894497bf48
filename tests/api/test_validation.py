"""A finished answer or call that breaks its schema is an error in every front, and never looks complete."""

import json
import socket

import pytest

from tests.api.test_structured import record, shaped
from tests.api.test_tools import calls, tool
from tests.support.requests import content, user
from tests.support.script import scripted
from tests.support.thinking import xml_call

TAGS = record(tags={"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
GO = [{"role": "user", "content": "Go."}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ANSWERS = {
    CHAT: {"messages": GO, "response_format": shaped(TAGS)},
    RESPONSES: {"input": GO, "text": {"format": {"type": "json_schema", "name": "a", "schema": TAGS}}},
    MESSAGES: {"messages": GO, "output_config": {"format": {"type": "json_schema", "schema": TAGS}}},
}
CALLS = {
    CHAT: {"messages": GO, "tools": [tool("f", TAGS)]},
    RESPONSES: {"input": GO, "tools": [{"type": "function", "name": "f", "parameters": TAGS}]},
    MESSAGES: {"messages": GO, "tools": [{"name": "f", "input_schema": TAGS}]},
}
ENDS = {
    CHAT: ['"finish_reason":"', "[DONE]"],
    RESPONSES: ["response.completed", "response.function_call_arguments.done", "response.output_text.done"],
    MESSAGES: ["message_stop", "message_delta"],
}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.fixture
def client(gateway_with):
    return gateway_with("xml")


def after_thought(text):
    return f"Hm.\n</think>\n\n{text}"


@pytest.mark.parametrize("route", ENDS)
@pytest.mark.parametrize("is_call", [False, True], ids=["answer", "call"])
def test_output_that_violates_its_schema_is_a_422_or_an_error_event(client, route, is_call):
    def post(tags, **fields):
        body = (CALLS if is_call else ANSWERS)[route] | fields | {"model": "", "temperature": 0}
        body |= {"max_output_tokens" if route == RESPONSES else "max_tokens": 200}
        text = xml_call("f", tags=tags) if is_call else f'{{"tags": {tags}}}'
        with scripted(client, after_thought(text)):
            return client.http.post(route, json=body | (THINKING if route == MESSAGES else {}))

    assert post("[1, 2]").status_code == 200
    reply = post("[1, 1]")
    assert reply.status_code == 422
    assert "`uniqueItems` at $.tags" in reply.json()["error"]["message"]
    assert "schema_violation" in reply.text
    stream = post("[1, 1]", stream=True).text
    assert "schema_violation" in stream and not [end for end in ENDS[route] if end in stream]


def ask(client, schema, text, **fields):
    with scripted(client, after_thought(text)):
        return client.post(user("Go."), response_format=shaped(schema), **{"max_tokens": 200} | fields)


def test_an_answer_that_is_cut_off_is_not_validated(client):
    reply = ask(client, TAGS, '{"tags": [1, 1, 1, 1, 1, 1, 1, 1]}', max_tokens=24).json()
    assert reply["choices"][0]["finish_reason"] == "length" and "[1, 1" in content(reply)


def test_a_strict_call_allows_a_64_bit_enum_and_an_exclusive_minimum(client):
    parameters = record(id={"enum": [2**63 - 1]}, part={"type": "number", "exclusiveMinimum": 0})
    with scripted(client, after_thought(xml_call("f", id=2**63 - 1, part="0.01"))):
        reply = client.chat(user("Go."), tools=[tool("f", parameters, strict=True)], max_tokens=200)
    assert calls(reply["choices"][0]) == [("f", {"id": 2**63 - 1, "part": 0.01})]


def test_a_catastrophically_backtracking_pattern_fails_only_its_own_request(client):
    slow = ask(client, {"type": "string", "not": {"pattern": r"^(a|aa)+\1b"}}, json.dumps("a" * 80 + "cb"))
    assert slow.status_code == 422 and "could not be validated in 2 s" in slow.text
    assert content(ask(client, TAGS, '{"tags": []}').json()) == '{"tags": []}'


def test_a_remote_ref_in_a_schema_is_never_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as server:
        other = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}
        assert "nothing is fetched" in ask(client, {"not": other}, "1").text
        with scripted(client, after_thought(xml_call("f", a=1))):
            assert client.post(user("Go."), tools=[tool("f", record(a=other))], max_tokens=200).is_success
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
