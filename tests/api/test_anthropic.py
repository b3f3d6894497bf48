"""/v1/messages, through Anthropic's own client."""

import base64
import re

import anthropic
import pytest
from anthropic.types import Message
from pydantic import BaseModel

from tests.api.test_pdfs import page, pdf, rendered
from tests.api.test_tools import WORD, called, result, tool
from tests.support.requests import noise, saved, turn, user
from tests.support.script import scripted
from tests.support.stack import served
from tests.support.thinking import TEMPLATES, xml_call

GO = [{"role": "user", "content": "Go."}]
LOOK = {"name": "look", "description": "Looks.", "input_schema": WORD}
THINKING = {"type": "enabled", "budget_tokens": 1024}
IMAGE = noise(40, 30)


@pytest.fixture(scope="module")
def client(thinking_model):
    with served(thinking_model, chat_template=TEMPLATES["xml"], api_key="key", pdf_dpi=72) as client:
        client.http.headers["authorization"] = "Bearer key"
        with anthropic.Anthropic(base_url=client.url, api_key="key", max_retries=0) as client.anthropic:
            yield client


def request(**fields):
    return {"model": "", "max_tokens": 200, "messages": GO, "extra_body": {"temperature": 0}} | fields


def blocks(message):
    names = {"type", "text", "thinking", "name", "input"}
    return [tuple(v for k, v in sorted(vars(block).items()) if k in names) for block in message.content]


def ask(client, script, **fields):
    """The scripted model's message. It must match the client's types, and be the same when streamed."""
    with scripted(client, script):
        raw = client.anthropic.messages.with_raw_response.create(**request(**fields))
        with client.anthropic.messages.stream(**request(**fields)) as stream:
            streamed = stream.get_final_message()
    whole = Message.model_validate_json(raw.http_response.content)
    assert blocks(streamed) == blocks(whole)
    for message in (whole, streamed):
        assert message.usage.input_tokens == len(last_prompt(client)[0])
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def last_prompt(client):
    sequence = client.stack.sequences[-1]
    return sequence.tokens[: sequence.prompt_length], sequence.spans


def source(kind, data, media_type):
    encoded = base64.b64encode(data).decode()
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": encoded}}


def test_a_conversation_gives_the_same_prompt_as_in_chat_completions(client):
    image, document = (
        source("image", saved(IMAGE), "image/png"),
        source("document", pdf(page()), "application/pdf"),
    )
    use = {"type": "tool_use", "id": "call_1", "name": "look", "input": {"word": "a"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "any"}
    messages = [
        {"role": "user", "content": [document, {"type": "text", "text": "Well?"}]},
        {"role": "assistant", "content": [thought, {"type": "text", "text": "Wait."}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": [image]}]},
    ]
    fields = {"model": "", "system": "Be brief.", "messages": messages, "tools": [LOOK]}
    fields["thinking"] = {"type": "adaptive"}
    client.anthropic.messages.create(max_tokens=1, **fields)
    tokens, spans = last_prompt(client)
    turns = user(rendered("red"), "Well?"), called(said="Wait.") | {"reasoning_content": "Hm."}, result(IMAGE)
    client.chat(turn("system", "Be brief."), *turns, tools=[tool("look", WORD, description="Looks.")])
    assert (tokens, spans) == last_prompt(client)
    assert client.anthropic.messages.count_tokens(**fields).input_tokens == len(tokens)


def test_reasoning_text_and_tool_calls_are_blocks_in_order(client):
    script = f"Hm.\n</think>\n\nWait.\n{xml_call('look', word='東')}\n{xml_call('look', word='b')}"
    message = ask(client, script, tools=[LOOK], thinking=THINKING, max_tokens=400)
    calls = [({"word": word}, "look", "tool_use") for word in "東b"]
    assert blocks(message) == [("Hm.", "thinking"), ("Wait.", "text"), *calls]
    assert message.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": "Ok."} for use in message.content[2:]
    ]
    turns = [*GO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert blocks(ask(client, "Done.", messages=turns, tools=[LOOK])) == [("Done.", "text")]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "One, two.", "end_turn", None),
        ({"max_tokens": 3}, "One", "max_tokens", None),
        ({"stop_sequences": ["!", ", "]}, "One", "stop_sequence", ", "),
        ({"stop_sequences": ["O"]}, "", "stop_sequence", "O"),
    ],
)
def test_stop_reason_and_stop_sequence_say_why_a_message_ended(client, fields, text, reason, sequence):
    message = ask(client, "One, two.", **fields)
    assert (blocks(message), message.stop_reason, message.stop_sequence) == (
        [(text, "text")],
        reason,
        sequence,
    )


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "look"}]
)
def test_tool_choice_forces_exactly_one_call(client, choice):
    message = ask(
        client,
        xml_call("look", word="a") + "\n" + xml_call("look", word="b"),
        tools=[LOOK],
        tool_choice=choice,
    )
    assert blocks(message) == [({"word": "a"}, "look", "tool_use")]
    assert ask(client, "No.", tools=[LOOK], tool_choice=choice).content[0].type == "tool_use"


def test_a_call_that_was_cut_off_is_left_out(client):
    with scripted(client, "Wait.\n" + xml_call("look", word="abcdefgh")):
        message = client.anthropic.messages.create(**request(tools=[LOOK], max_tokens=45))
    assert (blocks(message), message.stop_reason) == ([("Wait.", "text")], "max_tokens")


def test_a_last_message_of_the_assistant_is_continued(client):
    message = ask(client, " late.", messages=[*GO, {"role": "assistant", "content": "It is"}])
    assert prompt_text(client).endswith("It is") and blocks(message) == [(" late.", "text")]


def test_anthropics_client_parses_structured_output(client):
    class Light(BaseModel):
        on: bool

    with scripted(client, '{"on":true}'):
        assert client.anthropic.messages.parse(**request(output_format=Light)).parsed_output == Light(on=True)


def test_cache_control_moves_cached_tokens_out_of_input_tokens(client):
    system = [{"type": "text", "text": "Be brief. " * 5, "cache_control": {"type": "ephemeral"}}]
    for _ in ("cold", "warm"):
        usage = client.anthropic.messages.create(**request(system=system, max_tokens=1)).usage
    assert 48 <= usage.cache_read_input_tokens == len(last_prompt(client)[0]) - usage.input_tokens


def prompt_text(client):
    return client.http.post("/detokenize", json={"tokens": last_prompt(client)[0]}).json()["prompt"]


def test_system_blocks_are_joined_by_a_newline(client):
    system = [{"type": "text", "text": text} for text in ("You are A.", "Be B.")]
    client.anthropic.messages.create(**request(system=system, max_tokens=1))
    assert "You are A.\nBe B." in prompt_text(client)


def test_max_tokens_0_fills_the_prefix_cache_and_generates_nothing(client):
    system = [{"type": "text", "text": "Warm up. " * 8, "cache_control": {"type": "ephemeral"}}]
    with scripted(client, "Yes."):
        cold = client.anthropic.messages.create(**request(system=system, max_tokens=0))
        with client.anthropic.messages.stream(**request(system=system, max_tokens=0)) as stream:
            warm = stream.get_final_message()
    for message in (cold, warm):
        assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert warm.usage.cache_read_input_tokens >= 64 > cold.usage.cache_read_input_tokens


@pytest.mark.parametrize("length", [3000, 40_000])
def test_a_long_prompt_is_refused_in_the_words_that_agents_look_for(client, length):
    with pytest.raises(anthropic.BadRequestError) as raised:
        client.anthropic.messages.create(**request(system="a" * length))
    counts = re.match(
        r"prompt is too long: (\d+) tokens > (\d+) maximum", raised.value.body["error"]["message"]
    )
    assert int(counts[1]) > int(counts[2]) == 2047


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}])
def test_the_model_is_told_that_a_tool_failed(client, failure):
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    outcome = {"type": "tool_result", "tool_use_id": "a", "content": "No."} | failure
    turns = [*GO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [outcome]}]
    client.anthropic.messages.create(**request(messages=turns, max_tokens=1))
    assert "Error: No." in prompt_text(client)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("bash_20250124", {"command": "ls"}),
        ("text_editor_20250728", {"command": "insert", "path": "a", "insert_text": "b", "insert_line": 0}),
        ("memory_20250818", {"command": "rename", "old_path": "a", "new_path": "b"}),
    ],
)
def test_a_builtin_tool_that_the_caller_runs_can_be_called(client, kind, arguments):
    message = ask(client, xml_call("f", **arguments), tools=[{"type": kind, "name": "f"}], max_tokens=300)
    assert blocks(message) == [(arguments, "f", "tool_use")]


@pytest.mark.parametrize("kind", ["computer_20251124", "browser_toolset_20260801", "yet_unknown"])
def test_any_other_tool_that_the_caller_may_run_is_refused(client, kind):
    with pytest.raises(anthropic.BadRequestError, match=rf"tools\[1\].type.*{kind}"):
        client.anthropic.messages.create(**request(tools=[LOOK, {"type": kind}]))


def test_a_hosted_tool_is_skipped_with_a_note(client):
    message = ask(client, "Yes.", tools=[{"type": "web_search_20250305", "name": "web_search"}, LOOK])
    assert [note.partition(",")[0] for note in message.notes] == [
        "tools[0]: Skipped the tool of type web_search_20250305"
    ]


@pytest.mark.parametrize(
    ("fields", "error", "kind", "why"),
    [
        (
            {"api_key": "other"},
            anthropic.AuthenticationError,
            "authentication_error",
            "key",
        ),
        ({"model": "other"}, anthropic.NotFoundError, "not_found_error", "not served"),
        ({"messages": []}, anthropic.BadRequestError, "invalid_request_error", "messages"),
        (
            {"messages": [{"role": "user", "content": [source("image", b"words", "image/png")]}]},
            anthropic.BadRequestError,
            "invalid_request_error",
            "messages[0].content[0]",
        ),
    ],
)
def test_errors_have_anthropics_format(client, fields, error, kind, why):
    fields = request(**fields)
    with pytest.raises(error) as raised:
        client.anthropic.with_options(api_key=fields.pop("api_key", "key")).messages.create(**fields)
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind) and why in body["error"]["message"]
    assert raised.value.request_id == raised.value.response.headers["x-request-id"]


def test_a_failed_stream_raises_in_anthropics_client(client, monkeypatch):
    async def broken(_):
        raise RuntimeError
        yield

    monkeypatch.setattr("chiasm_gateway.answer.choices.Answer.deltas", broken)
    with pytest.raises(anthropic.APIStatusError, match="gateway failed"):
        list(client.anthropic.messages.create(**request(stream=True)))
