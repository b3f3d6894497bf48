import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter

from tests.api.test_gemma_syntax import TEMPLATE
from tests.api.test_tools import CALLS, LOOK, PING, TOOLS, called, result
from tests.support.requests import content, noise, picture, saved, turn, user
from tests.support.script import scripted
from tests.support.stack import served
from tests.support.tiny_gemma4 import gemma4

FUNCTIONS = [{"type": "function"} | tool["function"] for tool in TOOLS]
EVENT = TypeAdapter(ResponseStreamEvent)
IMAGE = noise(40, 30)
URL = picture(IMAGE)["image_url"]["url"]


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    with served(tiny_model, files_url=str(tmp_path_factory.mktemp("files"))) as client:
        client.openai = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0)
        yield client


def post(client, **fields):
    return client.http.post("/v1/responses", json={"input": "Go.", "temperature": 0} | fields)


def respond(client, **fields):
    return Response.model_validate(post(client, **fields).json())


def events(client, **fields):
    """A streamed response's events, each validated against OpenAI's types."""
    blocks = [block.split("\n") for block in post(client, stream=True, **fields).text.split("\n\n")[:-1]]
    parsed = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in blocks]
    assert [(f"event: {e.type}", e.sequence_number) for e in parsed] == [
        (b[0], n) for n, b in enumerate(blocks)
    ]
    return parsed


def last_prompt(client):
    sequence = client.stack.sequences[-1]
    return sequence.tokens[: sequence.prompt_length], sequence.spans


def test_a_response_equals_the_chat_completion(client):
    chat = client.chat(turn("system", "Be brief."), user(picture(IMAGE, "low"), "Well?"))
    name = client.openai.files.create(file=saved(IMAGE), purpose="vision").id
    for source in ({"image_url": URL}, {"file_id": name}):
        parts = [{"type": "input_image", "detail": "low"} | source, {"type": "input_text", "text": "Well?"}]
        fields = {"instructions": "Be brief.", "max_output_tokens": 8, "ignore_eos": True}
        response = respond(client, input=[{"role": "user", "content": parts}], **fields)
        assert (response.output_text, response.usage.total_tokens) == (
            content(chat),
            chat["usage"]["total_tokens"],
        )
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_stream_sends_its_events_in_openais_order(client):
    with scripted(client, "Hi"):
        stream = events(client, top_logprobs=2)
    steps = "created in_progress output_item.added content_part.added output_text.delta output_text.delta "
    steps += "output_text.done content_part.done output_item.done completed"
    assert [event.type.removeprefix("response.") for event in stream] == steps.split()
    assert (stream[0].response.output, stream[2].item.content, stream[3].part.text) == ([], [], "")
    [part] = stream[-1].response.output[0].content
    assert (part.text, [len(entry.top_logprobs) for entry in part.logprobs]) == ("Hi", [2, 2])


def test_reasoning_in_the_middle_of_an_answer_is_an_item_of_its_own(tmp_path):
    with (
        served(gemma4(tmp_path, "dense"), chat_template=TEMPLATE) as client,
        scripted(client, "One.<|channel>thought\nHm.<channel|>Two."),
    ):
        output = events(client, max_output_tokens=60)[-1].response.output
    items = [(item.type, item.content[0].text.strip()) for item in output]
    assert items == [("message", "One."), ("reasoning", "Hm."), ("message", "Two.")]


def test_an_empty_answer_is_still_a_message(client):
    with scripted(client, ""):
        assert respond(client).output[0].content[0].text == ""


def test_openais_client_parses_a_stream_into_a_pydantic_model(client):
    class Sign(BaseModel):
        word: str = Field(max_length=4)

    with client.openai.responses.stream(model="", input="Go.", text_format=Sign, temperature=0) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Sign)
    assert response.text.format.schema_["title"] == "Sign"


def test_calls_are_items_whose_arguments_stream(client):
    with scripted(client, f"Sure.{LOOK}{PING}"):
        stream = events(client, tools=FUNCTIONS)
    message, *calls = stream[-1].response.output
    assert (message.content[0].text, [(c.name, json.loads(c.arguments)) for c in calls]) == ("Sure.", CALLS)
    deltas = [event for event in stream if event.type == "response.function_call_arguments.delta"]
    assert "".join(event.delta for event in deltas if event.item_id == calls[0].id) == calls[0].arguments


def test_a_named_tool_is_called_and_a_cut_off_call_is_left_out(client):
    fields = {"tools": FUNCTIONS, "tool_choice": {"type": "function", "name": "look"}}
    with scripted(client, LOOK):
        assert [call.name for call in respond(client, **fields).output] == ["look"]
        cut = respond(client, max_output_tokens=50, **fields)
    assert (cut.status, cut.output) == ("incomplete", [])


def test_outputs_and_results_can_be_sent_back_as_input(client):
    with scripted(client, f"Sure.{LOOK}"):
        output = respond(client, tools=FUNCTIONS).output
    call, image = output[1], {"type": "input_image", "image_url": URL}
    items = [{"role": "user", "content": "Go."}, {"type": "reasoning", "summary": []}]
    items += [item.model_dump() for item in output]
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": [image]}]
    respond(client, input=items, max_output_tokens=1)
    sent = last_prompt(client)
    client.chat(user("Go."), called("look", call.arguments, said="Sure."), result(IMAGE))
    assert sent == last_prompt(client)


def test_a_stream_that_fails_does_not_look_complete(client, monkeypatch):
    async def broken(_):
        raise RuntimeError
        yield

    monkeypatch.setattr("chiasm_gateway.answer.choices.Answer.deltas", broken)
    assert [event.type for event in events(client)[2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError):
        list(client.openai.responses.create(model="", input="Go.", stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "why"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "is not stored"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "no Conversations API"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "no stored response"),
        ({"background": True}, "background", "not supported"),
        ({"input": "a" * 3000}, "input", "maximum context length"),
        ({"input": []}, "input", "no message"),
        ({"input": [{"content": "Hi"}]}, "input[0]", "role"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "file_id",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "needs"),
    ],
)
def test_an_unsupported_or_invalid_field_is_refused_by_name(client, fields, param, why):
    reply = post(client, stream=True, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert why in reply.json()["error"]["message"]


def test_audio_is_refused_by_name_on_both_routes(client):
    turns = [
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]}
    ]
    for route, field in (("chat/completions", "messages"), ("responses", "input")):
        error = client.http.post(f"/v1/{route}", json={field: turns}).json()["error"]
        assert error["param"] == f"{field}[0].content[0].type"
        assert "no audio" in error["message"]


@pytest.mark.parametrize("reference", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
def test_the_refusal_of_an_item_reference_suggests_store_false(client, reference):
    assert "store: false" in post(client, input=[reference]).json()["error"]["message"]


def test_a_reasoning_item_with_content_is_taken_by_a_model_that_does_not_think(client):
    thought = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm."}],
    }
    first, *others = ({"role": role, "content": "Hi"} for role in ("user", "assistant", "user"))
    respond(client, input=[first, thought, *others], max_output_tokens=1)
    with_thought = last_prompt(client)
    respond(client, input=[first, *others], max_output_tokens=1)
    assert last_prompt(client) == with_thought


def test_a_hosted_tool_is_skipped_with_a_note(client):
    hosted = [{"type": "web_search"}, {"type": "shell", "environment": {"type": "container_auto"}}]
    response = respond(client, tools=[*hosted, *FUNCTIONS], max_output_tokens=1)
    with_hosted = last_prompt(client)
    respond(client, tools=FUNCTIONS, max_output_tokens=1)
    assert last_prompt(client) == with_hosted
    assert [note.partition(",")[0] for note in response.notes] == [
        "tools[0]: Skipped the tool of type web_search",
        "tools[1]: Skipped the tool of type shell",
    ]


@pytest.mark.parametrize(
    ("kind", "field", "arguments", "outcome", "shown"),
    [
        ("shell", "action", {"commands": ["ls"]}, {"output": [{"stdout": "東"}]}, '[{"stdout": "東"}]'),
        ("local_shell", "action", {"command": ["ls", "-l"]}, {"output": "Ok."}, "Ok."),
        (
            "apply_patch",
            "operation",
            {"type": "create_file", "path": "a", "diff": "+b"},
            {"status": "failed", "output": "It exists."},
            "Error: It exists.",
        ),
    ],
)
def test_a_builtin_tools_call_has_its_own_format_and_can_be_sent_back(
    client, kind, field, arguments, outcome, shown
):
    script = f"<tool_call>{json.dumps({'name': kind, 'arguments': arguments})}</tool_call>"
    with scripted(client, script):
        whole, streamed = respond(client, tools=[{"type": kind}]), events(client, tools=[{"type": kind}])
    assert [event.type for event in streamed[2:-1]] == [
        "response.output_item.added",
        "response.output_item.done",
    ]
    for [call] in (whole.output, streamed[-1].response.output):
        assert call.type == f"{kind}_call" and arguments.items() <= call.model_dump()[field].items()

    output = {"type": f"{kind}_call_output", "call_id": call.call_id} | outcome
    respond(
        client, input=[{"role": "user", "content": "Go."}, call.model_dump(), output], max_output_tokens=1
    )
    text = client.http.post("/detokenize", json={"tokens": last_prompt(client)[0]}).json()["prompt"]
    assert script in text and f"Result of {kind}:\n{shown}" in text


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "computer"},
        {"type": "computer_use_preview", "environment": "linux"},
        {"type": "tool_search", "execution": "client"},
        {"type": "yet_unknown"},
    ],
)
def test_any_other_tool_that_the_caller_may_run_is_refused(client, tool):
    error = post(client, tools=[tool]).json()["error"]
    assert error["param"] == "tools[0].type" and "as a function" in error["message"]


def test_custom_and_namespaced_calls_keep_their_type_and_can_be_sent_back(client):
    files = {"type": "namespace", "name": "files", "description": "Of files.", "tools": FUNCTIONS}
    tools = [{"type": "custom", "name": "patch"}, files, FUNCTIONS[0]]
    patch = '<tool_call>{"name": "patch", "arguments": {"input": "+東\\n"}}</tool_call>'
    script = f"{patch}\n{PING.replace('ping', 'files.ping')}"
    with scripted(client, script):
        whole, streamed = respond(client, tools=tools), events(client, tools=tools)
    for custom, function in (whole.output, streamed[-1].response.output):
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+東\n")
        assert (function.type, function.namespace, function.name) == ("function_call", "files", "ping")
    assert [e.delta for e in streamed if e.type == "response.custom_tool_call_input.delta"] == ["+東\n"]

    calls = [call.model_dump() for call in whole.output]
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Ok."} for call in calls
    ]
    respond(client, input=[{"role": "user", "content": "Go."}, *calls, *results], max_output_tokens=1)
    text = client.http.post("/detokenize", json={"tokens": last_prompt(client)[0]}).json()["prompt"]
    assert script in text and "Result of files.ping:\nOk." in text


def test_a_custom_tools_input_is_constrained_to_its_regex(client):
    digits = {
        "type": "custom",
        "name": "dial",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"},
    }
    [call] = respond(
        client, tools=[digits, *FUNCTIONS], tool_choice={"type": "custom", "name": "dial"}
    ).output
    assert call.input.isdigit() and len(call.input) == 3


def test_an_error_in_a_namespace_names_the_nested_field(client):
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "a b"}]}]
    assert post(client, tools=tools).json()["error"]["param"] == "tools[0].tools[0].name"
