import psutil
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis.strategies import integers, just, lists, sampled_from

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.delta_net import new_states
from chiasm_core.compute.delta_net_layout import DeltaNetShape
from tests.support.delta_net import (
    WIDTH,
    Ours,
    assert_matches_transformers,
    assert_writes_only_its_slots,
    oracle,
)

PLAIN = Backend(torch.device("cpu"), torch.float32)
SMALL, REAL = DeltaNetShape(2, 4, 12, 20, 4), DeltaNetShape(16, 32, 128, 128, 4)
shapes = sampled_from(
    [SMALL, DeltaNetShape(1, 3, 40, 33, 2), DeltaNetShape(3, 3, 8, 8, 5), DeltaNetShape(1, 2, 128, 128, 4)]
)
cuttings = lists(lists(just(1) | integers(1, 90), min_size=1, max_size=4), min_size=1, max_size=3)


@settings(max_examples=25)
@given(shapes, cuttings)
@example(REAL, [[70, 1, 1], [1, 1, 20]])
def test_a_delta_net_matches_transformers_on_any_mix_of_prefills_and_decodes(fast, shape, cuts):
    for backend in (fast, PLAIN):
        assert_matches_transformers(backend, shape, oracle(shape), cuts)


def test_heads_that_forget_at_once_or_never_stay_exact_on_a_repeated_token(fast):
    layer = oracle(SMALL)
    layer.A_log.copy_(torch.tensor([-30, -3, 3, 8]))
    inputs = [3 * torch.randn(1, WIDTH).expand(150, -1)]
    for backend in (fast, PLAIN):
        assert_matches_transformers(backend, SMALL, layer, [[149, 1]], 1e-3, inputs)


def test_a_bfloat16_delta_net_stays_close_to_transformers():
    assert_matches_transformers(Backend(PLAIN.device, torch.bfloat16), SMALL, oracle(SMALL), [[70, 1]], 0.05)


@settings(max_examples=25)
@given(shapes, cuttings)
def test_the_c_delta_net_gives_the_same_bits_in_any_batch_and_chunking(fast, shape, cuts):
    ours = Ours(fast, shape, oracle(shape))
    prompts = [ours.project(torch.randn(sum(sizes), WIDTH)) for sizes in cuts]
    for prompt, together in zip(prompts, ours.in_chunks(prompts, cuts), strict=True):
        assert torch.equal(together, *ours.step((prompt, -1, -1)))


def test_a_step_writes_only_its_own_state_slots(fast):
    for backend in (fast, PLAIN):
        assert_writes_only_its_slots(backend, SMALL)


def test_state_slots_take_no_memory_until_they_are_written(fast):
    before = psutil.Process().memory_info().rss
    states = new_states(fast, REAL, 256)
    assert psutil.Process().memory_info().rss - before < states.matrices.nbytes / 20


def test_a_misshapen_input_never_reaches_the_kernel(fast):
    with pytest.raises(ValueError, match="width 8"):
        Ours(fast, SMALL, oracle(SMALL)).step((torch.randn(2, 215), -1, 0))
