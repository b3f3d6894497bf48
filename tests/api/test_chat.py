import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from chiasm_gateway.answer.detokenizer import Detokenizer
from tests.support.requests import content, noise, picture, saved, tiles, turn, user
from tests.support.stack import served

HELLO = user("Hello")


def token_id(client, text):
    return Tokenizer.from_file(client.stack.settings["model"] + "/tokenizer.json").token_to_id(text)


def test_openais_client_reads_the_same_answer_whole_and_streamed(client):
    api = openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused", _strict_response_validation=True)
    [model] = api.models.list().data
    fields = {
        "model": model.id,
        "messages": [user(noise(60, 50), "What?")],
        "seed": 5,
        "n": 2,
        "max_tokens": 30,
    }
    whole = api.chat.completions.create(**fields, logprobs=True, top_logprobs=2)
    *chunks, last = api.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert api.models.retrieve(model.id).id == model.id


def test_usage_is_streamed_only_when_asked_for(client):
    *chunks, done = client.events(HELLO)
    assert done is None
    assert not any("usage" in chunk for chunk in chunks)


def test_the_eos_token_ends_an_answer_unless_ignore_eos_is_set(client):
    bias = {token_id(client, "<end_of_utterance>"): 100}
    replies = [client.chat(HELLO, logit_bias=bias, ignore_eos=ignored) for ignored in (False, True)]
    said = [(content(r), r["choices"][0]["finish_reason"], r["usage"]["completion_tokens"]) for r in replies]
    assert said == [("", "stop", 1), ("", "length", 8)]


def test_a_stop_string_ends_the_answer_and_its_sequence(client):
    reply = client.chat(HELLO, logit_bias={token_id(client, "a"): 100}, stop="aaa", max_tokens=2000)
    assert (content(reply), reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "",
        "stop",
        3,
    )


def test_an_answer_stops_at_the_end_of_the_context(client):
    reply = client.chat(user("x" * 2000), max_tokens=10**12)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (2048, "length")


@given(
    st.text("ab é🦊", max_size=12),
    st.lists(st.text("ab é🦊", min_size=1, max_size=3), max_size=1),
    st.integers(1, 5),
)
def test_detokenized_text_ends_before_a_stop_string_however_its_bytes_are_split(text, stops, size):
    data, answer, said = f" {text}".encode(), Detokenizer(stops), ""
    for start in range(0, len(data), size):
        if not answer.stopped:
            said += answer.add(data[start : start + size], last=start + size >= len(data))
    assert said == (text.split(stops[0])[0] if stops else text)


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize(
    "parts", [["<image>"], ["a<end_of_utterance>b"], ["<ima", "ge>"], ["<", "s", ">"]], ids=str
)
def test_a_typed_control_token_is_text(client, role, parts):
    def prompt_tokens(*words):
        return client.chat(turn(role, *words), user(noise(9, 9)), max_tokens=1)["usage"]["prompt_tokens"]

    assert prompt_tokens(*parts) - prompt_tokens("") == len("".join(parts))


def test_half_a_surrogate_pair_is_a_replacement_character(client):
    body = json.dumps(client.body(user("cut \ud83e"), cache_salt="\udc00"))
    reply = client.http.post("/v1/chat/completions", content=body)
    assert content(reply.json()) == content(client.chat(user("cut \ufffd")))


def test_a_body_in_utf16_or_with_a_bom_is_read(client):
    text = json.dumps(client.body(user("é")), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        reply = client.http.post("/v1/chat/completions", content=text.encode(encoding))
        assert content(reply.json()) == content(client.chat(user("é")))


def test_each_page_of_a_tiff_is_an_image_and_image_url_may_be_a_string(client):
    pages = [noise(50, 40, seed) for seed in (1, 2)]
    url = picture(saved(pages[0], "TIFF", save_all=True, append_images=pages[1:]))["image_url"]["url"]
    apart, together = (
        client.chat(user(*pages, "?")),
        client.chat(user({"type": "image_url", "image_url": url}, "?")),
    )
    assert (content(together), tiles(together)) == (content(apart), (0, 20))


def test_detail_and_max_tiles_set_what_an_image_costs(tiny_model):
    with served(tiny_model, max_tiles=8) as client:

        def cost(detail, **fields):
            return tiles(client.chat(user(picture(noise(90, 90), detail)), **fields))[1]

        assert [cost("low"), cost("original"), cost("high", max_tiles=99), cost("high", max_tiles=4)] == [
            1,
            5,
            5,
            1,
        ]


def test_the_served_model_name_and_the_chat_template_can_be_overridden(tiny_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("\ufeff{% for m in messages %}[{{ m.content }}]{% endfor %}\r\n")
    with served(tiny_model, served_model_name="one,two", chat_template=str(template)) as client:
        reply = client.chat(HELLO, model="two")
        assert (reply["model"], reply["usage"]["prompt_tokens"]) == ("two", len("[Hello]"))
        assert client.post(HELLO, model=str(tiny_model)).json()["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [user({"type": "input_audio"})]}, "messages[0].content[0].type"),
        ({"messages": [user("x", {"type": "image_url"})]}, "messages[0].content[1]"),
        ({"messages": [user(picture(b"junk"))]}, "messages[0].content[0]"),
        ({"temperature": 3}, "temperature"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": [1]}, "stop[0]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_a_400_that_names_it(client, fields, param, stream):
    reply = client.post(HELLO, stream=stream, **fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error["message"].startswith(param)


def test_an_unknown_route_is_a_404_in_openais_error_format(client):
    reply = client.http.get("/v1/nothing")
    assert (reply.status_code, set(reply.json()["error"])) == (404, {"message", "type", "param", "code"})
