"""A thinking budget ends the reasoning at the same token in every API, with drafts and after a failover."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, ThinkingBudget
from chiasm_decoder.runner.input_batch import InputBatch
from chiasm_decoder.scheduling.sequence import Sequence
from tests.api.test_reasoning import ask
from tests.support.requests import user
from tests.support.script import scripted

RAMBLE = "0123456789" * 2  # a token each. The forced closer takes the place of one.


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 5},
        {"thinking_budget_tokens": 5},
        {"reasoning_budget_tokens": 5},
        {"reasoning": {"max_tokens": 5}},
        {"thinking": {"type": "enabled", "budget_tokens": 5}, "thinking_token_budget": 9},
    ],
)
def test_reasoning_ends_when_the_budget_is_spent(gateway_with, fields):
    assert ask(gateway_with("xml"), RAMBLE, **fields) == ("01234", RAMBLE[6:], [], "stop", 6)


@pytest.mark.parametrize(
    ("script", "budget", "thought", "text"),
    [
        ("\n<think>012345", 3, "012", "45"),
        ("<think>012", 0, None, "12"),
        ("<think>01</think>234567", 3, "01", "234567"),
        ("<think>012345</think>6", -1, "012345", "6"),
        ("0<think>12345", 2, None, "0<think>12345"),
    ],
)
def test_only_tokens_inside_a_reasoning_block_count(gateway_with, script, budget, thought, text):
    assert ask(gateway_with("json, may think"), script, thinking_token_budget=budget)[:2] == (thought, text)


def test_the_budget_message_is_forced_before_the_closer_and_must_be_plain_text(gateway_with):
    client, fields = gateway_with("xml"), {"reasoning_budget_tokens": 2}
    assert ask(client, RAMBLE, **fields, reasoning_budget_message="!?")[:2] == ("01!?", RAMBLE[5:])
    refusal = client.post(user("Go."), **fields, reasoning_budget_message="</think>").json()["error"]
    assert refusal["param"] == "reasoning_budget_message"


def test_a_schema_holds_for_the_answer_after_a_forced_closer(gateway_with):
    schema = {"enum": ["yes", "no"]}
    thought, text, *_ = ask(gateway_with("xml"), RAMBLE, thinking_token_budget=4, guided_json=schema)
    assert thought == "0123" and json.loads(text) in schema["enum"]


def test_anthropics_budget_tokens_binds(gateway_with):
    client, thinking = gateway_with("xml"), {"type": "enabled", "budget_tokens": 7}
    with scripted(client, RAMBLE):
        body = {"messages": [user("Go.")], "thinking": thinking, "max_tokens": 40, "temperature": 0}
        thought, text = client.http.post("/v1/messages", json=body).json()["content"]
    assert (thought["thinking"], text["text"]) == (RAMBLE[:7], RAMBLE[8:])


def test_a_prediction_that_thinks_on_past_the_budget_is_rejected_there(gateway_with):
    client, prediction = gateway_with("xml"), {"type": "content", "content": RAMBLE}
    with scripted(client, RAMBLE):
        reply = client.chat(user("Go."), max_tokens=20, thinking_token_budget=9, prediction=prediction)
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (RAMBLE[:9], RAMBLE[10:])
    assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0


OPENER, CLOSER = 0, 1


@given(
    st.builds(
        ThinkingBudget,
        *(st.integers(0, 4), st.just(OPENER), st.just([CLOSER]), st.booleans(), st.booleans(), st.just([2])),
        st.lists(st.integers(3, 4), max_size=2),
    ),
    st.lists(st.integers(0, 4), max_size=14),
)
def test_a_replay_and_a_draft_are_cut_where_plain_decoding_is(budget, wishes):
    def new(emitted):
        sampling = SamplingParams(99, thinking_budget=budget)
        return InputBatch(1, 5), Sequence(GenerateRequest("", [OPENER, 3], [], sampling, emitted))

    def forced(batch, sequence, draft=()):
        masks = batch.sampling_metadata([sequence], [tuple(draft)], None).masks
        return int(masks[0].argmax()) if masks else None

    (batch, sequence), output = new([]), []
    for wish in wishes:
        token = forced(batch, sequence)
        for split in range(len(output) + 1):
            assert forced(*new(output[:split]), draft=output[split:]) == token
        output.append(wish if token is None else token)
        sequence.append(output[-1])
    if budget.begun and len(output) > budget.tokens + len(budget.message):
        assert output.index(CLOSER) <= budget.tokens + len(budget.message)
