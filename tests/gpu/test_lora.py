"""The gathered LoRA kernels, against each token's own merged weights."""

import pytest
import torch

from chiasm_core.compute.linear import Linear
from chiasm_core.compute.low_rank import Factors, triton_lora_works, with_slots


@pytest.mark.parametrize("tokens", [1, 19, 131])
def test_each_token_gets_its_own_slot_in_a_fused_layer(plain, fast, tokens):
    torch.manual_seed(tokens)
    outputs, weight, x = [130, 9, 20], torch.randn(159, 300), torch.randn(tokens, 300)
    layer, slots = with_slots(fast, Linear(plain, weight), 3, outputs, 18)
    assert triton_lora_works(fast.device, fast.dtype)
    merged = [weight]
    for slot, ranks in enumerate([(18, 0, 3), (0, 0, 0), (1, 17, 16)], 1):
        parts = [
            Factors(torch.randn(r, 300) / 8, torch.randn(n, r)) for n, r in zip(outputs, ranks, strict=True)
        ]
        slots.set(slot, parts)
        merged.append(weight + torch.cat([part.b @ part.a for part in parts]))
    ids = torch.randint(4, (tokens,), dtype=torch.int32)
    expected = torch.einsum("ti,toi->to", x, torch.stack(merged)[ids])
    got = layer(x.to(fast.device), ids.to(fast.device)).cpu()
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-4)
