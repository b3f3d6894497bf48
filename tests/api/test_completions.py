"""/v1/completions, and prompt logprobs in every route."""

from importlib.metadata import version

import pytest
import torch
from openai import OpenAI

from tests.support.oracle import Oracle
from tests.support.requests import cached_tokens, noise, user
from tests.support.script import scripted

TEXT = "<s>The keeper of the lighthouse, 東京."

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of this route


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return Oracle(tiny_model)


@pytest.fixture(scope="module")
def openai(client):
    with OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as openai:
        yield openai


def complete(openai, **fields):
    return openai.completions.create(**{"model": "", "prompt": TEXT, "temperature": 0} | fields)


def tokenize(client, **fields):
    return client.http.post("/tokenize", json=fields).json()


@torch.no_grad()
def scores(oracle, **inputs):
    """[tokens - 1, vocabulary]: the distribution of each token but the first."""
    return oracle.model(**inputs).logits[0, :-1].log_softmax(-1)


def test_a_completion_has_16_tokens_by_default(openai):
    reply = complete(openai, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_a_completion_keeps_its_leading_space_and_reasoning_markers(gateway_with):
    client, body = gateway_with("xml"), {"prompt": "<think>", "max_tokens": None, "temperature": 0}
    with scripted(client, " Hm.</think>Yes, that is how it is."):
        [choice] = client.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" Hm.</think>Yes, that is how it is.", "stop")


def test_echo_logprobs_match_transformers_with_a_cold_or_warm_prefix_cache(client, openai, oracle):
    for _ in ("cold", "warm"):
        [choice] = complete(openai, echo=True, logprobs=1, max_tokens=3).choices
        tokens = client.stack.sequences[-1].tokens
        expected = scores(oracle, input_ids=torch.tensor([tokens]))
        first, *others = choice.logprobs.token_logprobs
        assert choice.text.startswith(TEXT) and first is None and choice.logprobs.top_logprobs[0] is None
        assert others == pytest.approx(
            [row[t].item() for row, t in zip(expected, tokens[1:], strict=True)], abs=1e-3
        )
        likeliest = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert likeliest == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)


def test_text_offsets_count_characters_and_the_eos_token_has_an_entry(client, openai):
    with scripted(client, "cd"):
        [choice] = complete(openai, prompt="<s>aéb", echo=True, logprobs=0).choices
    assert choice.text == "<s>aébcd"
    assert choice.logprobs.text_offset == [0, 3, 4, 5, 5, 6, 7, 8]
    assert choice.logprobs.tokens[-3:] == ["c", "d", "<end_of_utterance>"]


@pytest.mark.parametrize("logprobs", [None, 1])
def test_echo_with_max_tokens_0_returns_only_the_prompt(client, openai, logprobs):
    tokens = tokenize(client, prompt=TEXT)["tokens"]
    reply = complete(openai, prompt=tokens, echo=True, max_tokens=0, logprobs=logprobs, n=2)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(TEXT, "length")] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tokens), 0)
    if logprobs:
        assert [len(choice.logprobs.tokens) for choice in reply.choices] == [len(tokens)] * 2


def test_many_prompts_give_their_choices_in_order_whole_or_streamed(openai):
    fields = {"n": 2, "echo": True, "logprobs": 0, "max_tokens": 4, "extra_body": {"ignore_eos": True}}
    whole = complete(openai, prompt=["One", "Three"], **fields)
    alone = [complete(openai, prompt=prompt, **fields).choices[0].text for prompt in ("One", "Three")]
    assert [(choice.index, choice.text) for choice in whole.choices] == [(n, alone[n // 2]) for n in range(4)]
    *chunks, last = complete(
        openai, prompt=["One", "Three"], stream=True, stream_options={"include_usage": True}, **fields
    )
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [token for part in own for token in part.logprobs.tokens] == choice.logprobs.tokens
        assert [part.finish_reason for part in own if part.finish_reason] == ["length"]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (8, 16)


def test_prompt_logprobs_of_a_chat_with_an_image_match_transformers(client, oracle):
    image = noise(20, 20)
    inputs = oracle.inputs([("user", [image, "Well?"])])
    tokens, expected = inputs["input_ids"][0].tolist(), scores(oracle, **inputs)
    whole = client.chat(user(image, "Well?"), prompt_logprobs=2, n=2)
    chunk, *_ = client.events(user(image, "Well?"), prompt_logprobs=2)
    assert cached_tokens(whole) == 0
    for first, *places in (whole["prompt_logprobs"], chunk["prompt_logprobs"]):
        assert first is None
        for token, place, row in zip(tokens[1:], places, expected, strict=True):
            assert place[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
            assert place[str(token)]["rank"] == pytest.approx(1 + (row > row[token]).sum().item(), abs=1)
            assert {1, 2} <= {entry["rank"] for entry in place.values()}


def test_completions_and_responses_score_a_prompt_as_chat_does(client):
    def own(reply):
        return [next(iter(place.items()))[0] for place in reply["prompt_logprobs"][1:]]

    tokens, fields = tokenize(client, messages=[user("Go.")])["tokens"], {"prompt_logprobs": 0}
    completion = client.http.post("/v1/completions", json=fields | {"prompt": tokens, "max_tokens": 1})
    response = client.http.post("/v1/responses", json=fields | {"input": "Go.", "max_output_tokens": 1})
    replies = client.chat(user("Go."), **fields), completion.json()["choices"][0], response.json()
    assert [own(reply) for reply in replies] == [[str(token) for token in tokens[1:]]] * 3


@pytest.mark.parametrize(
    ("fields", "param", "why"),
    [
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [1, "a"]}, "prompt", "token ids"),
        ({"prompt": [10**30]}, "prompt", "not among"),
        ({"prompt": ["a", "a" * 3000]}, "prompt", "maximum context length"),
        ({"prompt": "<image>"}, "prompt", "placeholders"),
        ({"prompt": ["a"] * 17, "n": 2}, "n", "--max-choices"),
        ({"prompt": "a" * 2000, "n": 32, "prompt_logprobs": 20}, "prompt_logprobs", "limit"),
        ({"max_tokens": 0}, "max_tokens", "echo"),
        ({"suffix": "end"}, "suffix", "not supported"),
    ],
)
def test_an_invalid_completion_request_is_refused_by_name(client, fields, param, why):
    error = client.http.post("/v1/completions", json={"prompt": "a"} | fields).json()["error"]
    assert error["param"] == param and why in error["message"]


@pytest.mark.parametrize("name", ["prompt", "content"])
def test_a_raw_prompt_survives_tokenize_and_detokenize(client, name):
    tokens = tokenize(client, **{name: TEXT})["tokens"]
    assert len(tokens) == 1 + len(TEXT.removeprefix("<s>").encode())
    assert client.http.post("/detokenize", json={"tokens": tokens}).json()[name] == TEXT


def test_tokenize_returns_token_strs_and_detokenize_refuses_unknown_ids(client):
    assert tokenize(client, prompt="<s>a", return_token_strs=True)["token_strs"] == ["<s>", "a"]
    assert client.http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"


def test_the_version_route_returns_the_package_version(client):
    assert client.http.get("/version").json() == {"version": version("chiasm")}
