"""Snapshots, rollback and failover on Qwen3.5 and Qwen4, whose recurrent state cannot be rewound."""

import pytest

from tests.cluster.inside import before_each_step
from tests.support.oracle import Oracle
from tests.support.requests import cached_tokens, noise, tiles, user
from tests.support.stack import served
from tests.support.tiny_qwen import qwen
from tests.support.tiny_qwen4 import qwen4

QUESTION = "Describe this picture, slowly and in as much detail as you can."


@pytest.fixture(scope="module", params=["qwen3_5", "qwen4_exp"])
def folder(request, tmp_path_factory):
    build = qwen if request.param == "qwen3_5" else qwen4
    return build(tmp_path_factory.mktemp("qwen"), request.param)


@pytest.fixture(scope="module")
def client(folder):
    with served(folder, cache_bytes=1) as client:
        yield client


def test_a_new_question_computes_only_what_follows_its_images_last_block(client, folder):
    oracle, image = Oracle(folder), noise(104, 72)
    oracle.check(client, [("user", [image, QUESTION])])
    reply = oracle.check(client, [("user", [image, "Who made it?"])])
    image_end = client.stack.sequences[-1].spans[-1].end
    assert (cached_tokens(reply), tiles(reply)) == (image_end - image_end % 16, (0, 1))


def test_a_next_turn_computes_only_what_follows_the_last_turn_that_it_shares(client, folder):
    oracle, opening = Oracle(folder), ("user", [noise(64, 64, 1), QUESTION])
    first = oracle.check(client, [opening])
    second = oracle.check(client, [opening, ("assistant", ["A blur."]), ("user", ["Go on."])])
    assert cached_tokens(second) >= first["usage"]["prompt_tokens"] - 16


def test_the_oracle_check_fails_if_a_snapshot_is_not_restored(client, folder, monkeypatch):
    oracle, image = Oracle(folder), noise(104, 72, 2)
    oracle.check(client, [("user", [image, QUESTION])])
    monkeypatch.setattr(client.stack.decoders[0].engine.cache.states, "adopt", lambda *_: None)
    with pytest.raises(AssertionError):
        oracle.check(client, [("user", [image, "Who made it?"])])


def test_speculation_rolls_the_state_back_after_a_rejected_draft(client, folder):
    fields = {
        "max_tokens": 120,
        "temperature": 1.5,
        "seed": 1,
        "logit_bias": dict.fromkeys([7, 8], 40),
        "logprobs": True,
    }
    with served(folder, speculate=4) as speculating:
        reply, engine = speculating.chat(user(QUESTION), **fields), speculating.stack.decoders[0].engine
    assert 0 < engine.scheduler.accepted_tokens < engine.scheduler.draft_tokens
    assert reply["choices"] == client.chat(user(QUESTION), **fields)["choices"]


def test_an_answer_goes_on_unchanged_after_a_failed_step_and_at_another_decoder(client, folder):
    message, fields, steps = (
        user(noise(64, 64, 3), QUESTION),
        {"max_tokens": 60, "temperature": 1, "seed": 1, "n": 2},
        [],
    )

    def strike(batch):
        steps.append(len(batch.logits_indices))
        if steps.count(2) == 5 and steps[-1] == 2:
            raise MemoryError
        if len(steps) == 30:
            raise SystemExit

    with served(folder, decoders=2) as failing:
        for decoder in failing.stack.decoders:
            before_each_step(decoder, strike)
        assert failing.chat(message, **fields)["choices"] == client.chat(message, **fields)["choices"]
        assert failing.metric("chiasm_failovers_total", service="decoder") and len(steps) > 30
