import logging
import re

import pytest

from tests.support.requests import eventually, noise, picture, user


@pytest.fixture
def line(client, caplog, tiny_model):
    """Sends a request, and gives its log line without the time that it took, and with the model as MODEL."""

    def send(method, path, body=None):
        def lines():
            return [r.getMessage() for r in caplog.records if r.getMessage().startswith(path.split("?")[0])]

        caplog.clear()
        with caplog.at_level(logging.INFO, "chiasm_core"):
            client.http.request(method, path, json=body)
            [found] = eventually(lines)  # it is written after the reply
        assert "private" not in caplog.text
        return re.sub(r" in \S+ s", "", found).replace(f"model={tiny_model}", "model=MODEL")

    return send


@pytest.mark.parametrize("stream", [False, True])
def test_a_success_is_logged_with_its_tokens_and_tiles(client, line, stream):
    body = client.body(
        user(picture(noise(9, 9, seed=stream), "low"), "private"), stream=stream, cache_salt=str(stream)
    )
    assert line("POST", "/v1/chat/completions", body) == (
        "/v1/chat/completions 200 prompt_tokens=45 cached_tokens=0 "
        "completion_tokens=8 tiles=1 encoded_tiles=1 model=MODEL"
    )


@pytest.mark.parametrize(
    ("path", "body", "rest"),
    [
        (
            "/v1/completions",
            {"prompt": "private " * 400},
            "400 code=context_length_exceeded param=prompt model=MODEL",
        ),
        (
            "/v1/messages",
            {"messages": [user("a")], "model": "private"},
            "404 code=model_not_found param=model",
        ),
        (
            "/v1/responses",
            {"input": "a", "logit_bias": {"private": 1}},
            "400 code=invalid_request param=logit_bias",
        ),
        ("/tokenize", {"messages": [{"role": "private"}]}, "400 code=invalid_request param=messages[0].role"),
    ],
)
def test_a_refusal_is_logged_with_its_code_and_field(line, path, body, rest):
    assert line("POST", path, body) == f"{path} {rest}"


def test_an_unknown_route_is_logged_as_one_word_without_its_query(line):
    assert line("GET", "/props%0A?key=private") == "/props%0A 404 code=unknown_route method=GET"
    assert line("GET", "/v1/completions") == "/v1/completions 405 code=unknown_route method=GET"
