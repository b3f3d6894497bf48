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
from chiasm_decoder.runner.model_runner import STEP_COST_IN_TOKENS
from chiasm_decoder.scheduling.drafts import DraftCost
from chiasm_decoder.scheduling.prompt_lookup import PromptLookup
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine
from tests.decoder.test_engine import run
from tests.support.tiny_gemma3 import gemma3
from tests.support.tiny_qwen import qwen

FEW_WORDS = {7: 40.0, 8: 40.0, 9: 40.0}  # so that a random model repeats itself, but not always


def follow(prompt, answer, hint=(), min_chance=1 / 7):
    """The steps and the computed tokens that a model which says `answer` would take."""
    tokens, steps, computed = list(prompt), 0, 0
    lookup = PromptLookup(tokens, len(prompt), list(hint))
    while rest := answer[len(tokens) - len(prompt) :]:
        draft, _ = lookup.propose(8, min_chance)
        right = [a == b for a, b in zip(draft, rest, strict=False)]
        tokens += rest[: 1 + [*right, False].index(False)]
        steps, computed = steps + 1, computed + 1 + len(draft)
    return steps, computed


@pytest.mark.parametrize("source", ["prompt", "hint"])
def test_a_copy_with_edits_and_moved_paragraphs_takes_few_steps(source):
    document = random.Random(0).choices(range(200_000), k=4000)
    copy = document[3000:3200] + document[100:300]
    answer = [0 if index % 50 == 49 else token for index, token in enumerate(copy)]
    steps, _ = follow(document, answer) if source == "prompt" else follow([1], answer, document)
    assert steps < 400 / 4


@pytest.mark.parametrize("batch_size", [1, 4, 32])
@pytest.mark.parametrize("words", [5, 30, 1000])
def test_drafts_that_do_not_help_cost_at_most_3_percent_and_resume_when_the_output_copies(batch_size, words):
    rng, token_cost = random.Random(0), DraftCost().min_chance(batch_size)
    prompt, hint, chatter = (rng.choices(range(words), k=k) for k in (3000, 3000, 500))
    steps, computed = follow(prompt, chatter, hint, token_cost)
    assert steps + token_cost * (computed - steps) < 1.03 * len(chatter)
    if words > 5:
        assert follow(prompt, chatter + prompt[:400], hint, token_cost)[0] < steps + 400 / 3


@pytest.mark.parametrize("kernels", [True, False])
def test_a_recurrent_model_keeps_the_accepted_part_of_a_draft(tmp_path, kernels):
    settings = DecoderSettings(device="cpu", threads=1, kernels=kernels, max_model_len=128, max_sequences=2)
    model = load_engine(Checkpoint.open(str(qwen(tmp_path, "qwen3_5"))), settings).model
    sampling = SamplingParams(80, temperature=1, top_logprobs=0)

    def generate(speculate, hints):
        engine = Engine(model, Capacity(128, 32, 16, [20], speculate, 9))
        requests = [GenerateRequest("", [n + 5] * 9, [], sampling, hint=x) for n, x in enumerate(hints)]
        said = run(engine, [*map(Sequence, requests)])
        return engine, [[t.id for t in each] for each in said], [t.logprob for each in said for t in each]

    _, answers, logprobs = generate(0, [[], []])
    edited = [[token ^ (index % 11 == 10) for index, token in enumerate(answer)] for answer in answers]
    engine, *drafted = generate(6, edited)
    assert drafted == [answers, pytest.approx(logprobs, abs=0 if kernels else 1e-3, rel=0)]
    scheduler = engine.scheduler
    assert 80 < scheduler.accepted_tokens < scheduler.draft_tokens
    assert engine.steps < 40 and scheduler.computed_tokens == 2 * (9 + 79)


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
