"""Which special tokens appear in an answer."""

import pytest
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.requests import content, streamed_text, turn, user
from tests.support.script import scripted
from tests.support.stack import served

SCRIPT = "a<row_1_col_1>b<global-img>c"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "abc"),
        ({"skip_special_tokens": False}, SCRIPT),
        ({"stop": "<global-img>"}, "ab"),
        ({"stop": ">"}, "abc"),
        ({"stop": "<global-img>", "skip_special_tokens": False}, "a<row_1_col_1>b"),
        ({"stop": "1>b<global", "skip_special_tokens": False}, "a<row_1_col_"),
    ],
)
def test_special_tokens_are_spelled_out_if_asked_for_and_can_be_stop_strings(client, fields, expected):
    fields = fields | {"ignore_eos": False}
    with scripted(client, SCRIPT):
        assert content(client.chat(user("Go."), **fields)) == expected
        assert streamed_text(client.events(user("Go."), **fields)) == expected
        response = client.http.post("/v1/responses", json={"input": "Go."} | fields).json()
    assert response["output"][0]["content"][0]["text"] == expected


def test_special_tokens_that_carry_content_are_kept_and_taken_back_as_tokens(tmp_path):
    tiny.idefics3(tmp_path, text={"vocab_size": 320})
    markup = ["<otsl>", "<fcel>", "<nl>", "</otsl>", "<key_", "<|box_start|>", "<|box_end|>"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(markup, special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    answer = "<otsl><fcel>2<fcel>12.50<nl></otsl><key_1><|box_start|>(1,2)<|box_end|>"
    with served(tmp_path) as client, scripted(client, f"{answer}<global-img>") as script:
        assert content(client.chat(user("Go."), ignore_eos=False, max_tokens=99)) == answer
        assert streamed_text(client.events(user("Go."), ignore_eos=False, max_tokens=99)) == answer
        tools = [{"type": "function", "function": {"name": "f"}}]
        assert content(client.chat(user("Go."), tools=tools, max_tokens=len(script) - 1)) == answer
        messages = [user(answer), turn("assistant", answer), user("Go.")]
        tokens = client.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens.count(script[0]) == 1  # what the user typed stays text
