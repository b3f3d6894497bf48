"""The reader for DeepSeek-OCR 2's text model: DeepSeek-V2's experts, with ordinary attention."""

from typing import Any

from chiasm_core.errors import SetupError
from chiasm_decoder.model.readers import config_fields as fields
from chiasm_decoder.model.shapes import Architecture, ExpertsShape, KVCacheGroup, LayerShape


def read_deepseek_ocr2(text: Any) -> Architecture:
    fields.require(vars(text), topk_method="greedy", routed_scaling_factor=1, mlp_bias=False)
    if len(text.mlp_layer_types or ()) != text.num_hidden_layers:
        raise SetupError("The model's mlp_layer_types must say of each layer whether it is dense or sparse.")
    experts = ExpertsShape(
        *(text.n_routed_experts, text.num_experts_per_tok, text.moe_intermediate_size, text.hidden_act),
        shared_width=text.n_shared_experts * text.moe_intermediate_size,
        gates_shared=False,
        renormalise=False,
    )
    attention = fields.attention(text, qkv_bias=text.attention_bias, out_bias=text.attention_bias)
    layers = [
        LayerShape(attention, experts if kind == "sparse" else fields.dense(text))
        for kind in text.mlp_layer_types
    ]
    return fields.assemble(text, [KVCacheGroup(None, fields.rope(text))], layers)
