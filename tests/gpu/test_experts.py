from dataclasses import replace

import pytest
import torch

from chiasm_core.compute.experts import routed_experts
from chiasm_core.compute.gpu.graphs import Recorder
from chiasm_core.compute.kernel_check import require_close
from tests.support.experts import random_experts, transformers_mix


@pytest.mark.parametrize(
    ("format", "group", "tokens"),
    [
        (torch.float32, None, 1),
        (torch.float32, None, 70),
        ("int8", None, 20),
        ("int4", 8, 30),
        ("fp8", 16, 2),
    ],
    ids=str,
)
def test_tritons_experts_give_transformers_result(fast, format, group, tokens):
    experts = random_experts(5, 80, 48, format, group)
    x, router = torch.randn(tokens, 80) + 1, torch.randn(5, 80) / 8
    router[2] += 0.2  # every token chooses this one, so it has several jobs
    got = routed_experts(fast, experts, 5, 3)(fast.to_device(x), fast.to_device(x @ router.T), fast)
    torch.testing.assert_close(got.cpu(), transformers_mix(experts, router, 3, x), atol=1e-4, rtol=1e-4)


def test_many_experts_in_half_precision_are_chosen_as_plain_torch_chooses(fast, monkeypatch):
    monkeypatch.setattr("chiasm_core.compute.gpu.triton_experts.SCANNED", 8)
    fast = replace(fast, dtype=torch.float16)
    mix = routed_experts(
        fast,
        random_experts(128, 32, 16),
        128,
        8,
        "gelu_pytorch_tanh",
        torch.rand(128, device=fast.device),
    )
    x, logits = (
        fast.to_device(torch.randn(2, 32)),
        fast.to_device(torch.randn(2, 128).round()),
    )  # many are equal
    require_close(mix(x, logits, fast), mix(x, logits, replace(fast, triton=False)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_graph_replay_follows_new_routing_and_ignores_nan_in_its_padding(fast, strict_capture):
    mix = routed_experts(fast, random_experts(6, 32, 16, "int4"), 6, 2)
    x, logits = fast.to_device(torch.zeros(4, 32)), fast.to_device(torch.zeros(4, 6))
    replay = Recorder(fast).record(lambda: mix(x, logits, fast))
    x[:2], logits[:2] = torch.randn(2, 32), torch.randn(2, 6)
    x[2:], logits[2], logits[3] = torch.nan, torch.nan, -torch.inf
    require_close(replay()[:2], mix(x[:2], logits[:2], replace(fast, triton=False)))
