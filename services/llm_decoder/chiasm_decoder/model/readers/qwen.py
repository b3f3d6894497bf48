"""Readers for Qwen2 and Qwen3, and for the text models of Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from dataclasses import replace
from typing import Any

from chiasm_decoder.model.readers import config_fields as fields
from chiasm_decoder.model.shapes import (
    Architecture,
    AttentionShape,
    DeltaNetShape,
    DenseShape,
    ExpertsShape,
    KVCacheGroup,
    LayerShape,
    Rope,
)


def read_qwen2(text: Any) -> Architecture:
    attention = fields.attention(text, qkv_bias=True)
    return read_dense_qwen(text, attention, fields.rope(text), tied=text.tie_word_embeddings)


def read_qwen3(text: Any) -> Architecture:
    return read_dense_qwen(text, qwen3_attention(text), fields.rope(text), tied=text.tie_word_embeddings)


def read_qwen2_5_vl(text: Any) -> Architecture:
    rope = fields.contiguous_mrope(fields.rope(text), [16, 24, 24])
    return read_dense_qwen(text, fields.attention(text, qkv_bias=True), rope)


def read_qwen3_vl(text: Any) -> Architecture:
    rope = fields.interleaved_mrope(fields.rope(text), [24, 20, 20])
    return read_dense_qwen(text, qwen3_attention(text), rope)


def read_qwen3_vl_moe(text: Any) -> Architecture:
    shape = read_qwen3_vl(text)
    layers = list(shape.layers)
    for index in range(text.decoder_sparse_step - 1, len(layers), text.decoder_sparse_step):
        if text.num_experts and index not in text.mlp_only_layers:
            layers[index] = replace(layers[index], feed_forward=read_experts(text))
    return replace(shape, layers=layers)


def read_qwen3_5(text: Any) -> Architecture:
    return read_hybrid_qwen(text, fields.dense(text))


def read_qwen3_5_moe(text: Any) -> Architecture:
    fields.require(vars(text), mlp_only_layers=[], decoder_sparse_step=1)
    experts = replace(read_experts(text), shared_width=text.shared_expert_intermediate_size)
    return read_hybrid_qwen(text, experts)


def read_dense_qwen(text: Any, attention: AttentionShape, rope: Rope, tied: bool = False) -> Architecture:
    fields.require(vars(text), use_sliding_window=False)
    fields.layer_types(text, fields.FULL)
    return fields.uniform(text, LayerShape(attention, fields.dense(text)), rope, tied=tied)


def read_hybrid_qwen(text: Any, feed_forward: DenseShape | ExpertsShape) -> Architecture:
    """Qwen3.5, in which each layer has either gated attention or a gated delta-net."""
    fields.require(vars(text), attn_output_gate=True, hidden_act="silu", output_gate_type="swish")
    mixers: dict[str, AttentionShape | DeltaNetShape] = {
        fields.FULL: replace(qwen3_attention(text), output_gate=True),
        fields.LINEAR: DeltaNetShape(
            key_heads=text.linear_num_key_heads,
            value_heads=text.linear_num_value_heads,
            key_dim=text.linear_key_head_dim,
            value_dim=text.linear_value_head_dim,
            conv_width=text.linear_conv_kernel_dim,
        ),
    }
    rope = fields.interleaved_mrope(fields.rope(text, supported=("partial_rotary_factor",)), [11, 11, 10])
    layers = [LayerShape(mixers[name], feed_forward) for name in fields.layer_types(text, *mixers)]
    return fields.assemble(text, [KVCacheGroup(None, rope)], layers, norm_offset=1)


def qwen3_attention(text: Any) -> AttentionShape:
    return fields.attention(text, qkv_bias=text.attention_bias, out_bias=text.attention_bias, qk_norm=True)


def read_experts(text: Any) -> ExpertsShape:
    fields.require(vars(text), norm_topk_prob=True)
    sizes = text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size
    return ExpertsShape(*sizes, text.hidden_act)
