import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.runner.drafter import NgramDrafter
from chiasm_decoder.runner.model_runner import STEP_COST_IN_TOKENS
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine
from tests.decoder.test_engine import run
from tests.support.tiny_gemma3 import gemma3

FEW_WORDS = {7: 40.0, 8: 40.0, 9: 40.0}  # so that a random model repeats itself, but not always


def follow(prompt, answer, most=8):
    """The steps and the computed tokens that a model which says `answer` would take."""
    drafter, done, steps, computed = NgramDrafter(), 0, 0, 0
    while done < len(answer):
        draft = drafter.propose(prompt + answer[:done], [], most, 1 / 6)
        right = [a == b for a, b in zip(draft, answer[done:], strict=False)]
        done, steps, computed = done + 1 + [*right, False].index(False), steps + 1, computed + 1 + len(draft)
    return steps, computed


def test_a_copy_with_edits_takes_few_steps():
    document = random.Random(0).choices(range(200_000), k=400)
    steps, _ = follow(document, [0 if index % 50 == 49 else token for index, token in enumerate(document)])
    assert steps < 400 / 4


def test_drafting_stops_while_drafts_are_rejected_and_resumes_when_the_output_copies():
    rng = random.Random(0)
    prompt, chatter = rng.choices(range(30), k=3000), rng.choices(range(30), k=500)
    steps, computed = follow(prompt, chatter)
    assert computed < 1.1 * steps
    assert follow(prompt, chatter + prompt[:400])[0] < steps + 400 / 4


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "plain"])
def model(request, tmp_path_factory):
    checkpoint = Checkpoint.open(str(gemma3(tmp_path_factory.mktemp("gemma"))))
    return load_engine(checkpoint, DecoderSettings(device="cpu", threads=1, kernels=request.param)).model


def answers(model, samplings, speculate, blocks=40, most=4):
    engine = Engine(model, Capacity(90, 32, most, [blocks] * 2, speculate))
    sequences = [
        Sequence(GenerateRequest("", [7, 8, 9, 9] * 8 + [n], [], s)) for n, s in enumerate(samplings)
    ]
    said = run(engine, sequences)
    assert all(pool.available == pool.size for pool in engine.cache.pools)
    return engine, sequences, said


samplings = st.builds(
    SamplingParams,
    st.integers(1, 70),
    st.sampled_from([[], [9]]),
    st.sampled_from([0, 0.3, 1]),
    frequency_penalty=st.sampled_from([0, 0.1]),
    logit_bias=st.just(FEW_WORDS),
    seed=st.integers(0, 9),
    top_logprobs=st.just(0),
)


@settings(max_examples=20)
@given(st.lists(samplings, min_size=1, max_size=3), st.integers(1, 9), st.sampled_from([7, 40]))
def test_speculation_changes_no_token_or_log_probability(model, samplings, speculate, blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(STEP_COST_IN_TOKENS, "cpu", 10**6)  # so that it drafts all it can
        *_, said = answers(model, samplings, speculate, blocks, most=16)
    tolerance = 0 if model.backend.kernels else 1e-3
    assert [[(t.id, t.logprob) for t in answer] for answer in said] == [
        [(t.id, pytest.approx(t.logprob, abs=tolerance, rel=0)) for t in answer]
        for answer in answers(model, samplings, 0)[2]
    ]


def test_blocks_that_held_rejected_drafts_are_right_for_the_next_request(model):
    sampling = SamplingParams(50, temperature=1.5, logit_bias=FEW_WORDS, top_logprobs=0)
    engine, [first], [said] = answers(model, [sampling], 6, most=1)
    assert 0 < engine.scheduler.accepted_tokens < engine.scheduler.draft_tokens
    again = Sequence(GenerateRequest("", first.tokens[:-2], [], replace(sampling, max_tokens=2)))
    [repeated] = run(engine, [again])
    assert again.cached_tokens == 80
    assert [(t.id, t.logprob) for t in repeated] == [
        (t.id, pytest.approx(t.logprob, abs=1e-3)) for t in said[-2:]
    ]
