"""Compares a served text model with transformers on each engine path, and disables features to test that."""

import string
from dataclasses import replace
from unittest import mock

import pytest
import transformers

from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.runner import batch
from tests.support.oracle import conversation
from tests.support.requests import turn
from tests.support.stack import served


def letters_of(oracle):
    vocabulary = transformers.AutoTokenizer.from_pretrained(oracle.folder).get_vocab()
    return {letter: vocabulary[letter] for letter in string.ascii_letters if letter in vocabulary}


def check_choices(oracle, client, turns, **fields):
    """Each choice's log-probabilities must be transformers'. Only letters are sampled, so ids are known."""
    letters, inputs = letters_of(oracle), oracle.inputs(turns)
    bias = dict.fromkeys(letters.values(), 100)
    messages = (turn(role, *parts) for role, parts in turns)
    reply = client.chat(*messages, temperature=2, seed=0, logprobs=True, logit_bias=bias, **fields)
    for choice in reply["choices"]:
        entries = choice["logprobs"]["content"]
        answer = [letters[entry["token"]] for entry in entries]
        expected = oracle.logprobs(inputs, answer)[range(len(answer)), answer]
        assert [entry["logprob"] for entry in entries] == pytest.approx(expected.tolist(), abs=1e-3)
    return [choice["message"]["content"] for choice in reply["choices"]]


def check_every_path(oracle, kernels):
    """Checks cold, cached and forked requests, chunked prefill, and choices that preempt each other."""
    length = oracle.inputs(conversation())["input_ids"].shape[1]
    room = {"max_model_len": length + 48, "kv_cache_tokens": length + 48}
    unreserved = mock.patch(
        "chiasm_decoder.startup.pools.RESERVED_OUTPUT", 0
    )  # or admission would prevent preemption
    with unreserved, served(oracle.folder, kernels=kernels, step_tokens=23, **room) as client:
        oracle.check(client, conversation())
        warm = oracle.check(client, conversation())
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] >= length - 16
        answers = check_choices(oracle, client, conversation(seed=10), n=3, max_tokens=40)
        assert len(set(answers)) == 3
        assert client.stack.decoders[0].engine.scheduler.preemptions


def check_drafts(oracle):
    """An answer of two letters repeats itself, so that some drafts are right and some wrong."""
    letters = letters_of(oracle)
    fields = {"logit_bias": {letters["a"]: 100, letters["b"]: 100}, "temperature": 2, "seed": 1}
    with served(oracle.folder, speculate=3) as client:
        oracle.check(client, conversation(), fields | {"max_tokens": 60})
        engine = client.stack.decoders[0].engine
        assert 0 < engine.scheduler.accepted_tokens < engine.scheduler.draft_tokens


def check_disagrees(oracle):
    with served(oracle.folder) as client, pytest.raises(AssertionError) as failure:
        oracle.check(client, conversation(), {"max_tokens": 3})
    assert "pytest.approx" in str(failure.traceback[-1].statement)  # a log-probability, and not a refusal


def changing_the_shape(change):
    def switch_off(patch):
        patch.setattr(
            "chiasm_decoder.startup.loading.read_architecture",
            lambda config: change(read_architecture(config)),
        )

    return switch_off


def changing_the_batch(**changes):
    def switch_off(patch):
        make = batch.Batch

        def changed(**fields):
            return make(**fields | {name: change(fields[name]) for name, change in changes.items()})

        patch.setattr(batch, "Batch", changed)

    return switch_off


def with_rope(shape, change):
    """`change` maps a KV cache group's Rope to new values of its fields."""
    kinds = [replace(kind, rope=replace(kind.rope, **change(kind.rope))) for kind in shape.kv_cache_groups]
    return replace(shape, kv_cache_groups=kinds)
