"""Qwen2 and Qwen3, and the text models of Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from dataclasses import replace
from typing import Any

from chiasm_decoder.model.readers.settings import (
    FULL,
    LINEAR,
    assemble,
    contiguous_mrope,
    interleaved_mrope,
    read_attention,
    read_dense,
    read_layer_types,
    read_rope,
    require,
)
from chiasm_decoder.model.shapes import (
    Architecture,
    AttentionShape,
    DeltaNetShape,
    DenseShape,
    ExpertsShape,
    KVCacheGroup,
    LayerShape,
)


def read_qwen2(text: Any) -> Architecture:
    return read_plain_qwen(text, read_attention(text, qkv_bias=True))


def read_qwen3(text: Any) -> Architecture:
    bias = text.attention_bias
    return read_plain_qwen(text, read_attention(text, qkv_bias=bias, out_bias=bias, qk_norm=True))


def read_plain_qwen(text: Any, attention: AttentionShape) -> Architecture:
    require(vars(text), use_sliding_window=False)
    layers = [LayerShape(attention, read_dense(text)) for _ in read_layer_types(text, FULL)]
    return assemble(text, [KVCacheGroup(None, read_rope(text))], layers, tied=text.tie_word_embeddings)


def read_qwen2_5_vl(text: Any) -> Architecture:
    require(vars(text), use_sliding_window=False)
    layer = LayerShape(read_attention(text, qkv_bias=True), read_dense(text))
    kinds = [KVCacheGroup(None, contiguous_mrope(read_rope(text), [16, 24, 24]))]
    return assemble(text, kinds, [layer for _ in read_layer_types(text, FULL)])


def read_qwen3_vl(text: Any) -> Architecture:
    require(vars(text), use_sliding_window=False)
    attention = read_attention(text, qkv_bias=text.attention_bias, out_bias=text.attention_bias, qk_norm=True)
    kinds = [KVCacheGroup(None, interleaved_mrope(read_rope(text), [24, 20, 20]))]
    return assemble(text, kinds, [LayerShape(attention, read_dense(text))] * text.num_hidden_layers)


def read_qwen3_vl_moe(text: Any) -> Architecture:
    shape = read_qwen3_vl(text)
    layers = list(shape.layers)
    for index in range(text.decoder_sparse_step - 1, len(layers), text.decoder_sparse_step):
        if text.num_experts and index not in text.mlp_only_layers:
            layers[index] = replace(layers[index], feed_forward=read_experts(text))
    return replace(shape, layers=layers)


def read_qwen3_5(text: Any) -> Architecture:
    return read_qwen3_5_with(text, read_dense(text))


def read_qwen3_5_moe(text: Any) -> Architecture:
    require(vars(text), mlp_only_layers=[], decoder_sparse_step=1)
    experts = replace(read_experts(text), shared_width=text.shared_expert_intermediate_size)
    return read_qwen3_5_with(text, experts)


def read_qwen3_5_with(text: Any, feed_forward: DenseShape | ExpertsShape) -> Architecture:
    require(vars(text), attn_output_gate=True, hidden_act="silu", output_gate_type="swish")
    bias = text.attention_bias
    mixers: dict[str, AttentionShape | DeltaNetShape] = {
        FULL: read_attention(text, qkv_bias=bias, out_bias=bias, qk_norm=True, output_gate=True),
        LINEAR: DeltaNetShape(
            key_heads=text.linear_num_key_heads,
            value_heads=text.linear_num_value_heads,
            key_dim=text.linear_key_head_dim,
            value_dim=text.linear_value_head_dim,
            conv_width=text.linear_conv_kernel_dim,
        ),
    }
    kinds = [
        KVCacheGroup(None, interleaved_mrope(read_rope(text, heeds=("partial_rotary_factor",)), [11, 11, 10]))
    ]
    layers = [LayerShape(mixers[name], feed_forward) for name in read_layer_types(text, FULL, LINEAR)]
    return assemble(text, kinds, layers, norm_offset=1)


def read_experts(text: Any) -> ExpertsShape:
    require(vars(text), norm_topk_prob=True)
    return ExpertsShape(
        text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size, text.hidden_act
    )
