from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis.strategies import floats, integers

from chiasm_core.protocol.messages import SamplingParams
from chiasm_decoder.runner.input_batch import count_tokens
from chiasm_decoder.runner.sampling.host import adjust, candidates, penalize, sample


@given(integers(0, 999), floats(0.1, 2), integers(0, 40), floats(0.05, 1), floats(0, 0.5), floats(0.5, 2))
def test_the_sampling_distribution_equals_transformers(seed, temperature, top_k, top_p, min_p, penalty):
    logits, tokens = np.random.default_rng(seed).normal(0, 3, 300).astype(np.float32), [3, 5, 5, 8]
    sampling = SamplingParams(1, [], temperature, top_p, top_k, min_p, repetition_penalty=penalty)
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 300),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = steps(torch.tensor([tokens]), torch.from_numpy(logits).double()[None]).softmax(-1)[0]
    kept, weights = candidates(penalize(logits, sampling, count_tokens(tokens, 2, 300)), sampling)
    assert np.bincount(kept, weights / weights.sum(), 300) == pytest.approx(expected.numpy(), abs=1e-9)


def test_presence_and_frequency_penalties_count_only_the_output():
    sampling = SamplingParams(1, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 2.0})
    penalized = penalize(np.zeros(4), sampling, count_tokens([0, 1, 1, 2], 1, 4))
    assert adjust(penalized, sampling, [0, 1, 1, 2], 1).tolist() == [0, -1, -0.75, 2]


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_distribution(varied):
    logits = np.log([0.6, 0.3, 0.1])
    draws = ((n, [0]) if varied == "seed" else (0, [0] * n) for n in range(3000))
    counts = Counter(
        sample(logits, SamplingParams(1, temperature=1, seed=s), tokens, 0).id for s, tokens in draws
    )
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


@pytest.mark.parametrize("extreme", [{"temperature": 1e-320}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_extreme_settings_pick_the_best_token(extreme):
    sampling = SamplingParams(1, **{"temperature": 1, "seed": 3} | extreme)
    assert sample(np.array([1, 1.5, -2], np.float32), sampling, [0], 1).id == 1


def test_log_probabilities_are_the_models_own_before_any_bias():
    sampling = SamplingParams(1, logit_bias={2: 100}, top_logprobs=2)
    token = sample(np.log([0.3, 0.6, 0.1]), sampling, [0], 1)
    assert (token.id, token.logprob) == (2, pytest.approx(np.log(0.1)))
    assert token.top == [(1, pytest.approx(np.log(0.6))), (0, pytest.approx(np.log(0.3)))]
