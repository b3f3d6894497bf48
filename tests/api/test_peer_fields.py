"""The fields that programs written for vLLM and llama.cpp send."""

import json
import logging
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm_gateway.answer.detokenizer import Detokenizer
from chiasm_gateway.api.common import peers
from tests.api.test_tools import WORD, prompt
from tests.support.requests import content, noise, streamed_text, turn, user
from tests.support.script import prompter_of, scripted, tokens_of

GO = user("Go.")
ROUTES = {
    "/v1/chat/completions": {"messages": [GO], "max_tokens": 1},
    "/v1/completions": {"prompt": "Go.", "max_tokens": 1},
    "/v1/messages": {"messages": [GO], "max_tokens": 1},
    "/v1/responses": {"input": "Go.", "max_output_tokens": 1},
}
# The peers' default values, which many clients send explicitly.
NEUTRAL = {
    "add_special_tokens": False,
    "adaptive_target": -1.0,
    "best_of": 1,
    "dry_base": 1.75,
    "dry_multiplier": 0.0,
    "dynatemp_range": 0.0,
    "echo": False,
    "grammar": "",
    "length_penalty": 1.0,
    "logit_bias": [],
    "lora": [],
    "min_keep": 0,
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "n_predict": -1,
    "n_probs": 0,
    "repeat_last_n": 64,
    "repeat_penalty": 1.0,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "structured_outputs": None,
    "top_n_sigma": -1.0,
    "typical_p": 1.0,
    "use_beam_search": False,
    "xtc_probability": 0.0,
}


def ids(client, text):
    return tokens_of(prompter_of(client.stack.settings["model"]), text)


def said(client, script, *messages, **fields):
    """The text and the finish reason. A stream must give the same text."""
    fields = {"max_tokens": 40, "ignore_eos": False} | fields
    with scripted(client, script):
        reply = client.chat(*messages or [GO], **fields)
        assert streamed_text(client.events(*messages or [GO], **fields)) == content(reply)
    return content(reply), reply["choices"][0]["finish_reason"]


def refusal(client, *messages, **fields):
    reply = client.post(*messages or [GO], **fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"regex": r"\d{3}"}}, r"\d{3}"),
        ({"structured_outputs": {"grammar": 'root ::= "a" | "b"'}}, "a|b"),
        ({"regex": r"\d{3}"}, r"\d{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        ({"guided_grammar": 'start: "a" | "b"'}, "a|b"),
        ({"grammar": 'root ::= "a" | "b"', "guided_grammar": 'root ::= "a" | "b"'}, "a|b"),
    ],
)
def test_every_field_for_choices_a_regex_or_a_grammar_constrains_the_answer(client, fields, pattern):
    assert re.fullmatch(pattern, content(client.chat(GO, **fields)))


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": {"const": {"a": 1}}}},
        {"format": {"const": {"a": 1}}},
        {"guided_json": '{"const": {"a": 1}}'},
        {"json_schema": {"const": {"a": 1}}, "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_object", "schema": {"const": {"a": 1}}}},
    ],
)
def test_every_field_for_a_json_schema_constrains_the_answer(client, fields):
    assert json.loads(content(client.chat(GO, max_tokens=200, **fields))) == {"a": 1}


def test_ollamas_format_json_constrains_the_answer_to_an_object(client):
    assert said(client, "Sure", format="json", max_tokens=1)[0] == "{"
    assert said(client, "Sure", format="")[0] == "Sure"


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_follows_every_name_of_the_token_limit(client, path):
    body = {name: value for name, value in ROUTES[path].items() if not name.startswith("max_")}
    for name in [
        "max_tokens",
        "max_completion_tokens",
        "max_output_tokens",
        "max_new_tokens",
        "n_predict",
        "num_predict",
    ]:
        usage = client.http.post(path, json=body | {name: 3, "ignore_eos": True}).json()["usage"]
        assert usage.get("completion_tokens", usage.get("output_tokens")) == 3, name


def test_repeat_penalty_is_the_repetition_penalty_unless_its_window_is_empty(client):
    for window, penalty in [(64, 1.3), (0, 1)]:
        client.chat(GO, repeat_penalty=1.3, repeat_last_n=window)
        assert client.stack.sequences[-1].sampling.repetition_penalty == penalty


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_spelling_of_thinking_on_or_off_gives_the_same_prompt(gateway_with, path):
    client = gateway_with("xml")

    def prompt_with(fields):
        client.http.post(path, json=ROUTES[path] | fields).raise_for_status()
        sequence = client.stack.sequences[-1]
        return sequence.tokens[: sequence.prompt_length]

    prompts = []
    for on in (False, True):
        prompts.append(prompt_with({"chat_template_kwargs": {"enable_thinking": on}}))
        switches = [{"think": on}, {"enable_thinking": on}, {"reasoning": {"enabled": on}}]
        for fields in [*switches, {"thinking": {"type": "enabled" if on else "disabled"}}]:
            assert prompt_with(fields) == prompts[-1], fields
    assert prompts[0] != prompts[1]
    high = prompt_with({"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "high"}})
    for fields in [{"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}, {"think": "high"}]:
        assert prompt_with(fields) == high, fields
    assert prompt_with({"reasoning": {"effort": "none"}}) == prompt_with({"reasoning_effort": "none"}) != high


def test_reasoning_comes_under_vllms_name_and_llama_cpps_unless_it_is_excluded(gateway_with):
    client, fields = gateway_with("xml"), {"max_tokens": 40, "ignore_eos": False}
    with scripted(client, "Hm.\n</think>\n\nYes."):
        message = client.chat(GO, **fields)["choices"][0]["message"]
        deltas = [chunk["choices"][0]["delta"] for chunk in client.events(GO, **fields) if chunk]
        excluded = client.chat(GO, reasoning={"exclude": True}, **fields)["choices"][0]["message"]
    for name in ("reasoning", "reasoning_content"):
        assert message[name] == "".join(delta.get(name, "") for delta in deltas) == "Hm."
        assert name not in excluded


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"system": "Be brief."}),
        ("/v1/chat/completions", {"text": {"format": {"type": "json_object"}}}),
        ("/v1/completions", {"tools": [{}]}),
        ("/v1/responses", {"n": 2}),
        ("/v1/messages", {"logprobs": True}),
        ("/v1/messages", {"thread": {"type": "continue"}}),
    ],
)
def test_a_field_that_the_route_cannot_follow_is_refused(client, path, fields):
    assert client.http.post(path, json=ROUTES[path] | fields).json()["error"]["param"] in fields


def test_a_stop_string_or_token_is_kept_only_if_asked(client):
    stops = [{"stop": ["cd"]}, {"stop_token_ids": ids(client, "d")}]
    assert [said(client, "abcdef", **stop) for stop in stops] == [("ab", "stop"), ("abc", "stop")]
    for stop in stops:
        assert said(client, "abcdef", include_stop_str_in_output=True, **stop) == ("abcd", "stop")


def test_stop_token_ids_apply_even_with_ignore_eos(client):
    fields = {"ignore_eos": True, "stop_token_ids": ids(client, "c")}
    assert said(client, "a<end_of_utterance>bc", **fields) == ("ab", "stop")


def test_nothing_ends_an_answer_before_min_tokens(client):
    assert said(client, "a.b.c.d", stop=["."], min_tokens=4) == ("a.b.c", "stop")
    with scripted(client, "a"):
        reply = client.chat(GO, ignore_eos=False, min_tokens=5)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (6, "stop")


@given(
    st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=3), max_size=3), st.integers(0, 6)
)
def test_an_answer_ends_at_the_first_stop_string_after_min_tokens(text, stops, least):
    answer, sent = Detokenizer(stops, keeps_stop=True), ""
    for n, letter in enumerate(text, 1):
        answer.may_stop = n > least
        sent += answer.add(letter.encode(), last=n == len(text))
        if answer.stopped:
            break
    ends = (n for n in range(least + 1, len(text) + 1) if text[:n].endswith(tuple(stops)))
    assert sent == text[: next(ends, len(text))]


def test_a_bad_word_is_never_finished(client):
    text, _ = said(client, "a cat, a cow", bad_words=["cat"])
    assert text.startswith("a ca") and text.endswith("a cow") and "cat" not in text


def test_only_allowed_token_ids_are_sampled(client):
    text = content(client.chat(GO, allowed_token_ids=ids(client, "xy"), temperature=2))
    assert re.fullmatch("[xy]{8}", text)


def test_logit_bias_may_be_a_list_of_pairs(client):
    x, y = ids(client, "xy")
    fields = {"allowed_token_ids": [x, y]}
    assert content(client.chat(GO, logit_bias=[[x, False]], **fields)) == "y" * 8
    assert content(client.chat(GO, logit_bias=[[x, 100]], **fields)) == "x" * 8


def test_add_generation_prompt_and_continue_final_message_set_the_prompts_end(client):
    turns, start = (GO, turn("assistant", "It is")), "<s>user: Go.<end_of_utterance>\nassistant: It is"
    assert prompt(client, *turns)[0] == start + "<end_of_utterance>\nassistant:"
    assert prompt(client, *turns, add_generation_prompt=False)[0] == start + "<end_of_utterance>\n"
    assert prompt(client, *turns, continue_final_message=True)[0] == start


def test_a_continued_message_keeps_its_first_space(client):
    turns = GO, turn("assistant", "It is")
    assert said(client, " late", *turns, continue_final_message=True) == (" late", "stop")
    assert said(client, " late", *turns) == ("late", "stop")


def test_mm_processor_kwargs_in_a_request_equal_the_flag(client):
    settings, message = {"size": {"longest_edge": 64}}, user(noise(90, 60))
    tuned = client.chat(message, logprobs=True, mm_processor_kwargs=settings)
    started = client.stack.gateway(mm_processor_kwargs=settings).chat(message, logprobs=True, cache_salt="s")
    assert content(tuned) == content(started)
    counts = [reply["usage"]["image_tiles"]["total"] for reply in (tuned, started, client.chat(message))]
    assert counts == [5, 5, 7]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"max_pixels": 1000}, "cannot set max_pixels. It can set do_image_splitting"),
        ({"do_image_splitting": "false"}, "true or false"),
        ({"size": {"longest_edge": 1.5}}, "longest_edge"),
        ({"size": {"longest_edge": -1}}, "longest_edge"),
        ({"size": {"longest_edge": 10**12}}, "at most"),
        ({"size": "x" * 5000}, "limit"),
    ],
)
def test_bad_mm_processor_kwargs_are_refused_only_if_there_is_an_image(client, settings, why):
    error = refusal(client, user(noise(9, 9)), mm_processor_kwargs=settings)
    assert error["param"] == "mm_processor_kwargs" and why in error["message"]
    assert client.post(GO, max_tokens=1, mm_processor_kwargs=settings).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"stop_token_ids": [5], "guided_json": WORD}, "stop_token_ids"),
        ({"reasoning": {"max_tokens": -2}}, "reasoning.max_tokens"),
        ({"messages": [GO | {"images": ["AAAA"]}]}, "messages[0].images"),
        ({"min_tokens": 9}, "min_tokens"),
        ({"n_predict": 0}, "n_predict"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"guided_choice": ["a"], "guided_regex": "b"}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"structured_outputs": {"whitespace_pattern": " *"}}, "structured_outputs.whitespace_pattern"),
        ({"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}, "media_io_kwargs.image"),
        ({"samplers": ["temperature", "top_k", "top_p", "min_p"]}, "samplers"),
    ],
)
def test_an_invalid_peer_field_is_refused_by_name(client, fields, param):
    assert refusal(client, **fields)["param"] == param


def test_each_unsupported_peer_field_is_refused_by_name(client):
    for name in " ".join(peers.PEER_FIELDS).split():
        error = refusal(client, **{name: 2})
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_takes_neutral_values_and_refuses_others(client, path):
    assert client.http.post(path, json=ROUTES[path] | NEUTRAL).status_code == 200
    assert client.http.post(path, json=ROUTES[path] | {"mirostat": 2}).json()["error"]["param"] == "mirostat"


def test_an_unknown_field_is_logged_once(client, caplog):
    with caplog.at_level(logging.WARNING, "chiasm_gateway"):
        for _ in range(2):
            client.chat(GO, user="ann", of_some_proxy="private", **{"private\nwords": 1})
    assert [record.args for record in caplog.records] == [("of_some_proxy",), ("(not shown)",)]


def test_switching_md_lists_every_refused_or_ignored_peer_field():
    page = (Path(__file__).parents[2] / "docs/switching.md").read_text()
    ignored = [peers.IGNORED[peer] for peer in ("vLLM", "llama.cpp", "Ollama")]
    names = " ".join([*peers.PEER_FIELDS, *ignored]).split()
    assert [name for name in names if f"`{name}`" not in page] == []
