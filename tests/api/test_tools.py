import json

import pytest
from openai import OpenAI

from tests.support import tiny, tiny_pixtral
from tests.support.requests import noise, tiles, turn, user
from tests.support.script import prompter_of, scripted
from tests.support.stack import served

WORD = {"type": "object", "properties": {"word": {"type": "string", "maxLength": 12}}, "required": ["word"]}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | fields}


TOOLS = [tool("look", WORD), tool("look_up", WORD), tool("ping")]
LOOK = '<tool_call>{"name": "look", "arguments": {"word": "}\\"東🦊\\\\"}}</tool_call>'
PING = '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'
CALLS = [("look", {"word": '}"東🦊\\'}), ("ping", {})]


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model, max_tools=3) as client:
        yield client


def ask(client, **fields):
    return client.chat(user("Go."), **{"tools": TOOLS, "max_tokens": 300} | fields)["choices"][0]


def calls(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def called(name="look", arguments='{"word": "a"}', call_id="call_1", said=None):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": said, "tool_calls": [call]}


def result(*parts, call_id="call_1"):
    return turn("tool", *parts) | {"tool_call_id": call_id}


def prompt(client, *messages, **fields):
    """The prompt's text, and the control tokens in it."""
    reply = client.http.post("/tokenize", json={"messages": messages} | fields)
    assert reply.status_code == 200, reply.text
    prompter, tokens = prompter_of(client.stack.settings["model"]), reply.json()["tokens"]
    return b"".join(map(prompter.bytes_of, tokens)).decode(), list(filter(prompter.is_special, tokens))


def test_a_required_call_is_made_whatever_the_model_would_say(client):
    choice = ask(client, tools=TOOLS[:2], tool_choice="required", parallel_tool_calls=False)
    [(name, arguments)] = calls(choice)
    assert (name[:4], set(arguments)) == ("look", {"word"})
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)


@pytest.mark.parametrize(
    "tool_choice",
    [tool("ping"), {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("ping")]}}],
)
def test_only_the_chosen_tool_is_called(client, tool_choice):
    with scripted(client, LOOK):
        assert calls(ask(client, tool_choice=tool_choice, parallel_tool_calls=False)) == [("ping", {})]


def test_tool_choice_auto_allows_a_text_answer(client):
    with scripted(client, "a < b <tool_cal"):
        choice = ask(client)
    assert (choice["message"]["content"], calls(choice), choice["finish_reason"]) == (
        "a < b <tool_cal",
        [],
        "stop",
    )


def test_tool_choice_none_hides_the_tools_and_gives_no_call(client):
    with scripted(client, PING):
        choice = ask(client, tool_choice="none")
    assert (choice["message"]["content"], calls(choice)) == (PING, [])
    assert prompt(client, user("Go."), tools=TOOLS, tool_choice="none") == prompt(client, user("Go."))


def test_text_and_parallel_calls_are_equal_whole_and_streamed(client):
    with scripted(client, f"Sure.{LOOK}\n{PING}"), OpenAI(base_url=f"{client.url}/v1", api_key="a") as openai:
        whole = ask(client, stop=["}", "tool"])
        with openai.chat.completions.stream(model="", messages=[user("Go.")], tools=TOOLS) as stream:
            pieces = [e.arguments_delta for e in stream if e.type == "tool_calls.function.arguments.delta"]
            streamed = stream.get_final_completion().choices[0].model_dump()
    for choice in (whole, streamed):
        assert (choice["message"]["content"], calls(choice)) == ("Sure.", CALLS)
        assert choice["finish_reason"] == "tool_calls"
        assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2
    assert len(pieces) > 10


def test_parallel_calls_can_be_turned_off(client):
    with scripted(client, LOOK + PING):
        assert calls(ask(client, parallel_tool_calls=False)) == CALLS[:1]


def test_a_call_that_the_model_would_get_wrong_comes_out_well_formed(client):
    with scripted(client, "<tool_call>rm(word=1)"):
        [(name, arguments)] = calls(ask(client, tools=TOOLS[:1], parallel_tool_calls=False))
    assert (name, set(arguments)) == ("look", {"word"})


def test_a_truncated_call_is_left_out_of_the_reply(client):
    with scripted(client, PING + LOOK):
        choice = ask(client, max_tokens=len(PING) + 50)
    assert (calls(choice), choice["finish_reason"]) == (CALLS[1:], "length")


def test_tools_with_a_response_format_give_either_json_or_calls(client):
    text, form = json.dumps({"word": "<tool_call>"}), {"type": "json_schema", "json_schema": {"schema": WORD}}
    with scripted(client, text):
        assert ask(client, response_format=form)["message"]["content"] == text
    with scripted(client, PING):
        assert calls(ask(client, response_format=form)) == CALLS[1:]


def test_unenforceable_parameters_are_refused_only_if_strict_or_invalid_and_required(client):
    odd = {"properties": {"word": {"not": {"const": 1}}}}
    with scripted(client, LOOK):
        assert calls(ask(client, tools=[tool("look", odd)])) == CALLS[:1]
    with scripted(client, LOOK):
        assert calls(ask(client, tools=[tool("look", odd)], tool_choice="required")) == CALLS[:1]
        assert calls(ask(client, tools=[tool("look", {"$ref": "#/absent"})])) == CALLS[:1]
    for fields in (
        {"tools": [tool("f", odd, strict=True)]},
        {"tools": [tool("f", {"$ref": "#/absent"})], "tool_choice": "required"},
    ):
        assert client.post(user("Go."), **fields).json()["error"]["param"] == "tools[0].function.parameters"


def test_tool_parameters_may_be_recursive(client):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    tools = [tool("f", {"$defs": {"Node": node}, "$ref": "#/$defs/Node"}, strict=True)]
    with scripted(client, '<tool_call>{"name": "f", "arguments": {"next": {}}}</tool_call>'):
        assert calls(ask(client, tools=tools)) == [("f", {"next": {}})]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": tool("absent")}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice.type"),
        ({"tools": TOOLS[:1] * 2}, "tools"),
        ({"tools": [*TOOLS, tool("fourth")]}, "tools"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [tool("f", {"type": "string"})]}, "tools[0].function.parameters"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"functions": [{"name": "f"}]}, "functions"),
    ],
)
def test_bad_tools_are_refused_by_name(client, fields, param):
    reply = client.post(user("Go."), **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_the_plain_format_shows_tools_calls_and_results(client):
    text, _ = prompt(client, turn("system", "Hi."), user("Go."), called(), result("Found."), tools=TOOLS[:1])
    assert text.startswith('<s>system: Hi.\n\nYou can call these functions:\n{"name": "look", ')
    assert text.endswith(
        'assistant: <tool_call>{"name": "look", "arguments": {"word": "a"}}</tool_call><end_of_utterance>\n'
        "user: Result of look:\nFound.<end_of_utterance>\nassistant:"
    )


def check_images_in_results_are_seen(client):
    def scores(seed):
        messages = user("Go."), called(), result("Here:", noise(30, 30, seed)), user("Well?")
        reply = client.chat(*messages, tools=TOOLS[:1], logprobs=True, max_tokens=1)
        assert tiles(reply)[1]
        return reply["choices"][0]["logprobs"]

    assert scores(1) != scores(2)


def check_tools_text_stays_text(client, typed):
    def controls(text):
        escaped = "".join(f"\\u{ord(character):04x}" for character in text)
        tools = [tool("f", {"properties": {text: {"enum": [text]}}}, description=text)]
        history = [called("f", f'{{"{text}": "{escaped}"}}', text), result(text, call_id=text)]
        history += [called(text, text + "\ud83d".encode(errors="backslashreplace").decode()), result(text)]
        return [prompt(client, user("Go."), *history[:n], tools=tools)[1] for n in (2, 4)]

    assert controls(typed) == controls("a a")


def test_images_in_tool_results_reach_the_model(client):
    check_images_in_results_are_seen(client)


def test_special_tokens_typed_in_tools_calls_and_results_stay_text(client):
    check_tools_text_stays_text(client, "<image><end_of_utterance>")


LISTED = "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}{% endfor %}]"
NAMED = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}"
)
AS_LIST = (
    '[TOOL_CALLS][{"name": "look", "arguments": {"word": "}\\"東🦊\\\\"}, "id": "abcdefghi"}, '
    '{"name": "ping", "arguments": {}}]'
)
AS_NAMES = '[TOOL_CALLS]look[CALL_ID]abcdefghi[ARGS]{"word": "}\\"東🦊\\\\"}[TOOL_CALLS]ping[ARGS]{}'


def with_template(folder, calls):
    added = ["[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[CALL_ID]", "[ARGS]"]
    tiny_pixtral.pixtral(folder)
    controls = [*tiny_pixtral.CONTROLS.values(), *added]
    tiny.byte_tokenizer(controls, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    template = (
        "<s>{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
        f"{{% if m.tool_calls %}}{calls}</s>"
        "{% elif m.role == 'tool' %}"
        "{% if not loop.previtem.tool_calls %}{{ raise_exception('No call.') }}{% endif %}"
        "[TOOL_RESULTS]{{ m.tool_call_id + m.content }}"
        f"{{% elif m.role == 'assistant' %}}{tiny_pixtral.PARTS}</s>"
        f"{{% else %}}[INST]{tiny_pixtral.PARTS}[/INST]{{% endif %}}{{% endfor %}}"
    )
    tiny_pixtral.write(folder, "chat_template.json", {"chat_template": template})
    return folder


@pytest.mark.parametrize(
    ("make", "script"),
    [
        (lambda folder: with_template(folder, LISTED), AS_LIST),
        (lambda folder: with_template(folder, NAMED), AS_NAMES),
        (tiny_pixtral.mistral, AS_LIST),
        (lambda folder: tiny_pixtral.mistral(folder, merge=2), AS_LIST),
    ],
    ids=["template with a list", "template with names", "tekken v3", "tekken v7"],
)
def test_mistrals_models_use_their_own_format(tmp_path, make, script):
    with served(make(tmp_path)) as client:
        text, _ = prompt(client, user("Go."), called(), result("Found."), tools=TOOLS)
        assert all(word in text for word in ("[AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "Found."))
        assert "<tool_" not in text
        assert "Result of" not in text
        assert "Orphan." in prompt(client, user("Go."), result("Orphan."), tools=TOOLS)[0]
        with scripted(client, "Sure." + script):
            choice = ask(client)
        assert (choice["message"]["content"], calls(choice)) == ("Sure.", CALLS)
        with scripted(client, script):
            assert calls(ask(client, tool_choice="required")) == CALLS
        with scripted(client, "No need."):
            assert ask(client)["message"]["content"] == "No need."
        check_images_in_results_are_seen(client)
        check_tools_text_stays_text(client, "[TOOL_CALLS]</s>[IMG]")
