"""Readers for Qwen2 and Qwen3, and for the text models of Qwen2.5-VL, Qwen3-VL, Qwen3.5 and Qwen4."""

from dataclasses import replace
from typing import Any

from chiasm_core.errors import SetupError
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.model.readers import config_fields as fields
from chiasm_decoder.model.shapes import (
    Architecture,
    AttentionShape,
    DeltaNetShape,
    DenseShape,
    ExpertsShape,
    IndexerShape,
    KVCacheGroup,
    LayerShape,
    NgramShape,
    ResidualStreams,
    Rope,
)

INDEXED = "indexed_attention"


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
    """Reads the dense models and those with experts."""
    fields.require(vars(text), output_gate_type="swish")
    return read_hybrid_qwen(text, fields.FULL)


def read_qwen4(text: Any) -> Architecture:
    """Qwen3.5 with gated residual streams, an indexer in each attention layer, and optional n-grams."""
    if not text.indexer_budget or BLOCK_TOKENS % text.indexer_compress_ratio:
        raise SetupError(
            f"The model's indexer_compress_ratio is {text.indexer_compress_ratio}, "
            f"and must divide a KV cache block of {BLOCK_TOKENS} tokens."
        )
    indexer = IndexerShape(
        heads=text.indexer_n_heads,
        head_dim=text.indexer_head_dim,
        rotary_dims=hybrid_rope(text).dims,
        group_size=text.indexer_compress_ratio,
        top_groups=text.indexer_budget // text.indexer_compress_ratio,
    )
    streams = ResidualStreams(text.hc_count, text.hc_lowrank)
    shape = replace(read_hybrid_qwen(text, INDEXED, indexer), residual_streams=streams)
    if not getattr(text, "ple_layer_ids", None):
        return shape
    ngrams = NgramShape(
        layers=tuple(number - 1 for number in text.ple_layer_ids),
        longest=text.ngram_size,
        heads=text.heads_per_ngram,
        width=text.ple_embed_dim,
        conv_width=text.ple_conv_kernel_size,
        eos_token=text.eos_token_id[0] if isinstance(text.eos_token_id, list) else text.eos_token_id,
    )
    return replace(shape, ngrams=ngrams)


def read_dense_qwen(text: Any, attention: AttentionShape, rope: Rope, tied: bool = False) -> Architecture:
    fields.require(vars(text), use_sliding_window=False)
    fields.layer_types(text, fields.FULL)
    return fields.uniform(text, LayerShape(attention, fields.dense(text)), rope, tied=tied)


def read_hybrid_qwen(text: Any, attention_type: str, indexer: IndexerShape | None = None) -> Architecture:
    """Qwen3.5 and later, in which each layer has either gated attention or a gated delta-net."""
    fields.require(vars(text), attn_output_gate=True, hidden_act="silu")
    mixers: dict[str, AttentionShape | DeltaNetShape] = {
        attention_type: replace(qwen3_attention(text), output_gate=True, indexer=indexer),
        fields.LINEAR: DeltaNetShape(
            key_heads=text.linear_num_key_heads,
            value_heads=text.linear_num_value_heads,
            key_dim=text.linear_key_head_dim,
            value_dim=text.linear_value_head_dim,
            conv_width=text.linear_conv_kernel_dim,
            sigmoid_gate=getattr(text, "output_gate_type", None) == "sigmoid",
        ),
    }
    feed_forward = hybrid_feed_forward(text)
    layers = [LayerShape(mixers[name], feed_forward) for name in fields.layer_types(text, *mixers)]
    return fields.assemble(text, [KVCacheGroup(None, hybrid_rope(text))], layers, norm_offset=1)


def hybrid_rope(text: Any) -> Rope:
    return fields.interleaved_mrope(fields.rope(text, supported=("partial_rotary_factor",)), [11, 11, 10])


def hybrid_feed_forward(text: Any) -> DenseShape | ExpertsShape:
    if not hasattr(type(text), "num_experts"):  # the class decides, since a dense model ignores the field
        return fields.dense(text)
    fields.require(vars(text), mlp_only_layers=[], decoder_sparse_step=1)
    return replace(read_experts(text), shared_width=text.shared_expert_intermediate_size)


def qwen3_attention(text: Any) -> AttentionShape:
    return fields.attention(text, qkv_bias=text.attention_bias, out_bias=text.attention_bias, qk_norm=True)


def read_experts(text: Any) -> ExpertsShape:
    fields.require(vars(text), norm_topk_prob=True)
    sizes = text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size
    return ExpertsShape(*sizes, text.hidden_act)
