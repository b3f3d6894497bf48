"""Random experts, and transformers' output for them."""

import torch
from transformers import Gemma4TextConfig, Qwen3VLMoeTextConfig
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextSparseMoeBlock

from chiasm_core.compute.quant.quantised import Quantised, quantise


def random_experts(count, width, inner, format=torch.float32, group=None):
    def matrix(outputs, inputs):
        weight = torch.randn(outputs, inputs) / inputs**0.5
        if isinstance(format, str):
            return quantise(weight, format, torch.device("cpu"), group)
        return weight.to(format)

    torch.manual_seed(0)
    return [(matrix(2 * inner, width), matrix(width, inner)) for _ in range(count)]


@torch.no_grad()
def transformers_mix(experts, router, chosen, x):
    gate_up, down = (
        torch.stack([m.dequantised() if isinstance(m, Quantised) else m.float() for m in matrices])
        for matrices in zip(*experts, strict=True)
    )
    count, width, inner = down.shape
    config = Qwen3VLMoeTextConfig(
        head_dim=8,
        hidden_size=width,
        moe_intermediate_size=inner,
        num_experts=count,
        num_experts_per_tok=chosen,
    )
    block = Qwen3VLMoeTextSparseMoeBlock(config)
    block.load_state_dict({"gate.weight": router, "experts.gate_up_proj": gate_up, "experts.down_proj": down})
    return block(x[None])[0]


@torch.no_grad()
def gemmas_mix(experts, scales, chosen, x, logits):
    gate_up, down = map(torch.stack, zip(*experts, strict=True))
    count, width, inner = down.shape
    block = Gemma4TextExperts(
        Gemma4TextConfig(hidden_size=width, moe_intermediate_size=inner, num_experts=count)
    )
    block.load_state_dict({"gate_up_proj": gate_up, "down_proj": down})
    shares, choices = logits.softmax(1).topk(chosen)
    return block(x, choices, shares / shares.sum(1, keepdim=True) * scales[choices])
