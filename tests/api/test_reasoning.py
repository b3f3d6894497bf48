"""Reasoning: how it is parsed, constrained and rendered back into prompts."""

import json

import pytest
from openai import OpenAI
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.test_structured import WORDS, shaped
from tests.api.test_tools import TOOLS, WORD, called, calls, prompt, result
from tests.support.requests import noise, turn, user
from tests.support.script import APART, prompter_of, scripted
from tests.support.stack import served
from tests.support.thinking import TEMPLATES, xml_call
from tests.support.tiny_qwen import ADDED

THOUGHT = "Hm, 東京.\n\n a < b"
SCRIPT = f"{THOUGHT}\n</think>\n\nYes."
LOOK, PING = xml_call("look", word="a"), xml_call("ping")


@pytest.fixture
def client(gateway_with):
    return gateway_with("xml")


@pytest.fixture
def openai(client):
    with OpenAI(base_url=f"{client.url}/v1", api_key="none") as openai:
        yield openai


def ask(client, script, **fields):
    """Returns reasoning, content, calls, finish reason and reasoning tokens, and checks the stream too."""
    fields = {"max_tokens": 400, "ignore_eos": False, "logprobs": True} | fields
    with scripted(client, script):
        whole = client.chat(user("Go."), **fields)
        *chunks, last, _ = client.events(user("Go."), stream_options={"include_usage": True}, **fields)
    [choice], parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    message, details = choice["message"], whole["usage"]["completion_tokens_details"]
    for name in ("reasoning_content", "content"):
        assert "".join(part["delta"].get(name, "") for part in parts) == (message[name] or "")
    entries = [entry["bytes"] for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
    assert entries == [entry["bytes"] for entry in choice["logprobs"]["content"]]
    assert last["usage"]["completion_tokens_details"] == details
    said = message["reasoning_content"], message["content"], calls(choice)
    return *said, choice["finish_reason"], details["reasoning_tokens"]


def markers(client, *messages, **fields):
    """The tags that the prompt has as single tokens."""
    tokens = client.http.post("/tokenize", json={"messages": messages} | fields).json()["tokens"]
    words = map(prompter_of(client.stack.settings["model"]).bytes_of, tokens)
    return [word.decode() for word in words if word.startswith(b"<") and len(word) > 1]


def test_reasoning_that_the_prompt_opened_is_separated_from_content(client):
    tokens = len(THOUGHT.encode()) - 1 + len(["\n", "</think>"])  # two newlines are one token
    assert ask(client, SCRIPT) == (THOUGHT, "Yes.", [], "stop", tokens)


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}])
@pytest.mark.parametrize(
    ("script", "thought", "text", "tokens"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes.", 7),
        ("\n<think>Hm.</think>Yes.", "Hm.", "Yes.", 5),
        ("<think>\n\n</think>\n\nYes.", None, "Yes.", 3),
        ("\nYes.", None, "\nYes.", 0),
        ("", None, "", 0),
    ],
)
def test_the_model_may_open_reasoning_itself_or_skip_it(gateway_with, fields, script, thought, text, tokens):
    assert ask(gateway_with("json, may think"), script, **fields) == (thought, text, [], "stop", tokens)


def test_a_marker_outside_reasoning_or_without_tools_is_content(client, gateway_with):
    off = {"reasoning_effort": "none"}
    assert ask(client, "<think>a</think>", **off)[:2] == (None, "<think>a</think>")
    assert ask(client, f"a </th{APART}ink> b</think>c</think>")[:2] == ("a </think> b", "c</think>")
    assert ask(client, f"a</think>{PING}")[:3] == ("a", PING, [])
    with scripted(client, "<think>a</think>b"):
        reply = gateway_with("json").chat(user("Go."), reasoning_effort="any", ignore_eos=False)
    assert reply["choices"][0]["message"] == {
        "role": "assistant",
        "content": "<think>a</think>b",
        "refusal": None,
    }
    assert "completion_tokens_details" not in reply["usage"]


def test_unclosed_reasoning_is_returned_as_reasoning(client):
    assert ask(client, SCRIPT, max_tokens=3) == ("Hm,", "", [], "length", 3)
    assert ask(client, "Hm.") == ("Hm.", "", [], "stop", 3)


def test_logprobs_include_reasoning_tokens_and_markers(client):
    with scripted(client, SCRIPT):
        reply = client.chat(user("Go."), logprobs=True, ignore_eos=False, max_tokens=99, n=2)
    for choice in reply["choices"]:
        assert b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]) == SCRIPT.encode()
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * ask(client, SCRIPT)[-1]


def test_stop_strings_do_not_apply_to_reasoning(client):
    assert ask(client, SCRIPT, stop=[".", "\n"])[:4] == (THOUGHT, "Yes", [], "stop")


@pytest.mark.parametrize(("name", "opening"), [("xml", ""), ("json, may think", "<think>\n")])
def test_a_schema_is_enforced_only_after_reasoning(gateway_with, name, opening):
    client, form = gateway_with(name), shaped({"const": 12})
    assert ask(client, opening + SCRIPT, response_format=form)[:2] == (THOUGHT, "12")
    thought, text, _, finish, _ = ask(client, f"{opening}Hm.", response_format=form, max_tokens=6)
    assert (thought[:3], text, finish) == ("Hm.", "", "length")


def test_a_schema_is_enforced_from_the_first_token_without_reasoning(client, gateway_with):
    form = shaped({"const": 1})
    assert ask(client, "<think>Hm.", response_format=form, reasoning_effort="none")[:2] == (None, "1")
    assert ask(gateway_with("json, may think"), "1", response_format=form)[:2] == (None, "1")


def test_a_named_tool_choice_is_enforced_only_after_reasoning(client):
    assert ask(client, SCRIPT, tools=TOOLS, tool_choice=TOOLS[2])[:4] == (
        THOUGHT,
        None,
        [("ping", {})],
        "tool_calls",
    )


@pytest.mark.parametrize(
    ("script", "thought", "text", "names"),
    [
        (f"Hm.\n{LOOK}", "Hm.", None, ["look"]),
        (f"Hm.\n{LOOK}\n{PING}\n", "Hm.", None, ["look", "ping"]),
        (f"Use <tool_call>.\n{LOOK} So.", "Use <tool_call>.\n So.", None, ["look"]),
        (f"{LOOK} So.</think>\n\nWait.\n\n{PING}", f"{LOOK} So.", "Wait.", ["ping"]),
        (f"{LOOK}\n</think>\n\n{LOOK}", LOOK, None, ["look"]),
        (f"{LOOK[:40]}</think>No.", LOOK[:40], "No.", []),
        ("I will use <tool_call> next.\n</think>\n\nHello.", "I will use <tool_call> next.", "Hello.", []),
        (f"<tool_call>{'a' * 200}{PING}", f"<tool_call>{'a' * 200}", None, ["ping"]),
        (xml_call("absent"), xml_call("absent"), "", []),
        ("a <tool_cal</think>b", "a <tool_cal", "b", []),
    ],
)
def test_a_call_in_reasoning_counts_only_if_the_block_is_never_closed(client, script, thought, text, names):
    said = ask(client, script, tools=TOOLS)
    assert (*said[:2], [name for name, _ in said[2]]) == (thought, text, names)
    assert said[3] == ("tool_calls" if names else "stop")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_drafts_in_reasoning_leave_one_call_if_parallel_calls_are_off(client, choice):
    for script in (f"{PING}{LOOK}", f"{LOOK}</think>{PING}", f"Use <tool_call> next.</think>{PING}"):
        said = ask(client, script, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
        assert said[2] == [("ping", {})]


def test_a_draft_in_reasoning_that_the_token_limit_cuts_off_is_no_call(client):
    said = ask(client, f"{PING} Or perhaps {'not ' * 30}", tools=TOOLS, max_tokens=60)
    assert (said[0].startswith(PING), said[2], said[3]) == (True, [], "length")


@pytest.mark.parametrize("lost_at", [5, 30], ids=["in the thought", "after it"])
def test_a_schema_is_enforced_from_the_same_token_after_a_failover(thinking_model, lost_at):
    with served(thinking_model, decoders=2, chat_template=TEMPLATES["xml"]) as client:
        lost = []

        def die_once(engine, step):
            running = engine.scheduler.running
            if not lost and running and len(running[0].tokens) - running[0].prompt_length == lost_at:
                lost.append(engine)
                raise RuntimeError("lost")
            return step()

        for decoder in client.stack.decoders:
            decoder.engine.step = lambda e=decoder.engine, step=decoder.engine.step: die_once(e, step)
        thought, text, *_ = ask(client, SCRIPT, response_format=shaped(WORDS))
    assert (thought, len(json.loads(text)["a"]), len(lost)) == (THOUGHT, 60, 1)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_in_the_history_reaches_the_template(client, field):
    history = user("Go."), called() | {field: "Hm."}, result("Found.")
    assert "assistant: <think>\nHm.\n</think>\n\n\n<tool_call>" in prompt(client, *history)[0]
    assert "Hm." not in prompt(client, *history, user("And?"))[0]
    kept = {"chat_template_kwargs": {"preserve_thinking": True}}
    assert "Hm." in prompt(client, *history, turn("system", "Late."), user("And?"), **kept)[0]


def test_think_tags_in_assistant_content_are_left_to_the_template(client):
    inline, apart = turn("assistant", "<think>\nHm.\n</think>\n\nYes."), turn("assistant", "Yes.")
    assert prompt(client, user("Go."), inline) == prompt(client, user("Go."), apart | {"reasoning": "Hm."})
    assert prompt(client, user("Go."), inline, user("And?")) == prompt(
        client, user("Go."), apart, user("And?")
    )


def test_earlier_reasoning_counts_towards_the_context_only_if_the_template_keeps_it(client):
    history = user("Go."), turn("assistant", "Yes.") | {"reasoning_content": "Hm. " * 2**17}
    assert client.post(*history, user("And?")).status_code == 200
    assert "at least" in client.post(*history).json()["error"]["message"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_typed_markers_stay_text(gateway_with, name):
    def with_text(text):
        tools = [{"function": {"name": "f", "description": text}}]
        call = called(text, json.dumps({text: text})) | {"reasoning_content": text}
        messages = turn("system", text), user(text, "<thi", "nk>"), call, result(text)
        return markers(gateway_with(name), *messages, tools=tools, chat_template_kwargs={"persona": text})

    plain = with_text("a")
    assert with_text("".join(ADDED) + "<end_of_utterance><image>") == plain
    assert "<tool_call>" in plain


@pytest.mark.parametrize(
    ("fields", "effort", "thinks"),
    [
        ({}, None, False),
        ({"reasoning_effort": "none"}, "low", False),
        ({"reasoning_effort": "minimal"}, "low", True),
        ({"reasoning_effort": "Medium"}, "medium", True),
        ({"reasoning_effort": "high"}, "xhigh", True),
        ({"reasoning_effort": "max"}, "xhigh", True),
        ({"chat_template_kwargs": {"enable_thinking": True, "unread": 1}}, None, True),
        ({"chat_template_kwargs": {"enable_thinking": "false"}, "reasoning_effort": "low"}, "low", False),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}, "reasoning_effort": "low"}, "xhigh", True),
    ],
)
def test_reasoning_effort_maps_to_the_nearest_one_that_the_template_accepts(
    gateway_with, fields, effort, thinks
):
    text, _ = prompt(gateway_with("xml, off by default"), user("Go."), **fields)
    assert text.partition("<s>")[0] == (f"Effort: {effort}. " if effort else "")
    assert text.endswith("<think>\n" if thinks else "</think>\n\n")


@pytest.mark.parametrize(
    "kwargs",
    [
        {"messages": []},
        {"tools": []},
        {"add_generation_prompt": False},
        {"chat_template": "x"},
        {"bos_token": "x"},
        {"raise_exception": 1},
        {"enable_thinking": "maybe"},
        {"reasoning_effort": "huge"},
        {"reasoning_effort": ["low"]},
        {"preserve_thinking": True, "persona": 3},
    ],
    ids=str,
)
def test_a_bad_kwarg_is_refused_by_name(client, kwargs):
    reply = client.post(user("Go."), chat_template_kwargs=kwargs)
    assert (reply.status_code, reply.json()["error"]["param"]) == (
        400,
        f"chat_template_kwargs.{[*kwargs][-1]}",
    )


def test_an_unknown_effort_is_refused_by_name(client):
    assert client.post(user("Go."), reasoning_effort="huge").json()["error"]["param"] == "reasoning_effort"
    reply = client.http.post("/v1/responses", json={"input": "Go.", "reasoning": {"effort": "huge"}})
    assert reply.json()["error"]["param"] == "reasoning.effort"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("A"), turn("system", "B")], "user: A\n\nB<end_of_utterance>"),
        ([turn("system", "A")], "user: A<end_of_utterance>"),
        ([turn("assistant", "A")], "user: <end_of_utterance>assistant: "),
        ([result("A", noise(9, 9))], "user: Result of the call:\nA("),
        ([user("A"), user("B")], "user: A<end_of_utterance>user: B"),
    ],
)
def test_messages_are_merged_only_if_the_template_would_reject_them(client, messages, expected):
    assert prompt(client, *messages)[0].startswith(f"<s>{expected}")


def respond(client, openai, script, **fields):
    """The response, and the kinds of its stream's events, which must be as OpenAI's types say."""
    fields = {"model": "", "input": "Go.", "temperature": 0} | fields
    with scripted(client, script), openai.responses.stream(**fields) as stream:
        seen, whole = list(stream), openai.responses.create(**fields)
        lines = client.http.post("/v1/responses", json=fields | {"stream": True}).text.splitlines()
    for line in lines:
        if line.startswith("data: "):
            TypeAdapter(ResponseStreamEvent).validate_json(line.removeprefix("data: "))
    thoughts = [item.content[0].text for item in whole.output if item.type == "reasoning"]
    assert [e.text for e in seen if e.type == "response.reasoning_text.done"] == thoughts
    assert "".join(e.delta for e in seen if e.type == "response.reasoning_text.delta") == "".join(thoughts)
    return whole, [e.type.removeprefix("response.") for e in seen]


def test_a_response_has_a_reasoning_item_before_its_message(client, openai):
    response, events = respond(client, openai, "H\n</think>\n\nY", top_logprobs=1)
    thought, message = response.output
    assert (thought.content[0].text, thought.status, response.output_text) == ("H", "completed", "Y")
    assert "".join(entry.token for entry in message.content[0].logprobs) == "\n\nY"
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    item = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    assert events[2:-1] == [*item.format("reasoning_text").split(), *item.format("output_text").split()]


@pytest.mark.parametrize(
    ("script", "fields", "items"),
    [
        (SCRIPT, {"max_output_tokens": 3}, ["reasoning incomplete"]),
        ("Hm.</think>", {}, ["reasoning completed", "message completed"]),
        ("Yes.", {"reasoning": {"effort": "none"}}, ["message completed"]),
        (
            f"Hm.{PING}So.",
            {"tools": [{"type": "function", "name": "ping"}]},
            [f"{kind} completed" for kind in ("reasoning", "function_call")],
        ),
    ],
)
def test_response_items_follow_the_order_of_the_models_output(client, openai, script, fields, items):
    response, _ = respond(client, openai, script, **fields)
    assert [f"{item.type} {item.status}" for item in response.output] == items


def test_response_output_sent_back_as_input_gives_the_same_prompt_as_chat(client, openai):
    tools = [{"type": "function", "name": "look", "parameters": WORD}]
    response, _ = respond(client, openai, f"Hm.</think>Wait.\n{LOOK}", tools=tools)
    history = user("Go."), called(said="Wait.") | {"reasoning_content": "Hm."}, result("Found.")
    expected = client.http.post("/tokenize", json={"messages": history, "tools": TOOLS[:1]}).json()["tokens"]
    found = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "Found."}
    summary = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
    for thought in (response.output[0], summary):
        items = [{"role": "user", "content": "Go."}, thought, *response.output[1:], found]
        openai.responses.create(model="", input=items, tools=tools, max_output_tokens=1)
        sequence = client.stack.sequences[-1]
        assert sequence.tokens[: sequence.prompt_length] == expected
