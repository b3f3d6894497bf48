import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import builds, integers, just, lists, sampled_from
from torch.utils._python_dispatch import TorchDispatchMode

from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_decoder.runner.input_batch import count_tokens
from chiasm_decoder.runner.sampling import device
from chiasm_decoder.runner.sampling.device import sample_all
from chiasm_decoder.runner.sampling.host import sample
from chiasm_decoder.scheduling.sequence import Sequence

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of numpy, in Triton's interpreter

SAMPLINGS = builds(
    SamplingParams,
    max_tokens=just(1),
    temperature=sampled_from([1, 0, 0.3, 5.0, 1e-320]),
    top_p=sampled_from([1, 0, 0.37, 0.93]),
    top_k=sampled_from([0, -1, 1, 7, 16, 30, 2**62]),
    min_p=sampled_from([0, 0.1, 1]),
    presence_penalty=sampled_from([0, 1.5]),
    frequency_penalty=sampled_from([0, -0.7]),
    repetition_penalty=sampled_from([1, 0.5, 1.7]),
    logit_bias=sampled_from([{}, {3: 5.0, 1: -100.0}]),
    seed=integers(0, 2**63),
    top_logprobs=sampled_from([None, 0, 3, 20]),
    stop_tokens=just([0, 2]),
    min_tokens=sampled_from([0, 3]),
    bad_words=sampled_from([[], [[4], [4], *([first, 6] for first in range(6))]]),
    allowed_tokens=sampled_from([[], [2, 4, 6, 7, 11]]),
)


def sequence_of(sampling, output=()):
    return Sequence(GenerateRequest("", [0, 1, 1, 2], [], sampling, list(output)))


@pytest.fixture(scope="module", autouse=True)
def small_blocks(fast):
    """Makes a vocabulary of 200 take several blocks, and more than the candidates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "CANDIDATES", 16)
        patch.setattr(device, "WIDE_ROWS_AT_ONCE", 2)
        patch.setattr("chiasm_core.compute.gpu.triton_sampling.LARGEST_BLOCK", 128)
        yield


@settings(max_examples=25)
@given(lists(SAMPLINGS, min_size=1, max_size=6), integers(0, 999), sampled_from([12, 200]))
def test_the_device_sampler_gives_each_sequence_the_host_samplers_token(plain, samplings, seed, vocabulary):
    random = np.random.default_rng(seed)
    logits = np.round(random.normal(0, 6, (len(samplings), vocabulary))).astype(np.float32) / 4  # many ties
    logits[:, 5] = -np.inf
    sequences = [sequence_of(x, random.integers(12, size=random.integers(8)).tolist()) for x in samplings]
    tokens = sample_all(plain, plain.upload(logits).bfloat16(), sequences)
    for token, row, sequence in zip(tokens, logits, sequences, strict=True):
        allowed = np.isin(range(vocabulary), sequence.sampling.allowed_tokens or range(vocabulary))
        counts = count_tokens(sequence.tokens, 4, vocabulary)
        expected = sample(row, sequence.sampling, sequence.tokens, 4, allowed, counts)
        assert (token.id, token.logprob) == (expected.id, pytest.approx(expected.logprob, abs=1e-5))
        assert token.top == [(index, pytest.approx(value, abs=1e-5)) for index, value in expected.top]


def test_a_whole_vocabulary_gives_the_host_samplers_tokens_with_no_sort(plain, monkeypatch):
    class NoSort(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert "sort" not in operator.__name__
            return operator(*args, **kwargs or {})

    monkeypatch.setattr(device, "CANDIDATES", 1024)
    monkeypatch.setattr("chiasm_core.compute.gpu.triton_sampling.LARGEST_BLOCK", 2**17)
    monkeypatch.setattr("chiasm_core.compute.gpu.triton_sampling.WEIGHED", 2**17)
    filters = [{"top_k": 20, "top_p": 0.95, "top_logprobs": 5}, {"top_p": 0.9}, {"min_p": 1e-4}]
    sequences = [sequence_of(SamplingParams(1, temperature=1, seed=n, **x)) for n, x in enumerate(filters)]
    logits = (2 * torch.randn(3, 248_320, generator=torch.Generator().manual_seed(0))).bfloat16()
    with NoSort():
        tokens = sample_all(plain, plain.upload(logits), sequences)
    for token, row, sequence in zip(tokens, logits.float().numpy(), sequences, strict=True):
        assert token.id == sample(row, sequence.sampling, sequence.tokens, 4).id


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
def test_logits_that_are_not_finite_fail_only_their_row_and_index_nothing_out_of_range(plain, bad, options):
    sequence = sequence_of(SamplingParams(1, top_logprobs=1, **options))
    good, failed = sample_all(plain, plain.upload(torch.tensor([[0, 1, 2], [0, bad, 2]])), [sequence] * 2)
    assert good.id in range(3) and isinstance(failed, FloatingPointError)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
def test_a_row_with_every_token_banned_gives_an_error(plain, options):
    sequence = sequence_of(SamplingParams(1, bad_words=[[1]], allowed_tokens=[1], **options))
    [failed] = sample_all(plain, plain.upload(torch.tensor([[0.0, 1, 2]])), [sequence])
    assert isinstance(failed, ValueError) and "no token" in str(failed)
