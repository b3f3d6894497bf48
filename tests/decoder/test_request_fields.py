"""Banned tokens and the prompt's log-probabilities, against transformers, on each sampler."""

from dataclasses import replace

import pytest
import torch
import transformers

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.model_runner import STEP_COST_IN_TOKENS
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.server.admission import check
from tests.support import tiny

PROMPT = torch.randint(20, 200, (150,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.idefics3(tmp_path_factory.mktemp("fields"))


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module", params=["host", "device"])
def new_engine(request, folder):
    checkpoint = Checkpoint.open(str(folder))
    weights = Weights(checkpoint, "text", choose_backend("cpu", threads=1))
    model = TextModel(read_architecture(checkpoint.config), weights)

    def new(step_tokens=512, blocks=100, speculate=0):
        engine = Engine(model, Capacity(200, step_tokens, 8, [blocks], speculate))
        if request.param == "device":
            forward = engine.runner.forward
            engine.runner.forward = lambda batch: torch.from_numpy(forward(batch))
        return engine

    return new


def run(engine, *requests):
    """Each request's updates."""
    updates = {Sequence(request): [] for request in requests}
    for request, sequence in zip(requests, updates, strict=True):
        check(request, engine)
        engine.scheduler.add(sequence)
    while engine.busy:
        for sequence, update in engine.step():
            updates[sequence].append(update)
    return list(updates.values())


def ids(updates):
    return [token.id for update in updates for token in update.tokens]


@pytest.mark.parametrize("speculate", [0, 4])
def test_banned_tokens_give_transformers_output_also_after_a_failover(
    new_engine, reference, monkeypatch, speculate
):
    monkeypatch.setitem(STEP_COST_IN_TOKENS, "cpu", 10**6)
    allowed, bad_words = [5, 6, 7, 8, 9], [[6], [7, 7, 7], [8, 8, 8], [9, 9, 9], [7, 8, 9]]
    expected = reference.generate(
        torch.tensor([PROMPT]),
        do_sample=False,
        max_new_tokens=40,
        min_new_tokens=25,
        eos_token_id=5,
        bad_words_ids=bad_words,
        sequence_bias=[[[5], 100.0]],
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )[0, len(PROMPT) :].tolist()
    assert len(expected) == 26
    sampling = SamplingParams(
        40, [5], logit_bias={5: 100.0}, min_tokens=25, bad_words=bad_words, allowed_tokens=allowed
    )
    requests = [GenerateRequest("", PROMPT, [], sampling, expected[:sent]) for sent in (0, 11)]
    engine = new_engine(speculate=speculate)
    assert list(map(ids, run(engine, *requests))) == [expected, expected[11:]]
    assert bool(engine.scheduler.accepted_tokens) == bool(speculate)


def test_a_bad_word_does_not_begin_in_the_prompt(new_engine):
    sampling = SamplingParams(3, allowed_tokens=[7], bad_words=[[PROMPT[-1], 7]])
    assert ids(*run(new_engine(), GenerateRequest("", PROMPT, [], sampling))) == [7, 7, 7]


def test_a_request_that_bans_every_token_fails_alone_and_says_why(new_engine):
    cornered = SamplingParams(5, allowed_tokens=[7], bad_words=[[7, 7]])
    failed, other = run(
        new_engine(), *(GenerateRequest("", [3], [], x) for x in (cornered, SamplingParams(5)))
    )
    assert (ids(failed), failed[-1].finish, len(ids(other))) == ([7], "error", 5)
    assert "no token" in failed[-1].error


def assert_scored(updates, prompt, reference, top):
    with torch.inference_mode():
        rows = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    first, *later = updates
    assert [token.id for token in first.prompt] == prompt[1:] and not any(x.prompt for x in later)
    for token, row in zip(first.prompt, rows, strict=True):
        own = row[token.id].item()
        assert token.logprob == pytest.approx(own, abs=1e-3)
        assert (row > own + 1e-3).sum() < token.rank <= (row > own - 1e-3).sum()
        assert [value for _, value in token.top] == pytest.approx(row.topk(top).values.tolist(), abs=1e-3)
        assert all(abs(row[index] - value) < 1e-3 for index, value in token.top)


@pytest.mark.parametrize(("step_tokens", "speculate"), [(512, 0), (7, 3)])
def test_a_prompts_log_probabilities_are_transformers_even_if_it_is_cached(
    new_engine, reference, step_tokens, speculate
):
    engine, plain = (
        new_engine(step_tokens, speculate=speculate),
        GenerateRequest("", PROMPT, [], SamplingParams(6)),
    )
    [answer] = run(engine, plain)
    scored, beside, fork = run(
        engine, replace(plain, prompt_logprobs=3), plain, replace(plain, prompt_logprobs=0)
    )
    assert_scored(scored, PROMPT, reference, 3)
    assert_scored(fork, PROMPT, reference, 0)
    assert ids(scored) == ids(beside) == ids(answer)
    [continued] = run(engine, replace(plain, prompt_logprobs=3, emitted=ids(answer)[:2]))
    assert (continued[0].prompt, continued[0].cached_tokens) == ([], 144)


def test_a_prompt_that_is_preempted_is_scored_once(new_engine, reference):
    engine = new_engine(step_tokens=20, blocks=11)
    talker = GenerateRequest("", [3] * 12, [], SamplingParams(45))
    _, scored = run(engine, talker, GenerateRequest("", PROMPT, [], SamplingParams(3), prompt_logprobs=1))
    assert engine.scheduler.preemptions
    assert_scored(scored, PROMPT, reference, 1)


@pytest.mark.parametrize("length", [1, 2, 200])
def test_a_prompt_can_be_scored_with_no_answer(new_engine, reference, length):
    prompt = (PROMPT * 2)[:length]
    [[update]] = run(
        new_engine(speculate=2), GenerateRequest("", prompt, [], SamplingParams(0), prompt_logprobs=2)
    )
    assert (update.tokens, update.finish) == ([], "length")
    assert_scored([update], prompt, reference, 2)


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(0),
        SamplingParams(1, bad_words=[[]]),
        SamplingParams(1, bad_words=[[3, 10**6]]),
        SamplingParams(1, allowed_tokens=[-1]),
        SamplingParams(1, [10**6], min_tokens=1),
    ],
)
def test_sampling_parameters_that_would_fail_a_step_are_refused_at_admission(new_engine, sampling):
    with pytest.raises(RequestError):
        check(GenerateRequest("", [3], [], sampling), new_engine())
